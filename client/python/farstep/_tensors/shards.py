"""Which elements of a DTensor one rank holds."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from .._compat.dtensor import local_tensor, spec_of, wrap_local
from .._compat.features import require
from .._errors import UsageError
from .boxes import region_of, sizes_of


def is_dtensor(tensor: Tensor) -> bool:
    # The module is slow to import, and no DTensor exists before somebody has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def held_part(tensor: Tensor) -> Tensor:
    return local_tensor(tensor) if is_dtensor(tensor) else tensor


class Shard:
    """A box within a DTensor: one range of each dimension."""

    def __init__(self, name: str, param: Any) -> None:
        require("DTensors")
        self._name, self._spec = name, spec_of(param)
        self.mesh, self.placements = param.device_mesh, param.placements
        self.ranks: list[int] = self.mesh.mesh.flatten().tolist()
        coordinate = self.mesh.get_coordinate()
        if coordinate is None:
            raise self._refusal("this rank is not in its mesh")
        if any(placement.is_partial() for placement in self.placements):
            raise self._refusal("it is itself a partial sum")
        self.box = tuple(self._range(param.shape, dim) for dim in range(param.dim()))
        sizes = sizes_of(self.box)
        held = local_tensor(param)
        if math.prod(sizes) != held.numel() or (held.numel() and sizes != list(held.shape)):
            raise self._refusal(f"its local shape is {list(held.shape)}, not {sizes}")
        try:
            self.region = region_of(param.shape, self.box)
        except ValueError as error:
            raise self._refusal(str(error)) from None

        # The ranks of the mesh that hold this same box, and this one's index among them.
        self.replica, self.replicas = 0, 1
        for axis, placement in enumerate(self.placements):
            if placement.is_replicate():
                self.replica = self.replica * self.mesh.size(axis) + coordinate[axis]
                self.replicas *= self.mesh.size(axis)

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(
            f"tensor {self._name!r}, placed {self.placements}, cannot be served: {reason}"
        )

    def _range(self, shape: torch.Size, dim: int) -> slice:
        from torch.distributed.tensor import Replicate, distribute_tensor

        along = [p if getattr(p, "dim", None) == dim else Replicate() for p in self.placements]
        if all(placement.is_replicate() for placement in along):
            return slice(0, shape[dim])
        # PyTorch itself splits the indices, so uneven and strided shards need no rules here.
        indices = torch.arange(shape[dim]).view([-1 if d == dim else 1 for d in range(len(shape))])
        mine = distribute_tensor(indices, self.mesh, along, src_data_rank=None).to_local().flatten()
        if not bool((mine.diff() == 1).all()):
            raise self._refusal(f"its shard is not one range of dimension {dim}")
        first = int(mine[0]) if len(mine) else 0
        return slice(first, first + len(mine))

    def matches(self, tensor: Any) -> bool:
        return (
            is_dtensor(tensor)
            and tensor.placements == self.placements
            and tensor.device_mesh == self.mesh
        )

    def reduced(self, gradient: Any) -> Tensor:
        """This rank's box of a gradient. Collective if that is still a partial sum."""
        if gradient.placements != self.placements:
            gradient = gradient.redistribute(placements=self.placements)
        local = local_tensor(gradient)
        # The result of a collective may be a wrapper that still has to wait for it.
        return local.wait() if hasattr(local, "wait") else local

    def wrap(self, local: Tensor) -> Tensor:
        """A DTensor like the parameter around `local`, which stays on its device."""
        return wrap_local(local, self._spec)
