"""What an Accelerator has prepared, and its state. Accelerate itself is not imported."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from torch import nn

# The accelerator's own lists, not copies.
models_of: Callable[[Any], list[nn.Module]] = attrgetter("_models")
optimizers_of: Callable[[Any], list[Any]] = attrgetter("_optimizers")
schedulers_of: Callable[[Any], list[Any]] = attrgetter("_schedulers")
loaders_of: Callable[[Any], list[Any]] = attrgetter("_dataloaders")
# Those given to `register_for_checkpointing`.
registered_objects_of: Callable[[Any], list[Any]] = attrgetter("_custom_objects")


@contextmanager
def without_optimizers(accelerator: Any) -> Iterator[None]:
    """Meanwhile Accelerate neither saves nor loads them."""
    optimizers, accelerator._optimizers = accelerator._optimizers, []
    try:
        yield
    finally:
        accelerator._optimizers = optimizers


@contextmanager
def without_mixed_precision(accelerator: Any) -> Iterator[None]:
    precision, accelerator.state._mixed_precision = accelerator.state._mixed_precision, "no"
    try:
        yield
    finally:
        accelerator.state._mixed_precision = precision


def set_step_was_skipped(optimizer: Any, skipped: bool) -> None:
    """An AcceleratedOptimizer's, by which its scheduler knows whether to step."""
    optimizer._is_overflow = skipped
