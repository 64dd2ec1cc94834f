"""Quantized pushes from several ranks. With beta1 = 0, exp_avg is the applied gradient."""

import pytest
import torch
from launch import group_of, on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from training import Probe, plain_adamw, state_of

import devices
import farstep
from devices import also_on_gpu
from servers import CHUNK

SHOWING = {"gradients": "int4", "betas": (0.0, 0.999)}


def halves(size):
    """Each group's peak makes its scale 1, and the rest round either way with even odds."""
    return torch.tensor([7.0, *[0.5] * 31]).repeat(size // 32).bfloat16()


def applied(model, gradients, overlap=False, **options):
    with plain_adamw(model, overlap, **SHOWING, **options) as optimizer:
        model(*gradients).backward()
        optimizer.step()
        return [state["exp_avg"] for state in state_of(optimizer)]


def assert_two_independent_roundings(mean):
    share = (mean.view(-1, 32)[:, 1:] == 0.5).float().mean().item()
    assert share == pytest.approx(0.5, abs=0.02)


@also_on_gpu()
@on_ranks(2)
def test_a_node_rounds_as_one_rank_whichever_of_its_ranks_pushes(rank):
    sizes = (CHUNK + 40, 3 * CHUNK, 1000)
    gradients = [torch.randn(size).bfloat16() for size in sizes]
    expected = applied(Probe(*sizes), gradients, process_group=group_of([[0], [1]]))
    for overlap in (False, True):
        actual = applied(Probe(*sizes), gradients, overlap)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@on_ranks(1, 1)
def test_nodes_round_independently_and_must_agree_on_the_form(rank):
    assert_two_independent_roundings(*applied(Probe(CHUNK), [halves(CHUNK)]))
    with pytest.raises(farstep.UsageError, match='gradients="int8"'):
        plain_adamw(Probe(1), False, gradients=("exact", "int8")[rank])


@also_on_gpu()
@on_ranks(2)
def test_shards_round_as_the_whole_and_copies_of_a_mesh_independently(rank):
    device, gradient = devices.current(), torch.randn(1100, 256).bfloat16()
    both, alone = DeviceMesh(device.type, [0, 1]), group_of([[0], [1]])

    def on_mesh(mesh, placement, values):
        def place(tensor):
            return distribute_tensor(tensor.to(device), mesh, [placement], src_data_rank=None)

        model = Probe(1)
        model.weights[0] = nn.Parameter(place(torch.ones_like(values)))
        with plain_adamw(model, False, **SHOWING) as optimizer:
            model.weights[0].grad = place(values)
            optimizer.step()
            return optimizer.read_state(model.weights[0])["exp_avg"]

    (expected,) = applied(Probe(gradient.shape), [gradient], process_group=alone)
    for placement in (Shard(0), Shard(1), Replicate()):
        assert torch.equal(on_mesh(both, placement, gradient), expected)
    own = DeviceMesh.from_group(alone, device.type)
    assert_two_independent_roundings(on_mesh(own, Shard(0), halves(CHUNK)))
