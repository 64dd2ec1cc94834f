"""Several ranks, each of which sums its own partition of the micro-batches in fp32."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from launch import launch, on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from training import (
    STEPS,
    Probe,
    Twin,
    layouts_of,
    loss_of,
    network,
    optimizer_for,
    plain_adamw,
    sharded,
    state_of,
)

import devices
import farstep
from devices import also_on_gpu
from servers import CHUNK
from tensors import assert_identical, assert_state


def early(optimizer, micro, count, place="host"):
    return optimizer.no_sync(accumulate_on=place) if micro < count - 1 else nullcontext()


def pushed_by_all(optimizer):
    pushed = torch.tensor(optimizer.last_step.bytes_pushed, device=devices.current())
    dist.all_reduce(pushed)
    return pushed.item()


@also_on_gpu(nodes=[(2,)])
@layouts_of((2,), (2, 1))
@on_ranks()
def test_each_node_pushes_one_gradient(rank, nodes):
    ranks = sum(nodes)
    mesh = init_device_mesh(devices.current().type, (ranks,))
    for fsdp in (False, True):
        states = []
        for place in ("host", "gpu"):
            twin, model = Twin(network()), sharded(network(), mesh) if fsdp else network()
            size = sum(p.nbytes for p in twin.model.parameters())
            with optimizer_for(model, True) as optimizer:
                for step, count in enumerate((3, 2)):
                    for micro in range(count):
                        with early(optimizer, micro, count, place):
                            loss_of(model, step, rank, micro).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    twin.backward(step, ranks, micro_batches=count)
                    twin.step()
                    twin.assert_norm(optimizer)
                    assert pushed_by_all(optimizer) == size * (1 if fsdp else len(nodes))
                twin.assert_matches(optimizer)
                states.append(state_of(optimizer))
        assert_identical(*states)


@on_ranks(2, 1)
def test_ranks_may_differ_in_their_passes_and_gradients(rank):
    twin, model = Twin(network()), network()
    with optimizer_for(model, True) as optimizer:
        for step in range(STEPS):
            count = 1 + (rank + step) % 3
            for micro in range(count):
                with early(optimizer, micro, count):
                    loss_of(model, step, rank, micro).backward()
            optimizer.step()
            optimizer.zero_grad()
            for replica in range(3):
                for micro in range(1 + (replica + step) % 3):
                    (loss_of(twin.model, step, replica, micro) / 3).backward()
            twin.step()
        twin.assert_matches(optimizer)

    for set_to_none in (True, False):
        model = Probe([3], [3], [3], [3])
        with plain_adamw(model, True) as optimizer:
            with optimizer.no_sync(accumulate_on="host"):
                model(100, 100 if rank == 0 else None, 100, None).backward()
                optimizer.zero_grad(set_to_none)
                model(3, None, None, 3 if rank == 1 else None).backward()
            model(-2, 3 if rank == 2 else None, None, None).backward()
            optimizer.step()
            for index in (0, 1, 3):
                assert_state(optimizer, model.weights[index], exp_avg=0.1)
            assert_state(optimizer, model.weights[2], step=int(not set_to_none), exp_avg=0)


@also_on_gpu()
@on_ranks(2)
def test_a_rank_sums_only_its_partition_and_in_fp32(rank):
    # More than the node's ring holds.
    model = Probe([40 * CHUNK])
    optimizer = farstep.AdamW(model.parameters())
    farstep.overlap(model, optimizer, gradient_memory=0)
    for micro, gradient in enumerate((256, 1, 1)):
        with early(optimizer, micro, 3):
            model(gradient).backward()
    optimizer.step()
    assert_state(optimizer, model.weights[0], exp_avg=25.8)
    assert optimizer.last_step.bytes_pushed == 2 * 20 * CHUNK
    assert sum(map(len, optimizer._session.accumulator._sums._totals.values())) == 20 * CHUNK


@on_ranks(2)
def test_one_ranks_fp16_sum_may_be_beyond_the_range(rank):
    mesh, shape = init_device_mesh("cpu", (2,)), (6, CHUNK // 2 + 3)
    gradient = torch.arange(shape[0] * shape[1]).remainder(7).view(shape).half()
    gradient[2, 5] = 49152
    for placement in (None, Shard(0), Shard(1), Replicate()):

        def placed(tensor, placement=placement):
            return distribute_tensor(tensor, mesh, [placement]) if placement else tensor

        model = nn.ParameterList([placed(torch.ones_like(gradient))])
        with plain_adamw(model, True) as optimizer:
            for micro in range(4):
                with early(optimizer, micro, 4):
                    model[0].backward(placed(gradient.clone()))
            optimizer.step()
            (state,) = state_of(optimizer)
            torch.testing.assert_close(state["exp_avg"], 0.4 * gradient.float(), rtol=1e-6, atol=0)


def leaves_in_the_second_pass(rank):
    model = Probe([3])
    optimizer = plain_adamw(model, True, timeout=3)
    for micro in range(3):
        if (rank, micro) == (1, 1):
            raise SystemExit
        with early(optimizer, micro, 3):
            model(1).backward()
    optimizer.step()


def test_a_rank_that_leaves_between_passes_is_named(rank_servers):
    error = launch(leaves_in_the_second_pass, [2], rank_servers)[0].error
    assert error.startswith(("UnavailableError", "AbortedError"))
    assert "rank 1" in error
