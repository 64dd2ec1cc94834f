"""Stops DDP from reducing gradients, which Farstep does. It still broadcasts buffers."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._gates import Hook


class _IdleReducer:
    """Pipeline schedules and static graphs start the reducer whatever the wrapper's flags say."""

    def __init__(self, reducer: object) -> None:
        self._reducer = reducer

    def __getattr__(self, name: str) -> Any:
        if name in ("prepare_for_backward", "_delay_all_reduce"):
            return lambda *_: None
        return getattr(self._reducer, name)


def running_ddp() -> DistributedDataParallel | None:
    """The wrapper whose forward pass is under way."""
    wrapper: DistributedDataParallel | None = DistributedDataParallel._get_active_ddp_module()
    return wrapper


def bypass_reducer(wrapper: DistributedDataParallel, undo: ExitStack) -> None:
    def keep_buffers_in_step(_: nn.Module) -> None:
        if torch.is_grad_enabled():
            wrapper.require_forward_param_sync = True

    idle = {"require_backward_grad_sync": False, "reducer": _IdleReducer(wrapper.reducer)}
    undo.callback(vars(wrapper).update, require_backward_grad_sync=True, reducer=wrapper.reducer)
    vars(wrapper).update(idle)
    undo.enter_context(wrapper.register_forward_hook(Hook(keep_buffers_in_step)))
