"""The two ways in which ranks meet, in the store and on a job's server, keep one contract."""

import json
import time
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from launch import group_of, on_ranks
from training import Probe, plain_adamw

import farstep
from farstep._compat.distributed import default_store
from farstep._job.bootstrap import StoreGroup, attempt_store, world

PLACES = pytest.mark.parametrize("place", ["store", "job"])


@contextmanager
def meeting(place, members, **options):
    """Yields the group of `members`, which are this rank's stage."""
    if place == "store":
        store = attempt_store(default_store(), str(members))
        yield StoreGroup(store, members, dist.get_rank(), options.get("timeout", 60))
        return
    with plain_adamw(Probe([3]), False, **options) as optimizer:
        session = optimizer._open_session()
        assert session.stage.members == members
        with session.handle.guard():
            yield session.stage


@PLACES
@on_ranks(4)
def test_each_stage_agrees_apart_with_its_own_first_rank(rank, place):
    stages = [[0, 2], [1, 3]]
    members = stages[rank % 2]
    with meeting(place, members, replica_group=group_of(stages)) as group:
        for _ in range(1 + rank % 2):
            group.barrier("wait")
            assert group.broadcast("tell", lambda: rank) == members[0]
        gathered = group.all_gather("show", {"value": torch.tensor(rank), "set": {rank}})
        assert gathered == {r: {"value": torch.tensor(r), "set": {r}} for r in members}
        assert group.exchange("add", rank, lambda ranks: sum(ranks.values())) == sum(members)


@PLACES
@on_ranks(2)
def test_the_first_ranks_error_reaches_all_and_they_can_go_on(rank, place):
    def refuse():
        raise farstep.CheckpointError("damaged")

    with meeting(place, [0, 1]) as group:
        with pytest.raises(farstep.CheckpointError, match=r"^damaged$"):
            group.broadcast("read", refuse)
        with pytest.raises(ValueError, match="Expecting value"):
            group.broadcast("read", lambda: json.loads("?"))
        assert group.broadcast("read", lambda: rank) == 0


@PLACES
@on_ranks(2)
def test_a_value_may_be_larger_than_one_message_to_the_store(rank, place):
    with meeting(place, [0, 1]) as group:
        gathered = group.all_gather("show", torch.arange(3 << 20, dtype=torch.int32) + rank)
    assert torch.equal(gathered[1], torch.arange(3 << 20, dtype=torch.int32) + 1)


@PLACES
@on_ranks(3)
def test_a_timeout_lists_the_missing_by_their_numbers_in_the_world(rank, place):
    job_ranks = group_of([[0], [1, 2]])
    if rank == 1:
        with (
            pytest.raises(farstep.UnavailableError, match="rank 2 did not come to wait") as caught,
            meeting(place, [1, 2], timeout=3, process_group=job_ranks) as group,
        ):
            group.barrier("wait")
        assert (caught.value.reason, caught.value.ranks) == ("wait_timeout", (2,))
        default_store().set("over", "")
    elif rank == 2:
        with meeting(place, [1, 2], timeout=3, process_group=job_ranks):
            default_store().wait(["over"])


@on_ranks(2)
def test_the_others_stop_waiting_for_a_first_rank_that_is_stuck_in_its_decision(rank):
    def stall():
        default_store().wait(["over"])

    world().barrier("start")
    with pytest.raises(farstep.UnavailableError, match="rank 0 came to write, but was not done"):
        world(timeout=1).broadcast("write", stall)
    default_store().set("over", "")


@on_ranks(3)
def test_a_rank_that_gives_up_ends_the_wait_of_the_others_at_once(rank):
    start = time.monotonic()
    if rank == 2:
        with pytest.raises(MemoryError, match="no room"):
            world().give_up("start", MemoryError("no room"))
    else:
        with pytest.raises(farstep.AbortedError, match="rank 2 has given up: no room"):
            world().barrier("start")
    assert time.monotonic() - start < world().timeout / 2


@on_ranks(2)
def test_meetings_leave_nothing_in_the_store(rank):
    keys = []
    for _ in range(2):
        for _ in range(5):
            world().all_gather("show", rank)
        dist.barrier()
        keys.append(default_store().num_keys())
        dist.barrier()
    assert keys[0] == keys[1]
