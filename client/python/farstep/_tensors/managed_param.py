"""A parameter that has state on the servers, and runs of its elements."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._compat.dtensor import local_tensor
from .._errors import UsageError, warn
from .._native import CHUNK, Dtype
from .boxes import Region, covering
from .shards import Shard, is_dtensor
from .state_kind import DEFAULT_KIND, StateKind
from .streamed_param import Streamed

DTYPES = {torch.bfloat16: Dtype.BF16, torch.float16: Dtype.FP16, torch.float32: Dtype.FP32}
# The fractions of the roots of 2, 3 and 5.
_ODD = (0x6A09E667F3BCC909, 0x3B67AE8584CAA73B, 0x3C6EF372FE94F82B)


class Span:
    """Elements `start` to `stop`, in row-major order, of what this rank holds of a tensor."""

    __slots__ = ("region", "size", "start", "stop", "tensor")

    def __init__(
        self, tensor: "ManagedParam", start: int, stop: int, region: Region | None
    ) -> None:
        self.tensor, self.start, self.stop, self.size = tensor, start, stop, stop - start
        self.region = region  # Where they lie in the whole tensor; None if they are all of it.

    @classmethod
    def of(cls, tensor: "ManagedParam", start: int, stop: int) -> "Span":
        """`start` and `stop` are ends of chunks, and the tensor is not sharded."""
        whole = stop - start == math.prod(tensor.shape)
        return cls(tensor, start, stop, None if whole else (start, stop - start, 0, 1))

    def cut(self, most: int) -> Iterator["Span"]:
        """Yields spans of at most `most` elements, a multiple of a chunk. A shard stays whole."""
        if self.size <= most or (self.tensor.shard and self.region):
            yield self
            return
        for start in range(self.start, self.stop, most):
            yield Span.of(self.tensor, start, min(start + most, self.stop))

    def pack(self, source: Tensor, flat: Tensor) -> None:
        """Copies the span's elements of `source` to the front of `flat`."""
        for view, place in self._pairs(source, flat):
            place.copy_(view)

    def unpack(self, flat: Tensor, target: Tensor) -> None:
        # Through .data, so that the version counter moves once per step and not per piece.
        for view, place in self._pairs(target.data, flat):
            view.copy_(place)

    def _pairs(self, whole: Tensor, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        done = 0
        alone = whole.numel() == self.size
        for view in [whole] if alone else _views(whole, self.start, self.stop):
            yield view, flat[done : done + view.numel()].view(view.shape)
            done += view.numel()


def _views(tensor: Tensor, start: int, stop: int) -> list[Tensor]:
    """Views that cover a row-major range of a tensor with any strides."""
    if tensor.is_contiguous():
        return [tensor.view(-1)[start:stop]]
    return [tensor[box] for box in covering(tensor.shape, start, stop)]


class ManagedParam:
    """A parameter as it was when it joined the job, and how this rank takes part in its steps."""

    def __init__(self, name: str, param: Tensor, group: int, kind: StateKind) -> None:
        if param.dtype not in DTYPES or param.layout != torch.strided:
            raise UsageError(
                f"tensor {name!r} is {param.dtype} with layout {param.layout}, but only dense "
                "bfloat16, float16 and float32 tensors can be trained; cast it or freeze it"
            )
        if is_lazy(param) or param.is_meta:
            raise UsageError(
                f"tensor {name!r} is lazy or on the meta device, and has no values; run or load "
                "the model first, or pass init_from="
            )
        self.name, self.param, self.kind = name, param, kind
        self.dtype, self.shape = param.dtype, param.shape
        self.shard = Shard(name, param) if is_dtensor(param) else None
        self.weight = local_tensor(param) if self.shard else param
        self.device, self.size = self.weight.device, self.weight.numel()
        self.local_shape, self.nbytes = self.weight.shape, self.size * self.dtype.itemsize
        self.is_cuda = self.device.type == "cuda"
        self.whole = Span(self, 0, self.size, self.shard.region if self.shard else None)

        self.id = -1
        self.group: int | None = group  # None once it has been taken out of the optimizer.
        self.bare_steps = 0  # How many of its first steps, at most, have had no momentum.
        self.scale = 1.0  # Turns the sum of what the ranks push into their average.
        self.summed = False  # Other ranks push the same elements.
        self.pushes = True  # False where another replica pushes the same reduced gradient.
        self.own = [self.whole]  # What this rank pulls, and watches for edits.

    @property
    def streamed(self) -> bool:
        """Whether it is streamed, so that `weight` says nothing of its values."""
        return issubclass(type(self.param), Streamed)  # Parameter's isinstance() runs in Python.

    def describe(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        placed = f" placed {self.shard.placements}" if self.shard else ""
        kind = "" if self.kind == DEFAULT_KIND else f" for {self.kind}"
        return f"{self.name!r} as {dtype}{list(self.shape)}{placed}{kind}"

    def changed(self) -> bool:
        """Whether the parameter has been cast, reshaped, moved or sharded anew."""
        if self.shard:
            if not self.shard.matches(self.param):
                return True
            self.weight = local_tensor(self.param)
        weight = self.weight
        return (
            weight.dtype is not self.dtype
            or weight.shape != self.local_shape
            or weight.device != self.device
        )

    def comparable(self) -> bool:
        """Whether its weights can be searched for edits, as they can after a move to the CPU."""
        if not self.changed():
            return True
        weight = self.weight
        same = weight.dtype is self.dtype and weight.shape == self.local_shape
        return same and weight.is_cpu and not self.shard

    def local_gradient(self, gradient: Tensor) -> Tensor:
        if self.shard:
            gradient = self.shard.reduced(gradient)
        if gradient.layout is not torch.strided:
            raise UsageError(
                f"the gradient of tensor {self.name!r} is sparse, and the servers take only dense "
                "ones; build its layer with sparse=False"
            )
        if gradient.shape != self.local_shape:
            raise UsageError(
                f"tensor {self.name!r} has shape {list(self.local_shape)}, but its gradient has "
                f"{list(gradient.shape)}"
            )
        if gradient.dtype is not self.dtype and self.dtype is not torch.float32:
            warn(
                f"gradients travel in their parameters' dtype, so those of {gradient.dtype} are "
                f"rounded to {self.dtype}; leave grad_dtype unset, or make the parameters float32"
            )
        return gradient

    def fingerprint(self) -> int:
        """Tells this rank's weights from another initialization, or the same in another order."""
        total = 0
        for span in self.whole.cut(4 * CHUNK):
            flat = torch.empty(span.size, dtype=self.dtype, device=self.device)
            span.pack(self.weight, flat)
            total = fingerprint(flat, total)
        return total


def fingerprint(flat: Tensor, total: int = 0) -> int:
    """A hash on any device. Each word is mixed with its place, since a sum that is linear in the
    words would miss the same change to all of them.
    """
    for part in flat.view(torch.uint8).split(4 * CHUNK):
        whole = torch.nn.functional.pad(part, (0, -len(part) % 8)) if len(part) % 8 else part
        words = whole.view(torch.int64)
        mixed = torch.arange(len(words), device=flat.device).mul_(_ODD[0]).bitwise_xor_(words)
        for factor in _ODD[1:]:
            mixed.mul_(factor).bitwise_xor_(mixed >> 29)
        total = (31 * total + int(mixed.sum())) % 2**64
    return total
