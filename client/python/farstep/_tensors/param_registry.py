"""Compares the optimizer's parameter groups with the tensors that the job has."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

from torch import Tensor

from .._errors import UsageError
from .managed_param import ManagedParam
from .state_kind import Kinds, StateKind

Groups: TypeAlias = list[dict[str, Any]]


def listed(groups: Groups) -> Iterator[tuple[str, Tensor, int]]:
    """Yields each parameter once, with a unique name and the index of its group."""
    names: set[str] = set()
    seen: set[int] = set()
    position = -1
    for index, group in enumerate(groups):
        given = group.get("param_names", ())
        for offset, param in enumerate(group["params"]):
            position += 1
            if id(param) in seen:
                continue
            name = str(given[offset]) if offset < len(given) else f"parameter {position}"
            if name in names:
                name = f"{name} (parameter {position})"
            names.add(name)
            seen.add(id(param))
            yield name, param, index


def is_positional(name: str) -> bool:
    """Whether `listed` made the name up from the parameter's position."""
    return re.search(r"\bparameter \d+$", name) is not None


@dataclass
class Differences:
    fresh: list[ManagedParam]  # Trainable, and not in the job yet.
    changed: ManagedParam | None  # One that has been swapped, cast, reshaped or moved.
    unfit: tuple[ManagedParam, StateKind] | None = None  # One that now needs that other kind.


class ParamRegistry:
    def __init__(self) -> None:
        self.tensors: list[ManagedParam] = []
        self.by_id: dict[int, ManagedParam] = {}
        self._by_param: dict[int, ManagedParam] = {}

    def find(self, param: Tensor) -> ManagedParam | None:
        return self._by_param.get(id(param))

    def extend(self, tensors: list[ManagedParam]) -> None:
        self.tensors += tensors
        self.by_id.update((tensor.id, tensor) for tensor in tensors)
        self._by_param.update((id(tensor.param), tensor) for tensor in tensors)

    def compare(self, groups: Groups, kinds: Kinds, frozen_too: Container[int] = ()) -> Differences:
        """Also notes each tensor's group. `frozen_too` has the id() of those to take anyway."""
        for tensor in self.tensors:
            if tensor.changed():
                return Differences([], tensor)
        for tensor in self.tensors:
            tensor.group = None
        unknown, unfit = set(), None
        for index, group in enumerate(groups):
            for param in group["params"]:
                if known := self._by_param.get(id(param)):
                    known.group = index
                    if not known.kind.serves(wanted := kinds.of(param, index)):
                        unfit = unfit or (known, wanted)
                elif param.requires_grad or param.grad is not None or id(param) in frozen_too:
                    unknown.add(id(param))
        if not unknown:
            return Differences([], None, unfit)

        fresh = [
            ManagedParam(name, param, index, kinds.of(param, index))
            for name, param, index in listed(groups)
            if id(param) in unknown
        ]
        by_name = {tensor.name: tensor for tensor in self.tensors}
        for tensor in fresh:
            if namesake := by_name.get(tensor.name):
                if namesake.group is None:
                    return Differences([], namesake)
                tensor.name += f" (tensor {len(by_name)})"
            by_name[tensor.name] = tensor
        _refuse_shared_memory(self.tensors + fresh)
        return Differences(fresh, None, unfit)


def _refuse_shared_memory(tensors: list[ManagedParam]) -> None:
    """Two masters for one weight would each undo the other's update."""

    def extent(tensor: ManagedParam) -> tuple[str, int, int]:
        start = tensor.weight.data_ptr()
        # Strided views may interleave, so of those only the first element is certain.
        length = tensor.nbytes if tensor.weight.is_contiguous() else 1
        return str(tensor.device), start, start + length

    placed = sorted((extent(t), t.name) for t in tensors if t.size and t.group is not None)
    for ((device, _, end), first), ((other_device, start, _), second) in pairwise(placed):
        if device == other_device and 0 < start < end:
            raise UsageError(
                f"tensors {first!r} and {second!r} are two parameters over the same memory; tie "
                "weights by assigning one Parameter to both modules"
            )
