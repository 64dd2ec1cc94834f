"""Makes any use of a parameter wait for its new weights, or be noted.

Meanwhile the parameter's class is a subclass that intercepts PyTorch's functions. That catches
reads from any module, or from none, and costs nothing once the class is back.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

# For each pending parameter's id(): a function that waits for it and then calls `reveal`.
_waiters: dict[int, Callable[[Tensor], None]] = {}
# For each watched parameter's id(): a function that hears of each use that may give a gradient.
_watchers: dict[int, Callable[[], None]] = {}
# For each class that intercepts: the parameter's own.
_own_classes: dict[type, type[Tensor]] = {}

# These do not read the values.
HARMLESS = {
    *(
        getattr(Tensor, name).__get__
        for name in (
            *("device", "dtype", "grad", "grad_fn", "is_cpu", "is_cuda", "is_leaf", "is_meta"),
            *("is_sparse", "layout", "ndim", "requires_grad", "shape"),
        )
    ),
    *(getattr(Tensor, name).__set__ for name in ("grad", "requires_grad")),
    *(Tensor.dim, Tensor.element_size, Tensor.is_floating_point, Tensor.numel, Tensor.size),
    Tensor.requires_grad_,
}
_GRAD: Any = Tensor.grad


def is_pending(param: Tensor) -> bool:
    return id(param) in _waiters


def any_pending() -> bool:
    return bool(_waiters)


def hide(params: Iterable[Tensor], wait: Callable[[Tensor], None]) -> None:
    for param in params:
        _waiters[id(param)] = wait
        if type(param) not in _own_classes:
            param.__class__ = _pending_class(type(param))


def reveal(param: Tensor) -> None:
    if _waiters.pop(id(param), None):
        _set_class(param)


def watch(param: Tensor, note: Callable[[], None]) -> None:
    _watchers[id(param)] = note
    _set_class(param)


def unwatch(param: Tensor) -> None:
    if _watchers.pop(id(param), None):
        _set_class(param)


def _set_class(param: Tensor) -> None:
    own = _own_classes.get(type(param))
    if id(param) in _waiters or id(param) in _watchers:
        if own is None:
            param.__class__ = _pending_class(type(param))
    elif own is not None:
        param.__class__ = own


def _intercepting(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if type(value) in _own_classes:
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _intercepting(value)
    return found


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls `func` with parameters that are up to date, and of their own classes."""
    watched = []
    try:
        for param in _intercepting((*args, *kwargs.values())):
            if wait := _waiters.get(id(param)):
                wait(param)
            if type(param) in _own_classes:
                if note := _watchers.pop(id(param), None):
                    watched.append((param, note))
                _set_class(param)
        result = func(*args, **kwargs)
        # Without grad mode this may be a checkpoint, whose graph is only built in backward.
        if watched and (not torch.is_grad_enabled() or _has_graph(result)):
            for _, note in watched:
                note()
        return result
    finally:
        for param, note in watched:
            watch(param, note)


def _has_graph(result: Any) -> bool:
    if isinstance(result, list | tuple):
        return any(map(_has_graph, result))
    return isinstance(result, Tensor) and result.grad_fn is not None


def _intercept(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if func in HARMLESS:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})
    return _call(func, args, kwargs or {})


def _as_own_class(name: str) -> Callable[..., Any]:
    def method(*args: Any) -> Any:
        return _call(lambda self, *rest: getattr(self, name)(*rest), args, {})

    return method


def _get_grad(param: Tensor) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return _GRAD.__get__(param)


def _set_grad(param: Tensor, gradient: Tensor | None) -> None:
    with torch._C.DisableTorchFunctionSubclass():
        _GRAD.__set__(param, gradient)


# For zero_grad(), which meets every parameter while it is pending.
_UNINTERCEPTED_GRAD = property(_get_grad, _set_grad, _GRAD.__delete__)


@cache
def _pending_class(base: type[Tensor]) -> type[Tensor]:
    members: dict[str, Any] = {
        "__module__": __name__,
        "__slots__": (),
        "__torch_function__": classmethod(_intercept),
        # A copy would otherwise be of this class, with nothing to wait for.
        **{name: _as_own_class(name) for name in ("__deepcopy__", "__reduce_ex__", "__repr__")},
    }
    # A DTensor's own methods reach for its local tensor without any function of PyTorch's.
    if slot := getattr(base, "_local_tensor", None):

        def local_tensor(self: Tensor) -> Any:
            if torch._C._is_torch_function_enabled() and (wait := _waiters.get(id(self))):
                wait(self)
            return slot.__get__(self)

        members["_local_tensor"] = property(local_tensor, slot.__set__)
    if base.grad is _GRAD:
        members["grad"] = _UNINTERCEPTED_GRAD
    pending = type(base.__name__, (base,), members)
    _own_classes[pending] = base
    return pending
