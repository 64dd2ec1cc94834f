"""What the servers keep for a tensor. That is fixed when the tensor joins the job."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from torch import Tensor

from .._native import Moments, Rule, State, state_arrays

# Every array that a tensor may have, by its key in a state dict.
ARRAYS = {state.name.lower(): state for state in State}

_TITLES = {
    Rule.ADAM: "Adam without amsgrad",
    Rule.AMSGRAD: "Adam with amsgrad",
    Rule.SGD: "SGD without momentum",
    Rule.MOMENTUM_SGD: "SGD with momentum",
    Rule.LION: "Lion",
    Rule.ADAGRAD: "Adagrad",
}


@dataclass(frozen=True)
class StateKind:
    rule: Rule
    moments: Moments
    average: bool
    initial_sum: float = field(default=0.0, compare=False)  # Adagrad's.

    @property
    def arrays(self) -> tuple[str, ...]:
        """Their keys, in the order in which the servers store them."""
        return array_keys(self.rule, self.average)

    @property
    def counts_steps(self) -> bool:
        """Whether the rule's arithmetic depends on the step count, beyond a first step."""
        return self.rule in (Rule.ADAM, Rule.AMSGRAD, Rule.ADAGRAD)

    def initial(self, moment: str) -> float:
        """The value of each of its elements before the first step."""
        return self.initial_sum if moment == "sum" else 0.0

    def with_buffer(self) -> "StateKind":
        """Plain SGD with a momentum buffer. Any other kind stays as it is."""
        return replace(self, rule=Rule.MOMENTUM_SGD) if self.rule is Rule.SGD else self

    def serves(self, wanted: "StateKind") -> bool:
        """A momentum buffer waits while there is no momentum, as PyTorch's does."""
        return self is wanted or self == wanted or self == wanted.with_buffer()

    def __str__(self) -> str:
        average = "an" if self.average else "no"
        return f"{_TITLES[self.rule]}, {self.moments.name.lower()} moments and {average} average"


DEFAULT_KIND = StateKind(Rule.ADAM, Moments.FP32, average=False)


@cache
def array_keys(rule: Rule, average: bool) -> tuple[str, ...]:
    return tuple(state.name.lower() for state in state_arrays(rule, average))


class Kinds(NamedTuple):
    """Those that an optimizer's parameters need."""

    by_group: Sequence[StateKind]
    # The id() of those that need a momentum buffer, even while their group has no momentum.
    buffered: Container[int] = ()
    keeps_fp32: Callable[[Tensor], bool] | None = None  # Whatever moments its group has.

    def of(self, param: Tensor, group: int) -> StateKind:
        kind = self.by_group[group]
        if self.keeps_fp32 and self.keeps_fp32(param):
            kind = replace(kind, moments=Moments.FP32)
        return kind.with_buffer() if id(param) in self.buffered else kind
