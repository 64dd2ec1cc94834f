"""The budget, reserved as one block, and which layer lies where in it."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from itertools import chain, filterfalse
from typing import Any

import torch
from torch import Tensor

from .._compat.autograd import inference_mode
from .._compat.tensors import storage_key, storage_references
from .._errors import OutOfMemoryError, UsageError
from .._tensors.streamed_param import nothing_like
from .layers import Layer, LayerSegment
from .space import Space

# A layer tends to return to the same places, step after step, so their views are kept.
_PLACES_KEPT = 4


@dataclass(slots=True)
class _Place:
    start: int
    # Of this place alone, so that its count tells whether any view of the layer is alive.
    storage: torch.UntypedStorage
    key: int  # The storage's address.
    views: list[tuple[Tensor, Tensor]]  # Each parameter, and its data while the layer lies here.
    own_references: int  # With the parameters'.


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
            self.memory = torch.zeros(size, dtype=torch.uint8, device=device)
        except RuntimeError as error:
            raise OutOfMemoryError(
                f"cannot reserve {size:,} bytes on {device} for the weights; lower device_memory"
            ) from error
        self.device = self.memory.device
        self.size = size
        self.places: dict[Layer, _Place] = {}
        self.wanted: Container[Layer] = ()  # Those that the fetch under way is for.
        self._by_storage: dict[int, Layer] = {}
        self._space = Space(size, {})
        self._known: dict[Layer, dict[int, _Place]] = {layer: {} for layer in layers}  # By start.
        # Made once, since on a GPU each takes a kernel launch.
        with torch.inference_mode(False):
            self._nothing = {
                layer: [(param, nothing_like(param, param.dtype, device)) for param in layer.params]
                for layer in layers
            }

    def place_permanent(self, layers: list[Layer]) -> None:
        start = 0
        for layer in (layer for layer in layers if layer.permanent):
            self.place(layer, start)
            start += layer.nbytes

    def bytes_of(self, layer: Layer, segment: LayerSegment) -> Tensor:
        """For transfers. Unlike a view of a parameter, it does not hold the layer in its place."""
        start = self.places[layer].start + segment.start
        return self.memory[start : start + segment.size]

    def layer_under(self, tensor: Tensor) -> Layer | None:
        return self._by_storage.get(storage_key(tensor.untyped_storage()))

    def view(self, layer: Layer, dtype: torch.dtype, *geometry: object) -> Tensor:
        """`geometry` is an offset in elements, a shape and perhaps strides."""
        return _view(self.places[layer].storage, dtype, self.device, *geometry)

    def aliased(self, layer: Layer) -> bool:
        place = self.places[layer]
        return storage_references(place.key) > place.own_references

    def held(self, layer: Layer) -> bool:
        return layer.permanent or layer.running or layer in self.wanted or self.aliased(layer)

    def find_room(self, layer: Layer, spare: Iterable[Layer]) -> tuple[int, list[Layer]] | None:
        """A start, and the layers to release for it: of `spare`, as near its front as can be."""
        return self._space.find(layer.nbytes, filterfalse(self.held, spare))

    def place(self, layer: Layer, start: int) -> None:
        self._space.take(layer, start)
        known = self._known[layer]
        place = known.get(start)
        if place is None:
            if len(known) == _PLACES_KEPT:
                del known[next(iter(known))]
            place = known[start] = self._make_place(layer, start)
        for param, view in place.views:
            param.data = view
        self.places[layer], self._by_storage[place.key] = place, layer

    def release(self, layer: Layer) -> None:
        del self._by_storage[self.places[layer].key], self.places[layer]
        for param, nothing in self._nothing[layer]:
            param.data = nothing
        self._space.free(layer)

    def recover(self) -> None:
        """Ctrl-C may have cut a change short. Only `places` is sure to be right."""
        self._space = Space(self.size, {layer: place.start for layer, place in self.places.items()})

    def close(self) -> None:
        for param, nothing in chain.from_iterable(self._nothing.values()):
            param.data = nothing
        self.places.clear()
        self._by_storage.clear()
        self._known.clear()
        self.memory = self.memory.new_empty(0)

    def _make_place(self, layer: Layer, start: int) -> _Place:
        storage = self.memory.untyped_storage()[start : start + layer.nbytes]
        views = []
        with inference_mode(False):
            for segment in layer.segments:
                for param, offset in segment.offsets:
                    first = (segment.start + offset) // param.itemsize
                    view = _view(storage, param.dtype, self.device, first, param.shape)
                    views.append((param, view))
        key = storage_key(storage)
        return _Place(start, storage, key, views, storage_references(key) + len(views))

    def shortage(self, wanted: Iterable[Layer]) -> UsageError:
        layers = list(dict.fromkeys([*wanted, *filter(self.held, self.places)]))
        return UsageError(
            f"layers {[layer.name for layer in layers][:8]} are in use at once, and take "
            f"{sum(layer.nbytes for layer in layers):,} bytes, for which device_memory's "
            f"{self.size:,} have no room; raise it. A layer is in use while it runs or is "
            "recomputed, and while a view of its weights lives: p.data, a list of all parameters "
            "in one call, or the graph of create_graph=True"
        )


def _view(
    storage: torch.UntypedStorage, dtype: torch.dtype, device: torch.device, *geometry: object
) -> Tensor:
    empty: Any = torch.empty(0, dtype=dtype, device=device)
    view: Tensor = empty.set_(storage, *geometry)
    return view
