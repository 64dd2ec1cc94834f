"""Replicas of plain tensors, on one node and on several."""

import math

import pytest
import torch
import torch.distributed as dist
from launch import group_of, on_ranks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from training import (
    STEPS,
    Probe,
    Twin,
    layouts_of,
    loss_of,
    network,
    optimizer_for,
    plain_adamw,
    state_of,
    train,
    with_and_without_overlap,
)

import farstep
from devices import also_on_gpu
from servers import CHUNK
from tensors import assert_identical, assert_state


@also_on_gpu(nodes=[(2,), (3, 1)])
@layouts_of((2,), (3,), (1, 1), (2, 2), (3, 1))
@on_ranks()
def test_replicas_train_as_one_process_does_and_overlap_changes_no_bit(rank, nodes):
    for dtype in (torch.float32, torch.bfloat16):
        states = []
        for overlap in (False, True):
            model = network().to(dtype)
            twin = Twin(model) if dtype is torch.float32 else None
            with optimizer_for(model, overlap) as optimizer:
                train(model, optimizer, twin, rank, sum(nodes))
                if twin:
                    twin.assert_matches(optimizer)
                states.append(state_of(optimizer))
        assert_identical(*states)


@also_on_gpu(nodes=[(2,)])
@layouts_of((2,), (2, 2))
@on_ranks()
def test_a_ddp_wrapper_does_not_average_twice(rank, nodes):
    states = []
    for overlap in (False, True):
        twin, model = Twin(network()), DistributedDataParallel(network())
        with optimizer_for(model, overlap) as optimizer:
            train(model, optimizer, twin, rank, sum(nodes))
            twin.assert_matches(optimizer)
            states.append(state_of(optimizer))
    # DDP adds more than two gradients in an order of its own.
    if sum(nodes) == 2:
        assert_identical(*states)


@pytest.mark.parametrize("option", ["static_graph", "find_unused_parameters"])
@on_ranks(2)
def test_overlap_bypasses_ddp_in_its_other_modes(rank, option):
    twin, model = Twin(network()), DistributedDataParallel(network(), **{option: True})
    optimizer = optimizer_for(model, True)
    train(model, optimizer, twin, rank, 2)
    twin.assert_matches(optimizer)


@with_and_without_overlap
@on_ranks(2, 1)
def test_ddp_may_broadcast_the_weights_after_the_optimizer_is_made(rank, overlap):
    twin, inner = Twin(network()), network()
    for p in inner.parameters():
        p.data.add_(rank)
    optimizer = optimizer_for(inner)
    model = DistributedDataParallel(inner, gradient_as_bucket_view=True)
    if overlap:
        farstep.overlap(model, optimizer)
    train(model, optimizer, twin, rank, 3)
    twin.assert_matches(optimizer)


@also_on_gpu()
@on_ranks(3, embedded=True)
def test_the_ranks_of_one_node_share_an_embedded_server(rank):
    for overlap in (False, True):
        twin, model = Twin(network()), network()
        with optimizer_for(model, overlap) as optimizer:
            train(model, optimizer, twin, rank, 3)
            twin.assert_matches(optimizer)


@on_ranks(4)
def test_process_groups_are_separate_jobs(rank):
    group = group_of([[0, 2], [1, 3]])
    model = Probe([3])
    optimizer = plain_adamw(model, True, process_group=group)
    for _ in range(1 + rank % 2):
        model(rank).backward()
        optimizer.step()
        optimizer.zero_grad()
    moment = (0.1, 0.38)[rank % 2]
    assert_state(optimizer, model.weights[0], step=1 + rank % 2, exp_avg=moment)


@with_and_without_overlap
@layouts_of((2,), (1, 1))
@on_ranks()
def test_the_norm_is_that_of_the_averaged_gradient(rank, nodes, overlap):
    model = Probe([2])
    optimizer = plain_adamw(model, overlap, max_grad_norm=1)
    model([[6, 0], [0, 8]][rank]).backward()
    optimizer.step()
    assert optimizer.last_step.grad_norm == 5
    assert_state(optimizer, model.weights[0], exp_avg=[0.06, 0.08])


@also_on_gpu(nodes=[(2,)])
@with_and_without_overlap
@layouts_of((2,), (1, 1))
@on_ranks()
def test_a_gradient_that_one_rank_lacks_counts_as_zero_there(rank, nodes, overlap):
    model = Probe([3], [3], [3], [3])
    optimizer = plain_adamw(model, overlap)
    for step, moment in enumerate((0.1, 0.19), 1):
        model(*[(1, 2, None, None), (1, None, 2, None)][(rank + step) % 2]).backward()
        optimizer.step()
        optimizer.zero_grad()
        for p in model.weights[:3]:
            assert_state(optimizer, p, step=step, exp_avg=moment)
        assert_state(optimizer, model.weights[3], step=0, master=1)


