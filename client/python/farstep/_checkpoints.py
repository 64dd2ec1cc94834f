"""Saves, loads and moves, which the client carries out, as PyTorch's side sees them."""

from collections.abc import Callable
from typing import TypeVar

from . import _native
from ._errors import Error, warn
from ._keepsake import Keepsake
from ._session import Session

_T = TypeVar("_T")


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


def errand(session: Session, call: Callable[[], _T]) -> _T:
    """Collective. Unlike other errors, a refusal leaves the job open, even with several ranks."""
    with session.channel.guard():
        session.synchronize(together=True)
        try:
            return call()
        except Error as error:
            if not session.channel.job.settled():
                raise
            refusal = error
    raise refusal


def save(session: Session, folder: bytes, keepsake: Keepsake) -> PendingSave:
    session.check_whole()
    alone = len(session.ranks.members) == 1
    if not alone and keepsake.user_state != session.committed:
        warn("with several ranks, a checkpoint has each user_state as of the last step()")
        keepsake.user_state = session.committed
    with session.channel.guard():
        session.synchronize()
        if alone:
            session.weights.adopt_edits(t for t in session.roster.tensors if t.comparable())
            session.channel.drain()
        return PendingSave(session.channel.job.save(folder, keepsake.encode()))


def load(session: Session, folder: bytes) -> Keepsake:
    """Collective. The job has the checkpoint's tensors. Returns what this rank had saved."""
    job, was_half_loaded = session.channel.job, session.half_loaded
    version = job.version()
    session.half_loaded = True
    try:
        states, at_the_save = errand(session, lambda: job.load(folder))
    except BaseException:
        if job.version() == version:
            session.half_loaded = was_half_loaded
        raise
    with session.channel.guard():
        session.reload_weights(session.roster.tensors)
    session.half_loaded = False

    own = session.keepsake_from(states) or Keepsake()
    session.committed = own.user_state
    if at_the_save:
        latest = Keepsake.decode(at_the_save)
        # A scheduler has stepped since. It has done the same on every rank that was like rank 0.
        if own.groups == Keepsake.decode(states[0]).groups:
            own.groups = latest.groups
        if len(states) == 1:
            own.user_state = latest.user_state
    return own
