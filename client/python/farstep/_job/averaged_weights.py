"""Puts the moving average into the model for a while."""

from collections.abc import Generator

import torch

from .._compat.optimizers import reshard_modules_of
from .._errors import warn
from .._tensors.managed_param import ManagedParam
from .session import Session


def show_average(session: Session) -> Generator[None, None, None]:
    """Yields once, while the model holds the average. Collective."""
    handle, weights = session.handle, session.weights
    if weights.averaged:
        yield
        return
    session.check_whole()
    if session.schedule:
        session.schedule.end_pass()
    tensors = list(session.registry.tensors)
    shown: dict[ManagedParam, int] = {}
    together = False  # An exception may be this rank's alone.
    try:
        with handle.guard():
            session.adopt_all_edits("take the averaged weights")
            session.stage.barrier("take the averaged weights")
            weights.switch_to_average(tensors)
            _replace(session, tensors, together=True)
            shown = {tensor: tensor.fingerprint() for tensor in tensors if not tensor.streamed}
        yield
        together = True
    finally:
        # From here on, whatever waits for the weights brings them back, should this be cut short.
        weights.averaged = False
        if weights.returning and handle.idle:
            with handle.guard():
                edited = [t.name for t in tensors if _edited(session, t, shown)]
                _replace(session, tensors, together)
            if edited:
                warn(
                    f"{len(edited)} tensors, such as {edited[0]!r}, were edited within "
                    "averaged_weights(), and have got their weights back without those edits; "
                    "make the edits outside it"
                )


def _replace(session: Session, tensors: list[ManagedParam], together: bool) -> None:
    """Waits for the weights that are owed, and outdates what was derived from the old ones."""
    params = [tensor.param for tensor in tensors]
    torch.autograd.graph.increment_version(params)
    torch.clear_autocast_cache()
    if any(tensor.shard for tensor in tensors):
        reshard_modules_of(params)
    session.synchronize(together)


def _edited(session: Session, tensor: ManagedParam, shown: dict[ManagedParam, int]) -> bool:
    if session.weights.streamer and tensor.streamed:
        return session.weights.streamer.edited(tensor) is not None
    return tensor in shown and tensor.comparable() and tensor.fingerprint() != shown[tensor]
