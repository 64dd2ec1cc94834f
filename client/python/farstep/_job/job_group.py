"""Ranks that meet on their job's first server, through the client's Coordinator."""

from collections.abc import Callable

from .._errors import UnavailableError
from .job_handle import JobHandle
from .rank_group import RankGroup
from .ranks import Ranks


class JobGroup(RankGroup):
    """Its methods need the handle's guard, which tells the other ranks of this one's error."""

    def __init__(self, handle: JobHandle, ranks: Ranks, members: list[int]) -> None:
        super().__init__(members, ranks.me, ranks.timeout)
        self._handle = handle
        # The client numbers the job's ranks from zero.
        self._job_ranks = ranks.members
        numbers = {rank: number for number, rank in enumerate(ranks.members)}
        self._among = [numbers[rank] for rank in members]

    def _exchange_bytes(
        self, purpose: str, note: bytes, decide: Callable[[list[bytes]], bytes]
    ) -> bytes:
        try:
            return self._handle.job.exchange(purpose, self._among, note, decide)
        except UnavailableError as error:
            if not error.ranks:
                raise
            missing = [self._job_ranks[number] for number in error.ranks]
            raise self._timed_out(missing, purpose) from error
