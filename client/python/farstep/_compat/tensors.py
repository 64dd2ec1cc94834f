"""PyTorch's tensors: their subclasses, versions and storage, and nests of them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

from torch import Tensor, UntypedStorage

from .features import bind

# Within it, no subclass's __torch_function__ is called.
ignoring_subclasses: Callable[[], AbstractContextManager[None]] = bind(
    "torch._C:DisableTorchFunctionSubclass"
)
# The __torch_function__ of a subclass that intercepts only by __torch_dispatch__.
NO_TORCH_FUNCTION: Any = bind("torch._C:_disabled_torch_function_impl")
# Takes a subclass, a shape and keyword arguments.
make_without_storage: Callable[..., Any] = bind("torch:Tensor._make_wrapper_subclass")

# What __torch_dispatch__ is given for `to()` and the like.
CONVERSION: object = bind("torch:ops.aten._to_copy")
# Operations on lists of tensors, each with the method that does the same to one.
FOR_EACH: dict[object, str] = {
    bind("torch:ops.aten._foreach_zero_"): "zero_",
    bind("torch:ops.aten._foreach_add_"): "add_",
    bind("torch:ops.aten._foreach_mul_"): "mul_",
    bind("torch:ops.aten._foreach_div_"): "div_",
}

# Counts the changes in place.
version_of: Callable[[Tensor], int] = attrgetter("_version")
# What __torch_function__ is given for that.
GET_VERSION: object = bind("torch:Tensor._version").__get__

has_storage: Callable[[Tensor], bool] = bind("torch._C:_has_storage")
storage_key: Callable[[UntypedStorage], int] = attrgetter("_cdata")
# Takes the key of a storage that is alive.
storage_references: Callable[[int], int] = bind("torch._C:_storage_Use_Count")

# Takes a GPU's index.
current_stream_handle: Callable[[int], int] = bind("torch._C:_cuda_getCurrentRawStream")

tree_leaves: Callable[[Any], list[Any]] = bind("torch.utils._pytree:tree_leaves")
tree_map_only: Callable[[type, Callable[[Any], Any], Any], Any] = bind(
    "torch.utils._pytree:tree_map_only"
)
