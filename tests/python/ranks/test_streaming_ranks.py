"""stream_weights on several ranks, against the same run with the whole model."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
from launch import launch, on_ranks

from devices import also_on_gpu
from servers import run_command
from streamed import BLOCKS, Model, assert_same, size_of, start, tokens, train


def both(share=0.25, streaming=None, **kind):
    whole, streamed = Model(**kind), Model(**kind)
    return (whole, start(whole)), (streamed, start(streamed, share, streaming, delta=False))


@also_on_gpu(nodes=[[2]])
@pytest.mark.parametrize("nodes", [[2], [1, 1], [3]])
@on_ranks()
def test_training_is_bit_identical(rank, nodes):
    def shuffled(step):
        return {"order": random.Random(step).choices(range(BLOCKS), k=BLOCKS)}

    for reentrant in (None, False, True):
        runs = both(reentrant=reentrant)
        # Three contributions from several nodes round in the order of their arrival.
        for options in ({}, {"path": shuffled}, {"passes": 3 if len(nodes) == 1 else 1}):
            losses = [train(*run, range(2), seed=100 * rank, **options) for run in runs]
            assert losses[0] == losses[1]
        assert_same(*runs)


@on_ranks(2)
def test_each_rank_pulls_its_share_and_may_evaluate_alone(rank):
    runs = both(0.45)
    losses = []
    for model, optimizer in runs:
        for step in range(4):
            # Different experts, within blocks that stay whole.
            train(model, optimizer, [step], seed=rank, path=lambda _: {"expert": rank})
            if rank == step:
                with torch.no_grad():
                    losses.append(model(tokens(0)).item())
    assert losses[0] == losses[1]
    pulled = torch.tensor(runs[1][1].last_step.bytes_pulled)
    dist.all_reduce(pulled)
    assert pulled < 2 * size_of(runs[1][0])
    assert_same(*runs)


@on_ranks(2, embedded=True)
def test_without_gathers_the_ranks_may_take_different_paths(rank):
    runs = both(streaming={"gather": False})
    order = range(BLOCKS)[:: 1 - 2 * rank]
    losses = [train(*run, range(3), path=lambda _: {"order": order}) for run in runs]
    assert losses[0] == losses[1]
    assert_same(*runs)


def take_different_paths(rank):
    model = Model()
    train(model, start(model, 0.45), [0], path=lambda _: {"order": [rank]})


def test_with_gathers_that_is_an_error_and_no_hang(rank_servers):
    for outcome in launch(take_different_paths, [2], rank_servers).values():
        assert "needs layer 'blocks.0' while another needs 'blocks.1'" in outcome.error
        assert "gather=False" in outcome.error


@on_ranks(2)
def test_an_edit_that_all_ranks_make_counts_once(rank):
    runs = both()
    for model, optimizer in runs:
        early = copy.deepcopy(model.state_dict())
        train(model, optimizer, range(2), seed=rank)
        optimizer.synchronize()
        model.load_state_dict(early)
        with torch.no_grad():
            assert model(tokens(0)) == Model()(tokens(0))
        train(model, optimizer, [0], seed=rank)
        optimizer.synchronize()
        for block in model.blocks:
            block.up.weight.data.mul_(2)
        train(model, optimizer, range(2), seed=rank)
    assert_same(*runs)


@pytest.mark.parametrize("nodes", [[2], [1, 1]])
@on_ranks()
def test_edits_that_all_make_are_right_whoever_comes_first(rank, nodes):
    def in_turn(first, work):
        if rank != first:
            dist.barrier()
        result = work()
        if rank == first:
            dist.barrier()
        return result

    def edit_and_evaluate(model, optimizer):
        with torch.no_grad():
            for index in (0, 2):  # The second is frozen.
                model.blocks[index].up.weight.mul_(1.5)
            master = optimizer.read_state(model.blocks[0].up.weight)["master"]
            return [master.sum().item(), *(model(tokens(rank)).item() for _ in range(2))]

    for share in (0.25, 2):
        runs, told = both(share), [[], []]
        for (model, optimizer), losses in zip(runs, told, strict=True):
            for first in (0, 1):
                losses.extend(train(model, optimizer, range(2), seed=100 * rank))
                optimizer.synchronize()
                losses.extend(in_turn(first, partial(edit_and_evaluate, model, optimizer)))
            losses.extend(train(model, optimizer, range(2), seed=100 * rank))
        assert told[0] == told[1]
        assert_same(*runs)


@on_ranks(2)
def test_frozen_weights_follow_a_move(rank):
    runs = both()
    servers = runs[1][1].servers
    for target in (servers[:1], servers[-1:], servers):
        losses = [train(*run, range(2), seed=100 * rank) for run in runs]
        assert losses[0] == losses[1]
        runs[1][1].move(target)
    assert_same(*runs)


@on_ranks(2)
def test_frozen_weights_outlast_a_load_and_follow_an_operators_move(rank, tmp_path):
    whole, model = Model(), Model()
    optimizer = start(model, 0.25, job=tmp_path.name)
    runs = (whole, start(whole)), (model, optimizer)

    def train_both():
        losses = [train(*run, [0], seed=100 * rank) for run in runs]
        assert losses[0] == losses[1]

    train_both()
    optimizer.save(tmp_path)
    for _, each in runs:
        each.load(tmp_path)
    old = optimizer.servers
    with ThreadPoolExecutor() as pool:
        lists = ("--servers", ",".join(old), "--to", old[-1])
        if rank == 0:
            pool.submit(run_command, "job", "move", tmp_path.name, *lists)
        while optimizer.servers == old:
            train_both()
    train_both()
    assert_same(*runs)
    optimizer.close(delete=True)


@on_ranks(2)
def test_frozen_weights_outlast_a_resume_and_a_restore(rank, tmp_path):
    whole = Model()
    oracle = whole, start(whole)
    options = {"job": tmp_path.name, "resume": "auto", "checkpoint": tmp_path}
    for resumed, restored in ((False, False), (True, False), (True, True)):
        model = Model()
        optimizer = start(model, 0.25, **options)
        assert (optimizer.resumed, bool(optimizer.restored_from)) == (resumed, restored)
        losses = [train(*run, range(2), seed=100 * rank) for run in (oracle, (model, optimizer))]
        assert losses[0] == losses[1]
        assert_same(oracle, (model, optimizer))
        optimizer.save()
        dist.barrier()
        optimizer.close(delete=resumed)
        dist.barrier()
