"""PyTorch's DTensor, whose module is slow to import and is left until one exists."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch import Tensor

# Unlike `to_local()`, the tensor itself, and outside autograd.
local_tensor: Callable[[Tensor], Tensor] = attrgetter("_local_tensor")
# The mesh, the placements and the whole shape, for `wrap_local`.
spec_of: Callable[[Tensor], Any] = attrgetter("_spec")


def wrap_local(local: Tensor, spec: Any) -> Tensor:
    """Unlike `DTensor.from_local`, it leaves `local` on its device."""
    from torch.distributed.tensor import DTensor

    meta = spec.tensor_meta._replace(dtype=local.dtype)
    return DTensor(local, spec.shallow_copy_with_tensor_meta(meta), requires_grad=False)
