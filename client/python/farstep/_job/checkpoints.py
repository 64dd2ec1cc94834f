"""Saves, loads and moves, which the client carries out, as PyTorch's side sees them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from .. import _native
from .._errors import Error, warn
from .rank_state import RankState
from .session import Session

_T = TypeVar("_T")
_log = logging.getLogger("farstep")


class PendingSave:
    """A checkpoint that is being written. If nobody waits for it, `close()` does, and may raise."""

    def __init__(self, transfer: _native.Transfer) -> None:
        self._transfer = transfer

    def done(self) -> bool:
        """Whether it has ended, well or not."""
        return self._transfer.done()

    def wait(self) -> None:
        """Returns once it is durable, or raises why it is not. Ctrl-C abandons the save."""
        self._transfer.wait()


def run_leader_task(session: Session, call: Callable[[], _T]) -> _T:
    """Collective. Unlike other errors, a refusal leaves the job open, even with several ranks."""
    with session.handle.guard():
        session.synchronize(together=True)
        try:
            return call()
        except Error as error:
            if not session.handle.job.settled():
                raise
            refusal = error
    raise refusal


def save(session: Session, folder: bytes, rank_state: RankState) -> PendingSave:
    session.check_whole()
    alone = len(session.ranks.members) == 1
    if not alone and rank_state.user_state != session.committed:
        warn("with several ranks, a checkpoint has each user_state as of the last step()")
        rank_state.user_state = session.committed
    with session.handle.guard():
        session.synchronize()
        if alone:
            session.weights.adopt_edits(t for t in session.registry.tensors if t.comparable())
            session.handle.drain()
        return PendingSave(session.handle.job.save(folder, session.encode(rank_state)))


@dataclass(frozen=True)
class Contents:
    """A checkpoint's tensors, by their names on the servers."""

    names: set[str]
    removed: set[str]  # Those that the optimizer no longer listed.
    own: RankState  # This rank's.


def inspect(session: Session, folder: bytes) -> Contents:
    """Collective."""
    names, states, at_the_save = run_leader_task(
        session, lambda: session.handle.job.inspect(folder)
    )
    own = _own_state(session, states, at_the_save)
    if at_the_save:
        states = [at_the_save, *states[1:]]
    removed = {name for state in states for name in RankState.decode(state).removed}
    return Contents(set(names), removed, own)


def load(session: Session, folder: bytes, contents: Contents) -> RankState:
    """Collective. Returns what this rank had saved.

    The job has the checkpoint's tensors, apart from any that either optimizer has removed.
    """
    optional = sorted(contents.removed.union(session.removed()))
    job, was_half_loaded = session.handle.job, session.half_loaded
    version = job.version()
    session.half_loaded = True
    try:
        states, at_the_save = run_leader_task(session, lambda: job.load(folder, optional))
    except BaseException:
        if job.version() == version:
            session.half_loaded = was_half_loaded
        raise
    session.last_step.forget()
    tensors = session.registry.tensors
    loaded = [t for t in tensors if session.name_on_servers(t.name) in contents.names]
    with session.handle.guard():
        session.reload_weights(loaded)
    session.half_loaded = False
    if (left_out := contents.names.difference(job.names())) and session.ranks.leading:
        _log.warning(
            "The optimizer lacks %d of the trained tensors in the checkpoint, such as %r. The "
            "model has not been given their weights.",
            *(len(left_out), min(left_out)),
        )

    session.committed = (session.rank_state_from(states) or RankState()).user_state
    own = _own_state(session, states, at_the_save)
    session.restore_buffers(loaded, own)
    return own


def _own_state(session: Session, states: list[bytes], at_the_save: bytes) -> RankState:
    own = session.rank_state_from(states) or RankState()
    if at_the_save:
        latest = RankState.decode(at_the_save)
        # A scheduler has stepped since. It has done the same on every rank that was like rank 0.
        if own.groups == RankState.decode(states[0]).groups:
            own.groups = latest.groups
            own.idle_buffers |= latest.idle_buffers
        if len(states) == 1:
            own.user_state = latest.user_state
    return own
