"""A rank that is missing, dead or disagrees is named on the others. Rank 0 hosts the store."""

import os
import re
import signal
import time

import pytest
import torch
import torch.distributed as dist
from launch import group_of, launch
from training import Probe, layouts_of, plain_adamw

import farstep
from farstep._job.node_reducer import NodeReducer
from farstep._job.ranks import Ranks
from farstep._job.session import Session

TIMEOUT = 3
# For the roll call, and for a busy machine.
SLACK = 6


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(*_):
    signal.pause()


def assert_errors(outcomes, pattern, but=None):
    for rank, outcome in outcomes.items():
        if rank != but:
            assert re.search(pattern, outcome.error), f"rank {rank}: {outcome}"
            assert outcome.trace.splitlines()[-1].startswith("farstep.")
            assert outcome.seconds < TIMEOUT + SLACK


def naming(rank):
    return rf"\brank {rank} (died|did not|had come)|waiting for rank {rank}\b"


# A method at each stage of start-up, in whose place the victim fails.
MOMENTS = {
    "before the optimizer": (Ranks, "__init__"),
    "before it can join": (Ranks, "broadcast"),
    "before it adds tensors": (Session, "add"),
    "before its node connects": (NodeReducer, "append"),
    "before the first step": (Session, "begin"),
}


def start_with_a_victim(rank, victim, moment, fault):
    if rank == victim:
        setattr(*MOMENTS[moment], fault)
    model = Probe([3])
    optimizer = plain_adamw(model, False, timeout=TIMEOUT)
    model(1).backward()
    optimizer.step()


@pytest.mark.parametrize("moment", MOMENTS)
def test_one_of_six_ranks_that_dies_during_start_up_is_named(rank_servers, moment):
    options = {"victim": 4, "moment": moment, "fault": die}
    outcomes = launch(start_with_a_victim, [6], rank_servers[:1], options=options)
    assert_errors(outcomes, naming(4), but=4)


def test_a_rank_that_never_comes_is_named(rank_servers):
    options = {"victim": 2, "moment": "before the optimizer", "fault": hang}
    outcomes = launch(start_with_a_victim, [2, 2], rank_servers[:1], [2], options=options)
    assert_errors(outcomes, naming(2))


def die_once_the_others_wait(ranks, _):
    ranks.store.wait([f"open the job/1/{rank}" for rank in (1, 2)])
    die()


def test_rank_0_is_named_though_it_takes_the_store_with_it():
    options = {"victim": 0, "moment": "before it can join", "fault": die_once_the_others_wait}
    outcomes = launch(start_with_a_victim, [3], options=options)
    assert_errors(outcomes, r"store, which rank 0 or its launcher hosts, ended", but=0)


def lose_the_embedded_server(rank, connected):
    def outlive_rank_0():
        store = dist.distributed_c10d._get_default_store()
        store.set(f"waiting/{rank}", "")
        if rank == 0:
            store.wait(["waiting/1", "waiting/2"])
            die()
        with pytest.raises(dist.DistNetworkError):
            store.wait(["never"])

    def broadcast_and_wait(ranks, join_info, broadcast=Ranks.broadcast):
        join_info = broadcast(ranks, join_info)
        outlive_rank_0()
        return join_info

    if not connected:
        Ranks.broadcast = broadcast_and_wait
    model = Probe([3])
    optimizer = plain_adamw(model, False, timeout=TIMEOUT)
    model(1).backward()
    optimizer.step()
    outlive_rank_0()
    optimizer.read_state(model.weights[0])


@pytest.mark.parametrize("connected", [False, True])
def test_rank_0_is_named_when_it_takes_the_embedded_server_with_it(connected):
    outcomes = launch(lose_the_embedded_server, [3], options={"connected": connected})
    assert_errors(outcomes, r"\(hosted by rank 0\) has been out of reach .*; look there", but=0)


def train_with_a_victim(rank, victim, fault, overlap):
    model = Probe([3], [3])
    optimizer = plain_adamw(model, overlap, timeout=TIMEOUT)
    for step in range(2):
        if (rank, step) == (victim, 1):
            fault()
        model(1, 1).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("nodes", "fault", "overlap"),
    [
        ([4], die, False),
        ([4], die, True),
        ([2, 2], die, True),
        ([4], hang, True),
        ([3, 1], die, False),
    ],
)
def test_a_rank_that_fails_between_steps_is_named(rank_servers, nodes, fault, overlap):
    options = {"victim": 3, "fault": fault, "overlap": overlap}
    outcomes = launch(train_with_a_victim, nodes, rank_servers[:1], [3], options=options)
    assert_errors(outcomes, naming(3))


def come_late():
    time.sleep(TIMEOUT + 0.8)


