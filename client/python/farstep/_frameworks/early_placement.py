"""Puts a Trainer's model on its GPU before training, as Hugging Face's Trainer does."""

from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .._compat.tensors import tree_leaves
from .._errors import UsageError
from .cast import Cast


class EarlyPlacement:
    """A script may call the model before `train()`, as DPO does for its reference."""

    def __init__(self) -> None:
        self._moved: nn.Module | None = None
        self._hook: RemovableHandle | None = None

    def place(self, model: nn.Module, device: torch.device, options: dict[str, Any]) -> None:
        """A model that cannot go there whole stays, and refuses inputs that are there."""
        places = {param.device.type for param in model.parameters()}
        if device.type == "cpu" or "meta" in places:
            return
        if places != {"cpu"}:
            model.to(device)
            return
        if not options.get("device_memory") and _fits(model, device):
            self._moved = model
        else:
            self._hook = model.register_forward_pre_hook(_refuse_inputs, with_kwargs=True)

    def end(self, dtype: torch.dtype | None) -> None:
        """Takes back a model that is to be cast, so that the GPU never holds it in both dtypes."""
        model, self._moved = self._moved, None
        if self._hook:
            self._hook.remove()
        if model is not None:
            plan = Cast(dtype).plan(model)
            if any(plan.get(id(p), p.dtype) != p.dtype for p in model.parameters()):
                model.to("cpu")
                torch.cuda.empty_cache()


def _fits(model: nn.Module, device: torch.device) -> bool:
    try:
        model.to(device)
    except torch.OutOfMemoryError:
        model.to("cpu")
        torch.cuda.empty_cache()
        return False
    return True


def _refuse_inputs(model: nn.Module, args: Any, kwargs: Any) -> None:
    tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))
    if next(model.parameters()).is_cpu and not all(tensor.is_cpu for tensor in tensors):
        raise UsageError(
            "the model stays on the CPU until train(), since it is streamed or does not fit the "
            "GPU in its present dtype; call it with CPU tensors, or from a callback's "
            "on_train_begin, or load it in 16 bits"
        )
