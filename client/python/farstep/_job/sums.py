"""The fp32 sums of a rank's partition of the gradients: their memory and their arithmetic.

Each element is widened and added in the order of the passes, and rounded to nearest at the end. So
the bits are the same on the host and on a GPU.
"""

import mmap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._errors import OutOfMemoryError, warn
from .._tensors.boxes import covering
from .._tensors.managed_param import ManagedParam, Span
from .fp16_range import Repeat, fit_into_fp16

# What taking memory for the sums leaves free on the host, as a server's admission does.
HEADROOM = 128 << 20
# The elements that are staged, widened or rounded at a time.
_SLAB = 8 * _native.CHUNK
_CPU = torch.device("cpu")


class Term(NamedTuple):
    """One pass's gradient of a span."""

    span: Span
    gradient: Tensor | None  # Exactly the span's elements. None adds nothing.
    passes: int  # The gradients in the sum, this one included.


class Rounded(NamedTuple):
    """A sum in its gradient's dtype. It lies in the sum's own memory."""

    span: Span
    values: Tensor
    repeats: list[Repeat]


class _Part(NamedTuple):
    gradient: Tensor
    total: Tensor
    first: bool


def partition_of(tensors: Iterable[ManagedParam]) -> list[Span]:
    """What this rank pushes of them."""
    return [span for tensor in tensors if tensor.pushes for span in tensor.own]


def bytes_for(spans: Iterable[Span]) -> int:
    return 4 * sum(map(_padded, spans))


def shortage(needed: int, free: int, where: str) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"summing micro-batches in fp32 needs {needed / 2**20:,.0f} MiB of {where}, which has "
        f'{max(free, 0) / 2**20:,.0f} MiB to spare; free some, or pass accumulate_on="servers", '
        "which pushes every micro-batch and rounds differently"
    )


