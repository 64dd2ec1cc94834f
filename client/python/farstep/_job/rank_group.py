"""The one way in which ranks agree: each proposes, the first decides, and all hear the decision."""

import hashlib
import json
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from itertools import zip_longest
from typing import Any, TypeVar, cast

from .._errors import UnavailableError, UsageError
from .packing import pack, pack_error, unpack, unpack_error

_T = TypeVar("_T")


def name_ranks(ranks: Collection[int]) -> str:
    shown = ", ".join(map(str, sorted(ranks)[:32]))
    more = f" and {len(ranks) - 32} more" if len(ranks) > 32 else ""
    return f"rank{'s' * (len(ranks) > 1)} {shown}{more}"


def wait_timeout_error(missing: Collection[int], message: str) -> UnavailableError:
    error = UnavailableError(message)
    error.reason, error.ranks = "wait_timeout", tuple(missing)
    return error


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


class RankGroup(ABC):
    """Some ranks, by their numbers in the default process group. Every method is collective.

    A `purpose` ends the sentence "rank 3 did not come to". A timeout names the missing ranks.
    Values are what `torch.load(weights_only=True)` reads: tensors, numbers, text and containers.
    `JobGroup` meets on a job's first server, and `StoreGroup` where there is no job.
    """

    def __init__(self, members: list[int], me: int, timeout: float) -> None:
        self.members, self.me, self.timeout = members, me, timeout

    @abstractmethod
    def _exchange_bytes(
        self, purpose: str, note: bytes, decide: Callable[[list[bytes]], bytes]
    ) -> bytes:
        """As `exchange`, for two or more ranks, with the notes in their order."""

    def _timed_out(self, missing: Collection[int], purpose: str) -> UnavailableError:
        return wait_timeout_error(
            missing,
            f"{name_ranks(missing)} did not come to {purpose} within {self.timeout:g} s; look "
            "there for the first error, or raise timeout=",
        )

    def exchange(
        self, purpose: str, proposal: object, decide: Callable[[dict[int, Any]], _T]
    ) -> _T:
        """The first rank calls `decide` with each rank's proposal. All get its value or error."""
        if len(self.members) == 1:
            return decide({self.me: proposal})
        raised: list[Exception] = []

        def decide_on_bytes(notes: list[bytes]) -> bytes:
            try:
                proposals = dict(zip(self.members, map(unpack, notes), strict=True))
                return pack((decide(proposals), None))
            except Exception as error:
                raised.append(error)
                return pack((None, pack_error(error)))

        decision, failure = unpack(self._exchange_bytes(purpose, pack(proposal), decide_on_bytes))
        if failure:
            raise raised.pop() if raised else unpack_error(failure)
        return cast("_T", decision)

    def barrier(self, purpose: str) -> None:
        # Some jobs have one in every step, so it packs nothing.
        if len(self.members) > 1:
            self._exchange_bytes(purpose, b"", lambda _: b"")

    def broadcast(self, purpose: str, find: Callable[[], _T]) -> _T:
        """Only the first rank calls `find`, once all have come. All get its value or error."""
        return self.exchange(purpose, None, lambda _: find())

    def all_gather(self, purpose: str, value: _T) -> dict[int, _T]:
        return self.exchange(purpose, value, lambda values: values)

    def check_equal(
        self, purpose: str, facts: list[str], advice: str, peers: object = None
    ) -> None:
        """Fails on all ranks, unless those with equal `peers` have equal facts."""
        disagreement = self.exchange(purpose, (digest(peers), digest(facts)), _find_disagreement)
        if disagreement is None:
            return
        usual, odd = disagreement
        told = self.all_gather("compare notes", facts if self.me in (usual[0], odd[0]) else [])
        pairs = zip_longest(told[usual[0]], told[odd[0]], fillvalue="nothing")
        expected, found = next(pair for pair in pairs if pair[0] != pair[1])
        raise UsageError(
            f"the ranks disagree: {name_ranks(odd)} with {found}, against "
            f"{name_ranks(usual)} with {expected}; {advice}"
        )

    def finish_together(self, purpose: str, work: Iterator[object]) -> None:
        """Runs each rank's `work` to its end, however long that takes.

        The ranks meet every few seconds, between its items, so one that is dead or stuck is named.
        """
        interval = min(5, self.timeout / 4)
        anyone_busy = True
        while anyone_busy:
            deadline = time.monotonic() + interval
            busy = any(time.monotonic() > deadline for _ in work)
            anyone_busy = self.exchange(purpose, busy, lambda flags: any(flags.values()))


def _find_disagreement(digests: dict[int, tuple[str, str]]) -> tuple[list[int], list[int]] | None:
    """Of the first peers that differ: the ranks with the commonest facts, and with the next."""
    by_peers: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, (peers, facts) in digests.items():
        by_peers[peers][facts].append(rank)
    for by_facts in by_peers.values():
        usual, *others = sorted(by_facts.values(), key=len, reverse=True)
        if others:
            return usual, others[0]
    return None
