"""Opens a session for an optimizer's parameters as they are now."""

import dataclasses
from collections.abc import Callable, Collection, Container
from contextlib import suppress
from typing import Any

from .. import _native
from .._errors import Error
from .._job import state_io
from .._job.rank_state import RankState
from .._job.session import Session
from .._loading.pretrained import MasterInitializer
from .._settings import Settings
from .._tensors.param_registry import ParamRegistry, listed
from .._tensors.state_kind import Kinds
from .kind_chooser import saved_buffers


def inherited(session: Session, groups: list[dict[str, Any]]) -> set[int]:
    """The id() of each parameter that the job had before, whether or not it is frozen now."""
    return {id(param) for name, param, _ in listed(groups) if session.inherits(name)}


class SessionBuilder:
    """Carries over any state that was loaded into the `old` session, which has taken no step."""

    def __init__(
        self,
        old: Session | None,
        settings: Settings,
        groups: list[dict[str, Any]],
        frozen_too: Container[int],
        kinds_with: Callable[[Collection[int]], Kinds],
    ) -> None:
        """`kinds_with` takes the id() of further parameters that need a momentum buffer."""
        self._kinds_with = kinds_with
        self._old, self._settings, self._groups = old, settings, groups
        self._params = {name: param for name, param, _ in listed(groups)}
        self._carried: dict[int, state_io.TensorState] = {}
        self._counters: dict[str, Any] = {}
        if old and not old.resumed:
            with old.handle.guard():
                self._carried, self._counters = state_io.carry(old, self._params)
            self._settings = dataclasses.replace(settings, resume=_native.Resume.NO)
        keys = map(id, self._params.values())
        self._wanted = {key for key in keys if key in self._carried or key in frozen_too}
        self._tensors = ParamRegistry().compare(groups, kinds_with(()), self._wanted).fresh

    def make_room(self) -> bool:
        """Closes the old session, for its memory or name, unless that would risk loaded state."""
        old, named = self._old, bool(self._settings.job)
        if old is None or (self._carried and not named):
            return False
        old.close(delete=named and not old.resumed)
        return True

    def open(self, loader: MasterInitializer | None, user_state: bytes) -> Session:
        groups, tensors, carried = self._groups, self._tensors, self._carried
        session = Session(self._settings, tensors, list(self._params))
        try:
            if session.resumed:
                buffered = saved_buffers(session.resumed, session, groups, session.inherited)
                kinds, wanted = (
                    self._kinds_with(buffered),
                    self._wanted | inherited(session, groups),
                )
                tensors = ParamRegistry().compare(groups, kinds, wanted).fresh
                session.check_inherited(tensors)
            with session.handle.guard():
                session.add(tensors)
                if loader:
                    loader.fill(session, tensors)
                if carried:
                    states = {t: carried[id(t.param)] for t in tensors if id(t.param) in carried}
                    state_io.write(session, states, self._counters, RankState(groups, user_state))
                    session.half_loaded = False
                session.initialize_masters(tensors)
        except BaseException:
            # A new job that was refused must not keep its name from the next try.
            with suppress(Error):
                session.close(delete=bool(self._settings.job) and not session.resumed)
            raise
        return session
