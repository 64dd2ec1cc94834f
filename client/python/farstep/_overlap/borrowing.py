"""overlap() reads a gradient in place, after backward has moved on. On a GPU that can be unsafe."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._errors import UsageError

_graphs_in_use = False


@functools.cache
def watch_cuda_graphs() -> None:
    """Nothing tells a tensor in a graph's memory from another, so any use of a graph counts."""

    def noting(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def noted(*args: Any, **kwargs: Any) -> Any:
            global _graphs_in_use  # noqa: PLW0603
            _graphs_in_use = True
            return method(*args, **kwargs)

        return noted

    for name in ("capture_begin", "replay"):
        setattr(torch.cuda.CUDAGraph, name, noting(getattr(torch.cuda.CUDAGraph, name)))


def graphs_in_use() -> bool:
    return _graphs_in_use


def refuse_capture() -> None:
    if _graphs_in_use and torch.cuda.is_current_stream_capturing():
        raise UsageError(
            "with overlap(), backward sends gradients, which cannot be captured in a CUDA graph; "
            'use torch.cuda.make_graphed_callables or torch.compile(mode="reduce-overhead")'
        )


def safe_to_borrow(gradient: Tensor, sharded: bool) -> Tensor:
    """The gradient or a copy of it, whose values are there and will stay."""
    if gradient.is_cuda:
        # A graph's next replay overwrites its outputs, however many references they have.
        return gradient.clone() if _graphs_in_use else gradient
    if sharded and torch.cuda.is_initialized() and gradient.is_pinned():
        # Up to PyTorch 2.11, FSDP2's CPUOffloadPolicy calls the hooks while its copy is under way.
        torch.cuda.current_stream().synchronize()
    return gradient
