"""Other rules, smaller moments and the average, on two ranks."""

import time
from unittest import mock

import pytest
import torch
from launch import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from training import TIMEOUT, loss_of, network, sharded

import devices
import farstep
import streamed
from devices import also_on_gpu
from reference import Exact, assert_equal, optimizer_of, whole_state


def mesh_of_two():
    return init_device_mesh(devices.current().type, (2,))


@also_on_gpu(nodes=[(2,)])
@pytest.mark.parametrize("nodes", [(2,), (1, 1)], ids=["2", "1+1"])
@on_ranks()
def test_they_train_and_evaluate_the_average_as_one_process_does(rank, nodes):
    mesh = mesh_of_two()
    for rule, wrap, overlap in [
        ("adagrad", lambda model: model, True),
        ("momentum", DistributedDataParallel, False),
        # Then FSDP2 keeps what it has gathered for an evaluation.
        ("amsgrad", lambda model: sharded(model, mesh, reshard_after_forward=False), True),
    ]:
        model, twin, judge = wrap(network()), network(), network()
        options = {"average": 0.5, "timeout": TIMEOUT}
        alone = {"process_group": torch.distributed.new_subgroups(1)[0]}
        with (
            optimizer_of(rule, model.parameters(), **options) as optimizer,
            optimizer_of(rule, twin.parameters(), **options, **alone) as oracle,
        ):
            if overlap:
                farstep.overlap(model, optimizer)
            for step in range(3):
                loss_of(model, step, rank).backward()
                (sum(loss_of(twin, step, replica) for replica in range(2)) / 2).backward()
                for each in (optimizer, oracle):
                    each.step()
                    each.zero_grad()
                with torch.no_grad():
                    for p, state in zip(judge.parameters(), whole_state(optimizer), strict=True):
                        p.copy_(state["average"])
                    loss = loss_of(model, 0, 0)
                    with optimizer.averaged_weights():
                        assert loss_of(model, 0, 0) == loss_of(judge, 0, 0) != loss
            torch.testing.assert_close(whole_state(optimizer), whole_state(oracle))


@on_ranks(2)
def test_a_streamed_model_evaluates_the_average_and_keeps_an_edit(rank):
    seen = []
    for share in (None, 0.25):
        model = streamed.Model()
        with streamed.start(model, share, moments="int8", average=0.5) as optimizer:
            losses = streamed.train(model, optimizer, range(2), seed=rank)
            optimizer.synchronize()
            model.blocks[0].up.bias.data.add_(1)
            with optimizer.averaged_weights(), torch.no_grad():
                losses.append(model(streamed.tokens(rank)).item())
            losses += streamed.train(model, optimizer, [2], seed=rank)
            seen.append((losses, whole_state(optimizer)))
    assert_equal(*seen)


@on_ranks(2)
def test_int8_survives_shards_that_cut_its_blocks_whichever_rank_is_first(rank):
    mesh = mesh_of_two()
    placements = (Shard(0), Shard(1), Replicate())

    def spread(values, placement):
        return distribute_tensor(values, mesh, [placement], src_data_rank=None)

    def make(moments):
        params = [nn.Parameter(spread(torch.ones(14, 50), each)) for each in placements]
        return params, optimizer_of("adagrad", params, moments=moments, timeout=TIMEOUT)

    def step(params, optimizer, spread_of_exponents):
        for p, placement in zip(params, placements, strict=True):
            p.grad = spread((spread_of_exponents * torch.randn(14, 50)).exp(), placement)
        optimizer.step()

    def load(optimizer, saved, slow):
        write = optimizer._session.handle.send

        def late(*args):
            time.sleep(0.01 * (rank == slow))
            return write(*args)

        with mock.patch.object(optimizer._session.handle, "send", late):
            optimizer.load_state_dict(saved)
        return whole_state(optimizer)

    (narrow, source), (wide, exact), (params, target) = map(make, ("int8", "fp32", "int8"))
    with source, exact, target:
        step(narrow, source, 1)
        step(wide, exact, 3)
        step(params, target, 9)
        assert_equal(load(target, source.state_dict(), 0), whole_state(source))
        saved = exact.state_dict()
        assert_equal(load(target, saved, 0), load(target, saved, 1))


@on_ranks(2)
def test_a_scheduler_switches_momentum_on_and_replicas_must_agree(rank):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = network()
    with farstep.SGD(model.parameters(), timeout=TIMEOUT) as optimizer:
        exact = Exact(optimizer)
        torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
        template = get_optimizer_state_dict(model, optimizer)["state"]
        assert all("momentum_buffer" in entry for entry in template.values())
        for step in range(2):
            optimizer.zero_grad()
            loss_of(model, step, 0).backward()
            exact.step()
            optimizer.step()
        exact.assert_matches()
    with pytest.raises(farstep.Error, match=r"disagree.*int8 moments.*bf16 moments"):
        farstep.Lion(model.parameters(), moments=("bf16", "int8")[rank], timeout=TIMEOUT)
