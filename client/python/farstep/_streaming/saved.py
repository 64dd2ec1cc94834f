"""Keeps autograd from holding on to weights: it notes where they lie, and fetches them again."""

import atexit
import threading
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._compat.autograd import (
    backward_pass_id,
    drop_unfinished_passes,
    innermost_saved_hooks,
    pop_saved_hooks,
    push_saved_hooks,
)
from .._compat.tensors import has_storage, ignoring_subclasses, version_of
from .._errors import UsageError
from .._native import Context
from .arena import Arena
from .layers import Layer


@dataclass(slots=True)
class _Weight:
    layer: Layer
    content_version: int
    dtype: torch.dtype
    geometry: tuple[object, ...]


class SavedWeights:
    def __init__(self, arena: Arena, fetch: Callable[[Layer], None]) -> None:
        self._arena, self._fetch = arena, fetch
        # PyTorch crashes if a node with these hooks outlives the interpreter.
        atexit.unregister(drop_unfinished_passes)
        atexit.register(drop_unfinished_passes)

    def hooks(self) -> AbstractContextManager[None] | None:
        """None if they are in force already. Other tensors go to the hooks that are, such as an
        activation checkpoint's.
        """
        pack, unpack = innermost_saved_hooks(False) or (_pack, _unpack)
        if getattr(pack, "func", None) == self._pack:
            return None
        return Context(_pushed(partial(self._pack, pack), partial(self._unpack, unpack)))

    def _pack(self, otherwise: Callable[[Tensor], Any], tensor: Tensor) -> Any:
        with ignoring_subclasses():
            dense = tensor.layout is torch.strided and has_storage(tensor)
            if dense and (layer := self._arena.layer_under(tensor)):
                geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
                return _Weight(layer, layer.content_version, tensor.dtype, geometry)
        return otherwise(tensor)

    def _unpack(self, otherwise: Callable[[Any], Tensor], saved: Any) -> Tensor:
        if not isinstance(saved, _Weight):
            return otherwise(saved)
        if saved.content_version != saved.layer.content_version:
            raise UsageError(
                f"the weights of layer {saved.layer.name!r} have changed since the forward pass "
                "that this backward pass belongs to"
            )
        self._fetch(saved.layer)
        return self._arena.view(saved.layer, saved.dtype, *saved.geometry)


def _pushed(
    pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]
) -> Generator[None, None, None]:
    place = _place()
    try:
        push_saved_hooks(pack, unpack)
        yield
    finally:
        # After Ctrl-C this may run late. Another thread has its own hooks, and the end of a
        # backward pass has dropped those that were pushed within it.
        pushed: object = True
        try:
            pushed = _place() == place and innermost_saved_hooks(False)
        finally:
            if pushed:
                pop_saved_hooks()


def _place() -> tuple[int, int]:
    return threading.get_ident(), backward_pass_id()


def _pack(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), version_of(tensor)


def _unpack(saved: tuple[Tensor, int]) -> Tensor:
    # With hooks, autograd leaves this check out.
    tensor, version = saved
    if version_of(tensor) != version:
        raise RuntimeError(
            f"a tensor of shape {list(tensor.shape)} that backward needs has been modified by an "
            "inplace operation"
        )
    return tensor