@with_and_without_overlap
@layouts_of((3,), (2, 1))
@on_ranks()
def test_a_rank_may_step_without_forward_or_backward(rank, nodes, overlap):
    twin, model = Twin(network()), network()
    optimizer = optimizer_for(model, overlap)
    for idle in range(3):
        if rank != idle:
            loss_of(model, idle, rank).backward()
        optimizer.step()
        optimizer.zero_grad()
        for replica in {0, 1, 2} - {idle}:
            (loss_of(twin.model, idle, replica) / 3).backward()
        twin.step()
        twin.assert_norm(optimizer)
    twin.assert_matches(optimizer)


@also_on_gpu(reentrant=[True])
@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_activation_checkpointing_with_a_shared_block_changes_no_bit(rank, reentrant):
    states = []
    for overlap in (False, True):
        model = network()

        def forward(x, model=model):
            x.requires_grad_()
            for block in (model[0], model[1], model[0]):
                x = checkpoint(block, x, use_reentrant=reentrant)
            return x

        model.forward = forward
        with optimizer_for(model, overlap) as optimizer:
            train(model, optimizer, None, rank, 2)
            states.append(state_of(optimizer))
    assert_identical(*states)


@with_and_without_overlap
@on_ranks(2, 1)
def test_an_overflow_on_one_rank_skips_the_step_on_all(rank, overlap):
    model = Probe([3], [5], dtype=torch.float16)
    optimizer = plain_adamw(model, overlap, loss_scale=farstep.LossScale(initial=2**15))
    before = state_of(optimizer)
    optimizer.scale(model(1.0, [1, 1, 1, 1, math.inf if rank == 1 else 1.0])).backward()
    optimizer.step()
    optimizer.zero_grad()
    assert optimizer.last_step.skipped
    assert optimizer.loss_scale == 2**14
    assert_identical(state_of(optimizer), before)

    # Each scaled gradient fits in fp16, but the sum of two does not.
    optimizer.scale(model(3.0, 3.0)).backward()
    optimizer.step()
    for p in model.weights:
        assert_state(optimizer, p, step=1, exp_avg=0.3)


@also_on_gpu(nodes=[(2,)])
@layouts_of((2,), (3, 2))
@on_ranks()
def test_each_rank_moves_only_its_partition_of_large_mixed_tensors(rank, nodes):
    shapes = [20 * CHUNK + 5], [], [0], [700, 900], [3 * CHUNK], [CHUNK + 1]
    width, size = nodes[0] if rank < nodes[0] else nodes[1], sum(nodes)
    for overlap in (False, True):
        model = Probe(*shapes)
        model.weights[3].data = model.weights[3].data.t()
        model.weights[5].data = model.weights[5].data.float()
        # Small whole numbers, so that their sums are exact in bf16.
        patterns = [(torch.arange(p.numel()) % 7 + 1).view(p.shape).to(p) for p in model.weights]
        with plain_adamw(model, overlap) as optimizer:
            for _ in range(STEPS):
                model(*(pattern * (rank + 1) for pattern in patterns)).backward()
                optimizer.step()
                optimizer.zero_grad()
            report = optimizer.last_step
            # With overlap a step's pull counts towards the next report.
            moved = [None] * size
            dist.all_gather_object(moved, (report.bytes_pushed, report.bytes_pulled))
            total = sum(p.nbytes for p in model.weights)
            assert [sum(each) for each in zip(*moved, strict=True)] == [len(nodes) * total] * 2
            assert abs(report.bytes_pushed - total / width) <= 8 * CHUNK
            assert report.bytes_pulled == report.bytes_pushed
            for p, pattern in zip(model.weights, patterns, strict=True):
                moment = pattern.float() * (size + 1) / 2 * (1 - 0.9**STEPS)
                assert_state(optimizer, p, step=STEPS, master=0.7, exp_avg=moment)


@pytest.mark.parametrize("route", [range(12), range(11), [11, *range(11)], range(11, -1, -1)])
@on_ranks(2)
def test_transfers_follow_the_order_of_use_and_not_that_of_registration(rank, route):
    # Each weight fills a bucket.
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(12)))
    alive, peaks, gathered = [], [], []

    def note(gradient):
        alive.append(StorageWeakRef(gradient.untyped_storage()))
        peaks.append(sum(not storage.expired() for storage in alive))

    def forward(x):
        for index in route:
            x = model[index](x)
            gathered.append(sum(not weights.stale(tensor) for tensor in session.registry.tensors))
        return x

    model.forward = forward
    for p in model.parameters():
        p.register_post_accumulate_grad_hook(lambda p: note(p.grad))
    optimizer = plain_adamw(model, True)
    session = optimizer._session
    weights = session.weights
    for _ in range(2):
        gathered.clear()
        model(torch.ones(1024)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (len(peaks), max(peaks)) == (2 * len(route), 1)
    assert gathered == list(range(13 - len(route), 13))
