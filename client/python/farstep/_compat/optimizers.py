"""What torch.optim's optimizers and schedulers, and torch.amp's scaler, keep to themselves."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .features import require
from .fsdp import fsdp_groups, shards_of


def hooks_among(attributes: dict[str, Any]) -> dict[str, Any]:
    """Those of an optimizer's attributes that hold the hooks registered on it."""
    return {name: value for name, value in attributes.items() if name.endswith("_hooks")}


def mark_for_schedulers(optimizer: Optimizer, step: Callable[..., Any]) -> None:
    """Without these marks a scheduler warns that `step` was replaced, or was never called."""
    vars(step)["_wrapped_by_lr_sched"] = vars(optimizer)["_opt_called"] = True


def set_last_rates(scheduler: LRScheduler, rates: list[float | Tensor]) -> None:
    """Those that `get_last_lr` returns."""
    scheduler._last_lr = rates


def reshard_modules_of(params: Iterable[Tensor]) -> None:
    """Frees FSDP2's gathered copies of these. A root keeps its own until a backward pass."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return
    require("FSDP2")
    from torch.distributed._composable_state import _module_state_mapping

    wanted = set(map(id, params))
    for module in list(_module_state_mapping):
        if isinstance(module, fsdp.FSDPModule):
            shards = (shard for group in fsdp_groups(module) for shard in shards_of(group))
            if not wanted.isdisjoint(map(id, shards)):
                module.reshard()


def scaler_settings(scaler: Any) -> dict[str, Any]:
    """Those of an enabled torch.amp.GradScaler, as arguments of a LossScale."""
    return {"initial": scaler._init_scale, "window": scaler._growth_interval}
