"""Ranks that have no job yet meet in torch.distributed's store.

Unlike a collective, that can tell who is missing.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NoReturn

import torch.distributed as dist

from .._compat.distributed import default_store
from .._errors import AbortedError, UnavailableError
from .packing import pack_error, unpack_error
from .rank_group import RankGroup, name_ranks, wait_timeout_error

# How long ranks that are waiting may take to notice news.
GRACE_SECONDS = 2
# A TCPStore drops a client that sends it more than 8 MiB at once.
_MOST_BYTES = 4 << 20
_DECIDED = "decided"


def attempt_store(store: dist.Store, name: str) -> dist.Store:
    """The part of the store with this name. torchrun's store outlasts a restart; this does not."""
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"farstep/{restart}/{name}", store)


def _polls() -> Iterator[float]:
    """Yields the seconds waited so far, less and less often."""
    start = time.monotonic()
    while True:
        waited = time.monotonic() - start
        yield waited
        time.sleep(min(0.001 + waited / 10, 0.25))


def sign_in(
    store: Any, key: str, me: int, among: Iterable[int]
) -> Iterator[tuple[list[int], float]]:
    """Adds this rank to a list. While others are not on it, yields them and the seconds waited."""
    store.append(key, f"{me} ")
    for waited in _polls():
        if not (missing := set(among).difference(map(int, store.get(key).split()))):
            return
        yield sorted(missing), waited


def _put(store: Any, key: str, data: bytes) -> None:
    store.set(key, data[:_MOST_BYTES])
    for start in range(_MOST_BYTES, len(data), _MOST_BYTES):
        store.append(key, data[start : start + _MOST_BYTES])


def _conclude(meeting: Any, error: Exception | None = None) -> None:
    """The first rank to do so sets the outcome for all."""
    meeting.compare_set("outcome", "", pack_error(error) if error else _DECIDED)


class StoreGroup(RankGroup):
    """All of its state is in the store, so an object may be made for one call."""

    def __init__(self, store: Any, members: list[int], me: int, timeout: float) -> None:
        super().__init__(members, me, timeout)
        self._store = store

    def give_up(self, purpose: str, error: Exception) -> NoReturn:
        """Raises `error`, and ends the call that the other ranks make for this purpose."""
        with suppress(dist.DistError):
            meeting = self._next_meeting(purpose)
            _conclude(meeting, AbortedError(f"rank {self.me} has given up: {error}"))
            self._leave(meeting)
        raise error

    def _exchange_bytes(
        self, purpose: str, note: bytes, decide: Callable[[list[bytes]], bytes]
    ) -> bytes:
        missing: list[int] = []
        try:
            meeting = self._next_meeting(purpose)
            _put(meeting, str(self.me), note)
            for missing, waited in sign_in(meeting, "came", self.me, self.members):
                if waited > self.timeout:
                    _conclude(meeting, self._timed_out(missing, purpose))
                if meeting.check(["outcome"]):
                    break
            missing = []
            outcome = self._await_outcome(meeting, purpose, decide)
            decision: bytes = meeting.get("decision") if outcome == _DECIDED else b""
        except dist.DistError as error:
            late = f"{name_ranks(missing)} had come" if missing else "the ranks could meet"
            raise UnavailableError(
                f"torch.distributed's store, which rank 0 or its launcher hosts, ended before "
                f"{late} to {purpose}; look there for the first error"
            ) from error
        with suppress(dist.DistError):
            self._leave(meeting)
        if outcome != _DECIDED:
            raise unpack_error(outcome)
        return decision

    def _next_meeting(self, purpose: str) -> Any:
        number = self._store.add(f"{purpose}/count/{self.me}", 1)
        return dist.PrefixStore(f"{purpose}/{number}", self._store)

    def _await_outcome(
        self, meeting: Any, purpose: str, decide: Callable[[list[bytes]], bytes]
    ) -> str:
        first, polls = self.members[0], _polls()
        while not meeting.check(["outcome"]):
            if self.me == first:
                _put(meeting, "decision", decide(meeting.multi_get([*map(str, self.members)])))
                _conclude(meeting)
            elif next(polls) > self.timeout:
                slow = f"rank {first} came to {purpose}, but was not done in {self.timeout:g} s"
                _conclude(meeting, wait_timeout_error([first], slow))
        outcome: bytes = meeting.get("outcome")
        return outcome.decode()

    def _leave(self, meeting: Any) -> None:
        """The first rank leaves last, since the store may end with it, and frees the keys."""
        meeting.add("left", 1)
        if self.me != self.members[0]:
            return
        for waited in _polls():
            if meeting.add("left", 0) == len(self.members):
                break
            if waited > GRACE_SECONDS:
                return
        for key in (*map(str, self.members), "came", "decision", "outcome", "left"):
            meeting.delete_key(key)


def is_first_rank() -> bool:
    """Of `world()`."""
    return not dist.is_initialized() or dist.get_rank() == 0


def world(timeout: float | None = None) -> StoreGroup:
    """All ranks, or this process alone. They wait as long as torch.distributed does, by default."""
    if not dist.is_initialized():
        return StoreGroup(None, [0], 0, 0)
    store: Any = default_store()  # Its stub lacks timeout.
    members = list(range(dist.get_world_size()))
    seconds = timeout or store.timeout.total_seconds()
    return StoreGroup(attempt_store(store, "world"), members, dist.get_rank(), seconds)