def test_a_rank_that_comes_just_too_late_is_named_too(rank_servers):
    options = {"victim": 1, "fault": come_late, "overlap": False}
    assert_errors(launch(train_with_a_victim, [2], rank_servers[:1], options=options), naming(1))


DISAGREEMENTS = {
    "shape": r"rank 2 with 'weights.1' as bfloat16\[4\], against ranks 0, 1, 3 with .*\[3\]",
    "dtype": r"rank 2 with 'weights.0' as float16\[3\], against ranks 0, 1, 3",
    "frozen": r"rank 2 with nothing, against ranks 0, 1, 3 with 'weights.1'",
    "weights": r"rank 2 with weights of 'weights.1' with checksum .* seed replicas alike",
    "order": r"rank 2 with weights of 'weights.0' with checksum",
    "loss_scale": r"rank 2 with loss_scale=8.0, against ranks 0, 1, 3 with loss_scale=1.0",
    "lr": r"tensor 'weights.0' has lr 0.2.* on rank 2, but lr 0.1.* on rank 0",
    "max_grad_norm": r"max_grad_norm is 1 on rank 2, but 0 on rank 0",
    "delay_after": r"rank 2 with delay_after=5, against ranks 0, 1, 3 with delay_after=None",
    "overlap": r"rank 2 (did not|had) come to call overlap\(\)",
}


def disagree(rank, matter):
    odd = matter if rank == 2 else None
    model = Probe([3], [4 if odd == "shape" else 3])
    model.to(torch.float16 if odd == "dtype" else torch.bfloat16)
    model.weights[1].requires_grad_(odd != "frozen").data.add_(odd == "weights")
    model.weights[0].data[int(odd == "order")] = 2
    values = {"loss_scale": 8, "lr": 0.2, "max_grad_norm": 1, "delay_after": 5}
    options = {odd: values[odd]} if odd in values else {}
    overlap = matter in ("delay_after", "overlap") and odd != "overlap"
    optimizer = plain_adamw(model, overlap, timeout=TIMEOUT, **options)
    model(1, 1).backward()
    optimizer.step()


@pytest.mark.parametrize("matter", DISAGREEMENTS)
def test_a_rank_that_disagrees_with_its_replicas_is_named(rank_servers, matter):
    outcomes = launch(disagree, [2, 2], rank_servers[:1], options={"matter": matter})
    assert_errors(outcomes, DISAGREEMENTS[matter], but=2 if matter == "overlap" else None)


def disagree_within_a_stage(rank):
    model = Probe([4 if rank == 3 else 3])
    replicas = group_of([[0], [1, 2, 3]])
    plain_adamw(model, False, timeout=TIMEOUT, replica_group=replicas)


def test_other_stages_hear_of_a_disagreement():
    assert_errors(launch(disagree_within_a_stage, [4]), r"rank 3 with 'weights.0' as bfloat16\[4\]")


def make_optimizer(rank, shapes=([3], [3]), **options):
    plain_adamw(Probe(shapes[rank % 2]), False, timeout=TIMEOUT, **options)


def test_stages_without_a_replica_group_are_refused():
    outcomes = launch(make_optimizer, [2], options={"shapes": ([3], [4])})
    assert_errors(outcomes, r"UsageError.*pipeline stages need replica_group=")


@layouts_of((1, 1), (2, 2))
def test_several_nodes_without_servers_are_refused(nodes):
    assert_errors(launch(make_optimizer, nodes), r"UsageError.*on 2 nodes.*`farstep serve`")


def test_every_rank_names_a_server_that_rank_0_cannot_reach(dead_address):
    assert_errors(launch(make_optimizer, [3], [dead_address]), re.escape(dead_address))


def pass_a_wider_replica_group(rank):
    groups = {"process_group": group_of([[0], [1]]), "replica_group": dist.group.WORLD}
    make_optimizer(rank, **groups)


def test_replicas_outside_the_process_group_are_refused():
    outcomes = launch(pass_a_wider_replica_group, [2])
    assert_errors(outcomes, r"has rank \d, which process_group has not")


def fail_and_live_on(rank):
    model = Probe([3])
    optimizer = plain_adamw(model, False)
    model.weights[0].grad = torch.ones(3, dtype=torch.bfloat16)
    if rank == 1:
        model.weights[0].grad = model.weights[0].grad.to_sparse()
        with pytest.raises(farstep.UsageError, match="sparse"):
            optimizer.step()
        hang()
    optimizer.step()


def test_a_rank_that_fails_and_lives_on_does_not_keep_its_neighbours_waiting():
    assert_errors(launch(fail_and_live_on, [3], stuck=[1]), r"rank 1\b.*sparse")
