"""A streamed model's state dict has copies on the CPU, since views would hold every layer."""

from contextlib import ExitStack
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from .._compat.modules import add_state_dict_hook, parameter_table
from .._tensors.streamed_param import Streamed


class _Copier:
    def __init__(self) -> None:
        self._copies: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
        for name, param in parameter_table(module).items():
            value = state.get(prefix + name)
            if not isinstance(param, Streamed) or value is None or value is param:
                continue
            # Tied weights must be one tensor in the result too.
            copy = self._copies.get(id(param))
            if copy is None or not any(copy is other for other in state.values()):
                copy = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value)
            state[prefix + name] = self._copies[id(param)] = copy

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Copier, ()


def copy_into_state_dicts(model: nn.Module, undo: ExitStack) -> None:
    copier = _Copier()
    for module in model.modules():
        if parameter_table(module):
            undo.enter_context(add_state_dict_hook(module, copier))
