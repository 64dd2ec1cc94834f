"""Hugging Face's models and Trainer. Transformers itself is not imported."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from .features import require


def weight_initializer(model: Any, module: nn.Module) -> Callable[[], object]:
    """How a PreTrainedModel sets up one of its modules."""
    require("init_from= with a Hugging Face model")
    return partial(model._init_weights, module)


def fp32_patterns(module: nn.Module, dtype: torch.dtype | None) -> list[str]:
    """Of the names of parameters that would overflow in `dtype`. Any module may declare some."""
    patterns = [*(getattr(module, "_keep_in_fp32_modules_strict", None) or ())]
    if dtype is torch.float16:
        patterns += getattr(module, "_keep_in_fp32_modules", None) or ()
    return patterns


def turn_on_fsdp(args: Any) -> None:
    """In TrainingArguments that have been made without it. Transformers 5.6 has other defaults."""
    args.fsdp, args.fsdp_config = True, {**(args.fsdp_config or {}), "version": 2}
    defaults = {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "state_dict_type": "FULL_STATE_DICT"}
    args.fsdp_plugin_args = defaults | args._process_fsdp_args()


def mark_scheduler_as_created(trainer: Any) -> None:
    """The Trainer then makes a new one for each training, as it does with its own."""
    trainer._created_lr_scheduler = True


def logging_counters(trainer: Any) -> dict[str, Any]:
    """What the Trainer's next log entry is made from. Jobs store these keys."""
    names = ("_tr_loss", "_globalstep_last_logged", "current_flos")
    return {name: getattr(trainer, name) for name in names}


def set_logging_counters(trainer: Any, saved: dict[str, Any]) -> None:
    trainer._tr_loss.copy_(saved["_tr_loss"])
    trainer._globalstep_last_logged = saved["_globalstep_last_logged"]
    trainer.current_flos = saved["current_flos"]
