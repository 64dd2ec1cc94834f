"""Copies of the trained model, such as DPO's reference, must compute as it does in 16 bits.

Otherwise the two differ before any update. A copy may also be a moving average, which would stall
in 16 bits, so it keeps its weights and rounds them for each forward pass.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from .._compat.modules import parameter_table, plain_name
from .._gates import Hook
from .._tensors.shards import is_dtensor


def round_like(copy: nn.Module, trained: nn.Module, undo: ExitStack) -> None:
    """Does nothing unless `copy` has the trained model's names and shapes."""
    own, theirs = (
        {plain_name(name): param for name, param in model.named_parameters()}
        for model in (copy, trained)
    )
    if own.keys() != theirs.keys() or any(own[name].shape != theirs[name].shape for name in own):
        return
    dtypes = {
        id(param): theirs[name].dtype
        for name, param in own.items()
        if param.dtype is torch.float32 and theirs[name].itemsize == 2 and not is_dtensor(param)
    }
    for module in copy.modules():
        named = module.named_parameters(recurse=False)
        if narrowed := {name: dtypes[id(param)] for name, param in named if id(param) in dtypes}:
            kept: dict[str, Any] = {}
            before, after = Hook(partial(_narrow, narrowed, kept)), Hook(partial(_restore, kept))
            undo.enter_context(module.register_forward_pre_hook(before))
            undo.enter_context(module.register_forward_hook(after, always_call=True))


def _narrow(dtypes: dict[str, torch.dtype], kept: dict[str, Any], module: Any) -> None:
    _restore(kept, module)  # Ctrl-C skips the hooks that follow a forward pass.
    params = parameter_table(module)
    for name, dtype in dtypes.items():
        kept[name] = params[name]
        params[name] = kept[name].to(dtype)


def _restore(kept: dict[str, Any], module: Any) -> None:
    parameter_table(module).update(kept)
    kept.clear()
