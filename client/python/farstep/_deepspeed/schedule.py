"""DeepSpeed's WarmupLR, WarmupDecayLR and WarmupCosineLR, as one PyTorch scheduler."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from .._compat.optimizers import set_last_rates
from .._errors import UsageError, warn

KINDS = ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR")


@dataclass(frozen=True)
class Schedule:
    kind: str
    warmup: int
    logarithmic: bool
    total: int = 0
    # One for all groups, or one each. For the cosine, fractions of the group's own rate.
    low: tuple[float, ...] = (0.0,)
    high: tuple[float, ...] = ()  # Empty: the group's own rate.
    floor: float = 0.0  # Where the cosine ends.

    def rate(self, applied: int, group: int, own: float) -> float:
        """For the step after so many applied ones. DeepSpeed's clock starts at -1."""
        clock, warmup, cosine = applied - 1, max(2, self.warmup), self.kind == "WarmupCosineLR"
        low = self.low[group % len(self.low)] * (own if cosine else 1)
        high = self.high[group % len(self.high)] if self.high else own
        if clock < 0:
            return 0.0 if cosine else low
        span = max(1, self.total - warmup)
        if clock < warmup:
            height = math.log(clock + 1, warmup) if self.logarithmic else clock / warmup
        elif cosine:
            low = self.floor * own
            height = (1 + math.cos(math.pi * min(1, (clock - warmup + 1) / span))) / 2
        else:
            height = max(0, (self.total - clock) / span) if self.kind == "WarmupDecayLR" else 1
        return low + (high - low) * height


class Scheduler(LRScheduler):
    """Its position, `last_epoch`, is the number of steps that have been applied."""

    def __init__(self, optimizer: Optimizer, schedule: Schedule) -> None:
        groups = len(optimizer.param_groups)
        if {len(schedule.low), len(schedule.high)} - {0, 1, groups}:
            raise UsageError(f"the scheduler's lists of rates need one for each of {groups} groups")
        self._schedule = schedule
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        rates = enumerate(map(float, self.base_lrs))
        return [self._schedule.rate(self.last_epoch, group, own) for group, own in rates]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        rates = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        set_last_rates(self, rates)


def wind_forward(scheduler: Any, applied: int) -> None:
    """For a checkpoint that has no state of the scheduler's, but has just set the rates."""
    scheduler = getattr(scheduler, "scheduler", scheduler)  # Accelerate's wrapper.
    if isinstance(scheduler, Scheduler):
        scheduler.load_state_dict({"last_epoch": applied})
    elif isinstance(scheduler, LambdaLR):
        scheduler.last_epoch = applied - 1
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*`lr_scheduler.step")
            scheduler.step()
    else:
        warn(f"the checkpoint has no scheduler; put yours where {applied} steps have left it")
