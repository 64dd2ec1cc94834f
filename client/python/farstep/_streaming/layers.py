"""Divides a model's parameters into the layers that are fetched, kept and released as one."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from .._job.job_handle import Fetch

_ALIGNMENT = 256  # As that of a tensor of its own, so that the same kernels are chosen.
_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


@dataclass(eq=False, slots=True)
class LayerSegment:
    """A layer's trained tensors, or its frozen ones, end to end."""

    start: int  # Within the layer. All are in bytes.
    size: int
    offsets: list[tuple[Tensor, int]]  # From `start`.
    frozen: bool
    edited: Tensor | None = None  # This rank's own bytes, on the host, until the servers have them.

    # While the layer has a place:
    present: bool = False
    asked: tuple[int, int] | None = None  # The range that has been fetched, or is on its way.
    transfers: list[Fetch] = field(default_factory=list)
    versions: int = 0
    fingerprint: int | None = None  # From before the user's code was given the memory.


@dataclass(eq=False, slots=True)
class Layer:
    name: str
    params: list[nn.Parameter]
    modules: list[nn.Module]  # It is in use while one of these runs.
    permanent: bool = False
    index: int = 0
    segments: list[LayerSegment] = field(default_factory=list)
    nbytes: int = 0
    content_version: int = 0  # Counts the changes of its weights.
    running: bool = False  # One of its modules is in its forward.

    def ready(self) -> bool:
        return self.segments[0].present and self.segments[-1].present

    def lay_out(self, trained: Container[int], shares: int, dtypes: Mapping[int, Any]) -> None:
        """Each segment divides evenly among so many ranks."""
        for frozen in (False, True):
            offsets: list[tuple[Tensor, int]] = []
            size = 0
            for param in self.params:
                if (id(param) not in trained) == frozen:
                    offsets.append((param, size))
                    width = dtypes.get(id(param), param.dtype).itemsize
                    size += _round_up(param.numel() * width, _ALIGNMENT)
            size = _round_up(size, shares * _ALIGNMENT)
            if offsets:
                self.segments.append(LayerSegment(self.nbytes, size, offsets, frozen))
            self.nbytes += size


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def find_layers(model: nn.Module, budget: int) -> list[Layer]:
    """A layer is a module with no parameters below it, or a block: an entry of a list of modules.

    A block stays whole if three like it fit in the budget. Ranks that take different paths within
    it, as through experts, then still agree on the order of the layers.
    """
    uses = _uses(model)

    def walk(name: str, module: nn.Module, listed: bool) -> Iterator[Layer]:
        own, every = list(module.parameters(recurse=False)), list(module.parameters())
        if isinstance(module, nn.ParameterList | nn.ParameterDict):
            yield from (Layer(f"{name}.{key}", [p], []) for key, p in module.named_parameters())
            return
        # PyTorch's own, such as MultiheadAttention, read their children's weights directly.
        leaf = len(own) == len(every) or (own and type(module).__module__.startswith("torch.nn."))
        fits = listed and 3 * sum(param.nbytes for param in every) <= budget
        callable_ = not isinstance(module, nn.ModuleList | nn.ModuleDict)
        if leaf or (fits and callable_ and all(uses[key] == n for key, n in _uses(module).items())):
            yield from [Layer(name, every, [module])] if every else ()
            return
        if own:
            yield Layer(name, own, [], permanent=True)
        for key, child in module.named_children():
            yield from walk(f"{name}.{key}" if name else key, child, isinstance(module, _LISTS))

    layers: dict[Layer, None] = {}
    home: dict[int, Layer] = {}
    for layer in walk("", model, listed=False):
        tied = list(dict.fromkeys(home[id(p)] for p in layer.params if id(p) in home))
        first, *others = (*tied, layer)
        layers[first] = None
        for other in others:
            layers.pop(other, None)
            first.params = list({id(p): p for p in first.params + other.params}.values())
            first.modules = list(dict.fromkeys(first.modules + other.modules))
            first.permanent |= other.permanent
        home.update((id(param), first) for param in first.params)
    for index, layer in enumerate(layers):
        layer.index = index
    return list(layers)


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(param) for _, param in module.named_parameters(remove_duplicate=False))
