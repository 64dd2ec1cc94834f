"""Keeps an optimizer's job in line with its parameter groups, and opens it anew if need be."""

import logging
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Container

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from .._compat.tensors import ignoring_subclasses
from .._errors import UsageError, warn
from .._job.rank_state import RankState
from .._job.session import Session
from .._loading.pretrained import MasterInitializer
from .._settings import Settings
from .._tensors.managed_param import ManagedParam
from .._tensors.param_registry import Groups, is_positional, listed
from .._tensors.state_kind import Kinds
from .kind_chooser import KindChooser, refuse_change
from .session_builder import SessionBuilder

_log = logging.getLogger("farstep")
_LARGE_MODEL = 100_000_000


class SessionOwner(torch.optim.Optimizer):
    """The half of `Optimizer` that has no public names."""

    average: float | None
    _loader: MasterInitializer | None
    # Picks single tensors out of groups with smaller moments. An integration sets it on the object
    # before it calls the constructor.
    _keeps_fp32_moments: Callable[[Tensor], bool] | None = None

    def _set_up(self, settings: Settings, chooser: KindChooser) -> None:
        """Before torch.optim's constructor, which adds the groups."""
        self._settings, self._chooser = settings, chooser
        self._session: Session | None = None
        self._user_state = b""
        self._restored: RankState | None = None  # By a resume or a load, for groups added later.
        self._restored_from: str | None = None
        self._closed = self._warned_of_fp32 = False

    def _mark_state(self) -> None:
        # torch.distributed.checkpoint takes a step of its own if `state` is empty.
        self.state = defaultdict(dict, {param: {} for _, param, _ in listed(self.param_groups)})

    def _open_session(self) -> Session:
        """The job, following the parameters only while that needs no other rank."""
        if self._closed:
            raise UsageError("the optimizer is closed")
        if self._session is None or len(self._session.ranks.members) == 1:
            return self._follow(admit=False)
        self._session.handle.check_usable()
        return self._session

    def _kinds(self, options: Groups | None = None, buffered: Collection[int] = ()) -> Kinds:
        """By the groups' own options, or by others that are about to be loaded."""
        kinds = self._chooser.choose(options or self.param_groups, self.average, buffered)
        return kinds._replace(keeps_fp32=self._keeps_fp32_moments)

    def _unfit(self, tensor: ManagedParam) -> bool:
        group = self.param_groups[tensor.group :][:1] if tensor.group is not None else []
        return bool(group) and not tensor.kind.serves(self._kinds(group).of(tensor.param, 0))

    def _follow_for(self, action: str) -> Session:
        session = self._follow()
        session.refuse_while_averaged(action)
        return session

    def _follow(
        self,
        frozen_too: Container[int] = (),
        admit: bool = True,
        options: Groups | None = None,
        buffered: Collection[int] = (),
    ) -> Session:
        """Returns the job, brought in line with the parameter groups. See `_kinds` for the rest."""
        if self._closed:
            raise UsageError("the optimizer is closed")
        session = self._session
        if session is None:
            return self._reopen(frozen_too, options, buffered)
        session.handle.check_usable()
        if session.weights.averaged:  # No master may be taken from the model now.
            return session
        if session.weights.returning:
            with session.handle.guard():
                session.synchronize()
        kinds = self._kinds(options, buffered)
        with ignoring_subclasses():
            differences = session.registry.compare(self.param_groups, kinds, frozen_too)
        new_ranks = dist.is_initialized() and not session.ranks.distributed
        unfit = differences.unfit and not session.resumed
        if not session.begun and (differences.changed or unfit or new_ranks):
            return self._reopen(frozen_too, options, buffered)
        if differences.unfit and admit:
            refuse_change(*differences.unfit, resumed=not session.begun)
        # The state of a parameter that is still the same object can be read.
        if differences.changed and (admit or not differences.changed.changed()):
            name = differences.changed.name
            raise UsageError(
                f"tensor {name!r} was swapped, cast, reshaped or moved after "
                "the first step or overlap(); do that earlier, or take the state_dict() first and "
                "load it into a new optimizer"
                + ("; to replace a group, pass named_parameters()" if is_positional(name) else "")
            )
        if new_ranks and dist.get_world_size() > 1:
            raise UsageError("torch.distributed was started after the first step or overlap()")
        if differences.fresh and admit:
            with session.handle.guard():
                session.add(differences.fresh)
                session.initialize_masters(differences.fresh)
            self._note_growth(session)
        return session

    def _reopen(
        self,
        frozen_too: Container[int],
        options: Groups | None = None,
        buffered: Collection[int] = (),
    ) -> Session:
        """Opens a job for the parameters as they are now, with any state loaded into the last."""
        old, settings = self._session, self._settings
        builder = SessionBuilder(
            old,
            settings,
            self.param_groups,
            frozen_too,
            lambda more: self._kinds(options, {*buffered, *more}),
        )
        if builder.make_room():
            self._session = None
        session = builder.open(self._loader, self._user_state)
        if old:
            old.close()
        elif session.resumed:
            self._take_back(session.resumed)
        elif settings.resume is _native.Resume.IF_PRESENT and session.ranks.leading:
            _log.warning("There is no job %r to resume; starting it afresh.", settings.job)
        self._session = session
        # A job that is opened again, as after a cast, is alive by then.
        if folder := session.handle.job.restored_from():
            self._restored_from = os.fsdecode(folder)
        weakref.finalize(self, session.close).atexit = False
        self._note_growth(session)
        return session

    def _take_back(self, rank_state: RankState) -> None:
        self._user_state, self._restored = rank_state.user_state, rank_state
        rank_state.restore_options(self.param_groups)
        self._chooser.remember(self.param_groups)

    def _note_growth(self, session: Session) -> None:
        self._mark_state()
        self._chooser.remember(self.param_groups, session.registry.tensors)
        wide = sum(t.shape.numel() for t in session.registry.tensors if t.dtype is torch.float32)
        if wide >= _LARGE_MODEL and not self._warned_of_fp32:
            self._warned_of_fp32 = True
            warn(
                f"{wide:,} parameters are float32. The servers keep fp32 masters in any case, so "
                f"16-bit weights (model.bfloat16()) would save {4 * wide / 1e9:.1f} GB of weights "
                "and gradients on the trainers, and halve the traffic of each step"
            )
