"""Opens the job, on the user's servers or on one inside this process."""

import atexit
import os
import sys
import time

from .. import _native
from .._errors import UsageError
from .._settings import Settings
from .ranks import Ranks

# Embedded servers that other ranks use, which may be after this one has closed its optimizer.
_shared: list[tuple[_native.Embedded, float]] = []
os.register_at_fork(after_in_child=_shared.clear)
# The processes, this one or its ancestors, in which gRPC has run.
_grpc_users: set[int] = set()


def claim_grpc() -> None:
    # It would wait for threads that it has not, and take its parent's events.
    if _grpc_users - {os.getpid()}:
        raise UsageError(
            "gRPC cannot be used in a process that was forked after its parent had used it; "
            'start this one with multiprocessing\'s "spawn" or "forkserver"'
        )
    _grpc_users.add(os.getpid())


def open_job(settings: Settings, ranks: Ranks) -> tuple[_native.Job, _native.Embedded | None]:
    """Collective. An embedded server stops once it is dropped."""
    rank, size = ranks.members.index(ranks.me), len(ranks.members)
    options = settings.job_options(rank, size)
    embedded = None
    if settings.servers or size > 1:
        claim_grpc()
    if not settings.servers:
        if ranks.hosts > 1:
            raise UsageError(
                f"the job's ranks are on {ranks.hosts} nodes, and an embedded server serves one; "
                "start `farstep serve`, and pass servers= or set FARSTEP_SERVERS"
            )
        if rank == 0:
            embedded = _native.Embedded(size > 1, *settings.spill or (b"", 0))
        else:
            options.server_host = f"rank {ranks.members[0]}"
    job = _native.Job(options, embedded, ranks.broadcast)
    if embedded and size > 1:
        _shared[:] = [entry for entry in _shared if entry[0].in_use()]
        _shared.append((embedded, settings.timeout))
    return job, embedded


@atexit.register
def _outlast_the_other_ranks() -> None:
    """Runs after the sessions have closed, since it was registered before they were."""
    crashed = hasattr(sys, "last_value")
    for embedded, timeout in _shared:
        # After a crash, just long enough for the others to learn the reason.
        deadline = time.monotonic() + (min(timeout, 2) if crashed else timeout)
        while embedded.in_use() and time.monotonic() < deadline:
            time.sleep(0.02)
    _shared.clear()
