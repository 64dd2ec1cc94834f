"""What stands in `p.grad` once the gradient has left for the servers.

Leaving None there would let code that scales or clips gradients do nothing, and say nothing.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._compat.tensors import (
    CONVERSION,
    FOR_EACH,
    NO_TORCH_FUNCTION,
    make_without_storage,
    tree_leaves,
)
from .._errors import UsageError
from .._tensors.managed_param import ManagedParam

aten = torch.ops.aten


class GradientRecord:
    """One tensor's gradient in this step: what has been sent, plus `held`, times `factor`."""

    __slots__ = ("_name", "cleared", "exists", "factor", "held", "on_servers", "sent", "spent")

    def __init__(self, tensor: ManagedParam, held: Tensor | None) -> None:
        self._name = tensor.name
        self.held = held
        self.exists = held is not None  # Without overlap, p.grad would not be None.
        self.sent = False
        self.on_servers = False  # They, or a rank's sum, may hold some of it, also a replica's.
        self.cleared = False  # What they hold must be dropped.
        self.factor = 1.0
        self.spent = ""  # Why it can no longer be used.

    def check_unspent(self) -> None:
        if self.spent:
            raise UsageError(
                f"the gradient of tensor {self._name!r} {self.spent}; with overlap(), call "
                "zero_grad() before the next backward pass"
            )

    def add(self, gradient: Tensor, alpha: float = 1) -> None:
        self.check_unspent()
        if self.held is None and not self.sent:
            self.factor = 1.0  # It has scaled nothing but zeros.
        if self.factor != 1:
            raise UsageError(
                f"the gradient of tensor {self._name!r} was scaled and then added to, which "
                "overlap() cannot follow; scale the loss instead"
            )
        # Always a copy, since the caller may go on to change its tensor.
        self.held = gradient * alpha if self.held is None else self.held.add_(gradient, alpha=alpha)
        self.exists = True

    def mark_sent(self) -> None:
        self.held, self.sent, self.on_servers = None, True, True

    def zero(self) -> None:
        self.held, self.sent, self.cleared, self.factor, self.spent = None, False, True, 1.0, ""

    def scale(self, factor: float) -> None:
        if not math.isfinite(factor):
            raise UsageError(f"the gradient of tensor {self._name!r} was scaled by {factor}")
        self.factor *= factor

    def refusal(self, operation: object) -> UsageError:
        if self.spent and operation is CONVERSION:
            return UsageError(
                f"the gradient of tensor {self._name!r} {self.spent}, and cannot be moved or cast; "
                "with overlap(), call zero_grad() before model.to(), .cpu() and the like"
            )
        return UsageError(
            f"the gradient of tensor {self._name!r} has left for the servers, so {operation} "
            "cannot use it. With overlap(), clip by giving the optimizer max_grad_norm=, read the "
            "norm from opt.last_step.grad_norm, replace a GradScaler with loss_scale=, scale in "
            "place (p.grad.div_), and do anything else in a hook (p.register_hook)"
        )


class Placeholder(Tensor):
    """Has no memory. It can be added to, overwritten, zeroed and scaled, and refuses all else."""

    __slots__ = ("record",)
    record: GradientRecord
    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def of(cls, record: GradientRecord, like: Tensor) -> "Placeholder":
        given = like.stride()
        strides = None if 0 in given else given  # A streamed weight's may be.
        self: Placeholder = make_without_storage(
            cls, like.shape, strides=strides, dtype=like.dtype, device=like.device
        )
        self.record = record
        return self

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        # `p.grad.data *= 2` assigns the placeholder to itself.
        if getattr(value, "record", None) is not self.record:
            self.copy_(value)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<a gradient of shape {list(self.shape)} that has left for Farstep's servers>"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kind, target, kwargs = func.overloadpacket, args[0], kwargs or {}
        if kind in FOR_EACH:
            for index, each in enumerate(target):
                rest = (arg[index] if isinstance(arg, list | tuple) else arg for arg in args[1:])
                getattr(each, FOR_EACH[kind])(*rest, **kwargs)
            return None
        if isinstance(target, cls):
            if kind in (aten.detach, aten.alias):
                return cls.of(target.record, target)
            if _apply(target, kind, *args[1:2], **kwargs):
                return target
        leaves = tree_leaves((args, kwargs))
        raise next(leaf for leaf in leaves if isinstance(leaf, cls)).record.refusal(kind)


def _apply(target: Placeholder, kind: Any, other: Any = None, **options: Any) -> bool:
    """Returns whether the operation is one that a record can follow."""
    record = target.record
    if isinstance(other, Placeholder):
        return False
    scalar = not isinstance(other, Tensor) or other.numel() == 1
    if kind is aten.zero_ or (kind in (aten.fill_, aten.mul_) and scalar and other == 0):
        record.zero()
    elif kind is aten.add_ and isinstance(other, Tensor) and other.shape == target.shape:
        record.add(other, **options)
    elif kind is aten.copy_ and isinstance(other, Tensor):
        record.zero()
        record.add(other.to(target.device, target.dtype).expand(target.shape))
    elif kind is aten.mul_ and scalar:
        record.scale(float(other))
    elif kind is aten.div_ and scalar and not options.get("rounding_mode"):
        record.scale(1 / float(other) if other else math.inf)
    else:
        return False
    return True
