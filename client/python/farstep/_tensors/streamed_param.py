"""A parameter whose values are on the servers, and are fetched by whatever function uses it.

While its layer is away, its data is one NaN, repeated to its shape.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from .._compat.intercept import HARMLESS
from .._compat.tensors import GET_VERSION, ignoring_subclasses
from .._errors import UsageError

Use = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_VALUE_FREE = {
    *HARMLESS,
    GET_VERSION,
    *(getattr(Tensor, name).__get__ for name in ("nbytes", "itemsize", "is_nested")),
    *(Tensor.register_hook, Tensor.register_post_accumulate_grad_hook, Tensor.__len__),
    *(Tensor.is_complex, Tensor.get_device, torch.is_floating_point, torch.is_complex, torch.numel),
}


class Streamed(nn.Parameter):
    """Each streamed model has a subclass, whose `use` calls a function once the values are here."""

    __slots__ = ()
    use: ClassVar[Use | None] = None
    # Collective. Within it all replicas edit alike, and frozen weights take no host memory.
    loading: ClassVar[Callable[[], AbstractContextManager[None]]] = nullcontext

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad:  # It needs none of its inputs, and runs a whole pass.
            with ignoring_subclasses():
                inputs = [get_gradient_edge(t) if isinstance(t, Streamed) else t for t in args[1]]
            return func(args[0], inputs, *args[2:], **kwargs or {})
        with ignoring_subclasses():
            if cls.use is None or func in _VALUE_FREE:
                return func(*args, **kwargs or {})
            return cls.use(func, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        copy = nn.Parameter(self.detach().to("cpu", copy=True), self.requires_grad)
        return copy.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return nn.Parameter(self.detach().clone(), self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<a streamed parameter, {self.dtype}{list(self.shape)}>"


def closed(*_: object) -> Any:
    raise UsageError(
        "the model's weights were streamed, and its optimizer is closed; keep the optimizer for as "
        "long as the model is used, or take model.state_dict() first"
    )


def nothing_like(param: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    value = torch.nan if dtype.is_floating_point else 0
    return torch.full((), value, dtype=dtype, device=device).expand(param.shape)
