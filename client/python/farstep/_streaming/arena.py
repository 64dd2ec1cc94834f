"""The budget, reserved as one block, and which layer lies where in it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._errors import OutOfMemoryError, UsageError
from .layers import Half, Layer
from .parameter import nothing_like


@dataclass
class _Place:
    start: int
    # Of this place alone, so that its count tells whether any view of the layer is alive.
    storage: torch.UntypedStorage
    own_references: int = 0


def needs(layers: list[Layer]) -> tuple[int, str]:
    """The least budget, and what takes it."""
    always = sum(layer.nbytes for layer in layers if layer.permanent)
    moving = (layer for layer in layers if not layer.permanent)
    largest = max(moving, key=lambda layer: layer.nbytes, default=Layer("", [], []))
    beside = f", beside {always:,} of parameters that always stay" if always else ""
    return always + largest.nbytes, f"layer {largest.name!r} takes {largest.nbytes:,}{beside}"


def check_budget(budget: int, least: int, reason: str) -> None:
    if least > budget:
        raise UsageError(
            f"device_memory is {budget:,} bytes, but must be at least {least:,}: {reason}. "
            "Activation checkpointing needs twice that, and so does fetching a layer ahead"
        )


class Arena:
    def __init__(self, layers: list[Layer], budget: int, device: torch.device) -> None:
        check_budget(budget, *needs(layers))
        size = min(budget, sum(layer.nbytes for layer in layers))
        try:
            self._memory = torch.zeros(size, dtype=torch.uint8, device=device)
        except RuntimeError as error:
            raise OutOfMemoryError(
                f"cannot reserve {size:,} bytes on {device} for the weights; lower device_memory"
            ) from error
        self.device = self._memory.device
        self.places: dict[Layer, _Place] = {}
        self._by_storage: dict[int, Layer] = {}
        self._floor = 0  # Permanent layers lie below.

    def place_permanent(self, layers: list[Layer]) -> None:
        for layer in (layer for layer in layers if layer.permanent):
            self.place(layer, self._floor)
            self._floor += layer.nbytes

    @property
    def size(self) -> int:
        return len(self._memory)

    def bytes_of(self, layer: Layer, half: Half) -> Tensor:
        """For transfers. Unlike a view of a parameter, it does not hold the layer in its place."""
        start = self.places[layer].start + half.start
        return self._memory[start : start + half.size]

    def layer_under(self, tensor: Tensor) -> Layer | None:
        return self._by_storage.get(tensor.untyped_storage()._cdata)

    def view(self, layer: Layer, dtype: torch.dtype, *geometry: object) -> Tensor:
        """`geometry` is an offset in elements, a shape and perhaps strides."""
        empty: Any = torch.empty(0, dtype=dtype, device=self.device)
        view: Tensor = empty.set_(self.places[layer].storage, *geometry)
        return view

    def aliased(self, layer: Layer) -> bool:
        place = self.places[layer]
        return bool(torch._C._storage_Use_Count(place.storage._cdata) > place.own_references)

    def held(self, layer: Layer) -> bool:
        return layer.permanent or layer.running > 0 or self.aliased(layer)

    def find_room(
        self, layer: Layer, distance: Callable[[Layer], float], beyond: float
    ) -> tuple[int, list[Layer]] | None:
        """Where it displaces only layers that are needed after `beyond`, and as late as can be."""
        others = sorted((p.start, other.index, other) for other, p in self.places.items())
        spans = [(start, start + o.nbytes, o) for start, _, o in others if start >= self._floor]
        worth = [-1 if self.held(other) else distance(other) for _, _, other in spans]
        best: tuple[float, int, list[Layer]] | None = None
        for first, start in enumerate([self._floor, *(end for _, end, _ in spans)]):
            if start + layer.nbytes > self.size:
                break
            last = first
            while last < len(spans) and spans[last][0] < start + layer.nbytes:
                last += 1
            soonest = min(worth[first:last], default=math.inf)
            if soonest > beyond and (best is None or soonest > best[0]):
                best = soonest, start, [other for _, _, other in spans[first:last]]
        return best and best[1:]

    def place(self, layer: Layer, start: int) -> None:
        storage = self._memory.untyped_storage()[start : start + layer.nbytes]
        place = self.places[layer] = _Place(start, storage)
        self._by_storage[storage._cdata] = layer
        with torch.inference_mode(False):
            for half in layer.halves:
                for param, offset in half.offsets:
                    first = (half.start + offset) // param.itemsize
                    param.data = self.view(layer, param.dtype, first, param.shape)
        place.own_references = torch._C._storage_Use_Count(storage._cdata)

    def release(self, layer: Layer) -> None:
        with torch.inference_mode(False):
            for param in layer.params:
                param.data = nothing_like(param, param.dtype, self.device)
        del self._by_storage[self.places.pop(layer).storage._cdata]

    def close(self) -> None:
        self._memory = self._memory.new_empty(0)

    def shortage(self, wanted: Iterable[Layer]) -> UsageError:
        layers = list(dict.fromkeys([*wanted, *filter(self.held, self.places)]))
        return UsageError(
            f"layers {[layer.name for layer in layers][:8]} are in use at once, and take "
            f"{sum(layer.nbytes for layer in layers):,} bytes, for which device_memory's "
            f"{self.size:,} have no room; raise it. A layer is in use while it runs or is "
            "recomputed, and while a view of its weights lives: p.data, a list of all parameters "
            "in one call, or the graph of create_graph=True"
        )