class Sums:
    """`reserve` is for the trainer's thread, and `add` for one other."""

    def __init__(self, on_host: bool, pin_memory: bool) -> None:
        self.on_host, self._pin_memory = on_host, pin_memory
        self._totals: dict[Span, Tensor] = {}
        self._scratch: dict[torch.device, Tensor] = {}  # By the device of the sums.
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._staging: list[Tensor] = []  # One is filled from a GPU while the other is added.

    def reserve(self, tensors: Iterable[ManagedParam]) -> None:
        """Takes the memory for those that have none yet."""
        wanted: dict[torch.device, list[Span]] = defaultdict(list)
        for span in (span for span in partition_of(tensors) if span not in self._totals):
            device = span.tensor.device
            wanted[_CPU if self.on_host else device].append(span)
            if span.tensor.is_cuda and device not in self._streams:
                self._streams[device] = torch.cuda.Stream(device)
        if self.on_host and self._streams and not self._staging:
            self._staging = list(_staging_memory(8 * _SLAB, self._pin_memory).chunk(2))
        for device, spans in wanted.items():
            sizes = [*map(_padded, spans)]
            # No sum is longer than a slab in a small model, and then neither is the scratch.
            sizes.append(min(_SLAB, max(1, *sizes)))
            *totals, scratch = self._allocate(sum(sizes), device).split(sizes)
            if len(scratch) > len(self._scratch.get(device, ())):
                self._scratch[device] = scratch
            self._totals |= {s: total[: s.size] for s, total in zip(spans, totals, strict=True)}

    def _allocate(self, elements: int, device: torch.device) -> Tensor:
        if device == _CPU:
            return _resident_memory(4 * elements).view(torch.float32)
        stream = self._streams.get(device)
        try:
            # PyTorch gives freed memory to the next tensor of the stream that it was made on.
            with torch.cuda.stream(stream) if stream else nullcontext():
                return torch.empty(elements, dtype=torch.float32, device=device)
        except torch.OutOfMemoryError:
            free = torch.cuda.mem_get_info(device)[0]
            raise shortage(4 * elements, free, f"the memory of {device}") from None

    def add(
        self, terms: list[Term], ready: dict[torch.device, torch.cuda.Event], last: bool
    ) -> list[Rounded]:
        """Returns once the gradients have been read. With `last`, it also rounds the sums.

        ready: For each GPU, the point in the trainer's stream at which its gradients are there.
        """
        by_device: dict[torch.device, list[Term]] = defaultdict(list)
        for term in terms:
            by_device[term.span.tensor.device].append(term)
        rounded: list[Rounded] = []
        for device, own in by_device.items():
            stream = self._streams.get(device)
            with torch.no_grad(), torch.cuda.stream(stream) if stream else nullcontext():
                if stream and device in ready:
                    stream.wait_event(ready[device])
                parts = self._parts(own)
                for part in self._staged(parts) if stream and self.on_host else parts:
                    self._add(part)
                rounded += map(self._round, own if last else ())
                if stream and not self.on_host:
                    _record_event().synchronize()
        return rounded

    def _parts(self, terms: list[Term]) -> Iterator[_Part]:
        for span, gradient, passes in terms:
            if gradient is None:
                continue
            total = self._totals[span]
            source = gradient.float() if gradient.itemsize > 4 else gradient
            source = source.view(-1) if source.is_contiguous() else source
            # A GPU widens as it adds, and so needs no scratch.
            step = _SLAB if total.is_cpu else max(1, span.size)
            for start in range(0, span.size, step):
                done = start
                for box in covering(source.shape, start, min(start + step, span.size)):
                    view = source[box]
                    yield _Part(view, _like(view, total[done:]), passes == 1)
                    done += view.numel()

    def _staged(self, parts: Iterable[_Part]) -> Iterator[_Part]:
        """The same parts, copied to the host. Each lasts until the next is asked for."""
        before = None
        for part, buffer in zip(parts, cycle(self._staging)):
            copy = _like(part.gradient, buffer.view(part.gradient.dtype))
            copy.copy_(part.gradient, non_blocking=True)
            latest = part._replace(gradient=copy), _record_event()
            if before:
                yield _arrived(*before)
            before = latest
        if before:
            yield _arrived(*before)

    def _add(self, part: _Part) -> None:
        gradient, total, first = part
        if first:
            total.copy_(gradient)
        elif total.is_cpu and not (gradient.is_cpu and gradient.dtype is torch.float32):
            # PyTorch would widen it into memory that it takes anew each time.
            total.add_(_like(gradient, self._scratch[_CPU]).copy_(gradient))
        else:
            total.add_(gradient)

    def _round(self, term: Term) -> Rounded:
        span, total = term.span, self._totals[term.span]
        dtype = span.tensor.dtype
        if dtype is torch.float32:
            return Rounded(span, total, [])
        repeats = fit_into_fp16(total, term.passes) if dtype is torch.float16 else []
        values, scratch = total.view(dtype)[: span.size], self._scratch[total.device].view(dtype)
        # Each slab lands on sums that have been rounded by then.
        for wide, narrow in zip(total.split(_SLAB), values.split(_SLAB), strict=True):
            narrow.copy_(_like(wide, scratch).copy_(wide))
        return Rounded(span, values, repeats)


def _padded(span: Span) -> int:
    """Each sum begins on a cache line."""
    return -(-span.size // 16) * 16


def _like(tensor: Tensor, flat: Tensor) -> Tensor:
    """The front of `flat`, in the tensor's shape."""
    return flat[: tensor.numel()].view(tensor.shape)


def _record_event() -> torch.cuda.Event:
    """In the current stream. A wait for it leaves the core to others."""
    event: torch.cuda.Event = torch.cuda.Event(blocking=True)
    event.record()
    return event


def _arrived(part: _Part, event: torch.cuda.Event) -> _Part:
    event.synchronize()
    return part


def _staging_memory(size: int, pinned: bool) -> Tensor:
    if pinned:
        try:
            return torch.empty(size, dtype=torch.uint8, device=_CPU, pin_memory=True)
        except RuntimeError as error:
            warn(f"gradients will reach the host more slowly, since pinning has failed: {error}")
    return _resident_memory(size)


def _resident_memory(size: int) -> Tensor:
    """Touched now, so that a shortage is an error here and not an OOM kill during backward."""
    if size > (free := _native.available_memory() - HEADROOM):
        raise shortage(size, free, "this host's memory")
    # Shared, since each fork of a DataLoader's workers would otherwise double what is written next.
    memory = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
    done = 0
    for slab in memory.split(HEADROOM // 8):
        # Other ranks are taking theirs at the same time.
        if done and _native.available_memory() < HEADROOM:
            raise shortage(size, done, "this host's memory")
        done += len(slab.zero_())
    return memory
