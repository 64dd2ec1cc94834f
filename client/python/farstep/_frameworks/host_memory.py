"""Refuses to have a host's ranks load more copies of a model than its memory holds."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .. import _native
from .._errors import OutOfMemoryError
from .._optim.kind_chooser import KindChooser
from .._tensors.param_registry import listed
from .recipe import Recipe


def least_state(model: nn.Module, options: Mapping[str, Any]) -> float:
    """The bytes that a server needs under any rule, for as long as the optimizer is not known."""
    averaged = options.get("average") is not None
    each = _native.server_bytes(_native.Rule.SGD, _native.Moments.FP32, averaged)
    trained = sum(param.numel() for param in model.parameters() if param.requires_grad)
    return (each + _second_slot(options)) * trained


def state_of(optimizer: torch.optim.Optimizer, recipe: Recipe, options: dict[str, Any]) -> float:
    """The bytes that a server needs for it."""
    chosen, groups = recipe.options(options), [dict(group) for group in optimizer.param_groups]
    for group in groups:
        recipe.fit_group(group)
    chooser = KindChooser(recipe.kind._rule_of, chosen["moments"], {})
    kinds = chooser.choose(groups, chosen["average"])
    if chosen["moments"] == recipe.moments:
        kinds = kinds._replace(keeps_fp32=recipe.keeps_fp32)
    trained = [(p.numel(), kinds.of(p, i)) for _, p, i in listed(groups) if p.requires_grad]
    return sum(
        size * (_native.server_bytes(kind.rule, kind.moments, kind.average) + _second_slot(options))
        for size, kind in trained
    )


def _second_slot(options: Mapping[str, Any]) -> int:
    return 2 * bool(options.get("early_weights"))


def check_room(model: nn.Module, copies: int, size: int | None, state: float) -> None:
    """`copies` are yet to be loaded on this host, each of `size` bytes or else of the model's.

    `state` is an embedded server's bytes.
    """
    real = [tensor for tensor in (*model.parameters(), *model.buffers()) if not tensor.is_meta]
    size = size or sum(tensor.nbytes for tensor in real)
    needed, free, embedded = copies * size + state, _native.available_memory(), state > 0
    if needed <= free:
        return
    reasons = [f"{copies} more ranks x {size / 1e9:.1f} GB of model"] * (copies > 0)
    reasons += [f"{state / 1e9:.1f} GB for the embedded server"] * embedded
    raise OutOfMemoryError(
        f"this host needs {needed / 1e9:.1f} GB ({' and '.join(reasons)}), but has "
        f"{free / 1e9:.1f} GB free; build the model on the meta device and pass init_from=, load "
        f"it in 16 bits, or start fewer ranks{', and pass servers=' * embedded}"
    )
