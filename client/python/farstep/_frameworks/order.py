"""The random state from which data loaders draw the order of an epoch."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import torch

Order: TypeAlias = dict[str, Any]


def _generators(loaders: Iterable[Any]) -> list[torch.Generator]:
    found = []
    for loader in loaders:
        sampler = getattr(loader, "sampler", None)
        found += [getattr(owner, "generator", None) for owner in (loader, sampler)]
        found.append(getattr(loader, "synchronized_generator", None))
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def order_of(loaders: Iterable[Any], shared: bool = True) -> Order:
    """Before an epoch begins. `shared` adds PyTorch's global generator to the loaders' own."""
    order: Order = {"own": [generator.get_state() for generator in _generators(loaders)]}
    return {**order, "torch": torch.get_rng_state()} if shared else order


def set_order(loaders: Iterable[Any], order: Order) -> None:
    for generator, state in zip(_generators(loaders), order["own"], strict=False):
        generator.set_state(state)
    if "torch" in order:
        torch.set_rng_state(order["torch"])
