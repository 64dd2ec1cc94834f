"""Derives the kind of each tensor's state from the options of its group."""

from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any, NoReturn

from .._errors import UsageError
from .._job.rank_state import RankState
from .._job.session import Session
from .._native import Moments, Rule
from .._settings import number, parse_average, parse_moments
from .._tensors.managed_param import ManagedParam
from .._tensors.param_registry import Groups, listed
from .._tensors.state_kind import Kinds, StateKind

# Every step compares each tensor's kind with its group's, which is quickest if they are one object.
_shared = lru_cache(maxsize=256)(StateKind)


class KindChooser:
    """It must not refer to the optimizer, whose collection ends the job."""

    def __init__(
        self,
        rule_of: Callable[[Mapping[str, Any]], Rule],
        moments: object,
        defaults: Mapping[str, Any],
    ) -> None:
        self._rule_of, self._moments = rule_of, parse_moments(moments)
        # PyTorch takes it from the constructor, whatever a group says.
        self._initial_sum = number(
            "initial_accumulator_value", defaults.get("initial_accumulator_value", 0)
        )
        self._buffered: set[int] = set()  # The id() of each parameter that has had momentum.

    def _kind_of(self, group: Mapping[str, Any], average: object) -> StateKind:
        own = group.get("moments")  # Anything but a str under that key is the script's own.
        moments = parse_moments(own) if isinstance(own, str) else self._moments
        rule = self._rule_of(group)
        if rule is Rule.AMSGRAD and moments is Moments.INT8:
            raise UsageError(
                'amsgrad=True cannot have moments="int8": its maximum would keep the peaks of the '
                'rounding noise, and shrink every step; use moments="bf16"'
            )
        return _shared(rule, moments, parse_average(average) is not None, self._initial_sum)

    def choose(self, groups: Groups, average: object, buffered: Collection[int] = ()) -> Kinds:
        """`buffered` has the id() of further parameters that need a momentum buffer."""
        by_group = [self._kind_of(group, average) for group in groups]
        return Kinds(by_group, self._buffered.union(buffered) if buffered else self._buffered)

    def remember(self, groups: Groups, tensors: Collection[ManagedParam] = ()) -> None:
        """Notes the groups that have momentum now. Their tensors get buffers whenever they join."""
        self._buffered.update(id(t.param) for t in tensors if t.kind.rule is Rule.MOMENTUM_SGD)
        for group in groups:
            if self._rule_of(group) is Rule.MOMENTUM_SGD:
                self._buffered.update(map(id, group["params"]))


def saved_buffers(
    saved: RankState | None, session: Session, groups: Groups, names: Collection[str]
) -> set[int]:
    """The id() of each parameter that had a momentum buffer in an earlier job with these `names`.

    The script need not say so yet: a scheduler may have set the momentum.
    """
    if saved is None:
        return set()
    options = saved.options_of(groups)
    return {
        id(param)
        for own_name, param, group in listed(groups)
        if (name := session.name_on_servers(own_name)) in names
        and (options[group].get("momentum") or name in saved.idle_buffers)
    }


def refuse_change(tensor: ManagedParam, wanted: StateKind, resumed: bool) -> NoReturn:
    had = tensor.kind
    if wanted.rule is Rule.MOMENTUM_SGD and had.rule is Rule.SGD:
        fix = "construct the optimizer with a momentum, which may then fall to 0 and return"
    elif wanted.rule is not had.rule:
        fix = "set amsgrad= when you construct the optimizer"
    elif wanted.average != had.average:
        fix = "set average= when you construct the optimizer, and later change only its value"
    else:
        fix = "set moments= when you construct the optimizer"
    raise UsageError(
        f"tensor {tensor.name!r} would now need {wanted}, but the servers keep {had}, and that "
        f"cannot change {'in a resumed job' if resumed else 'after the first step or overlap()'}; "
        f"{fix}. To keep what has been trained, load this one's state_dict() into the new one"
    )
