"""Sends sums that are beyond fp16's range, although each of their gradients was within it.

Rounding them to infinity would skip a step that PyTorch, which sums in fp32, takes, and with a
static loss scale it might skip every step. So such a block is divided by a power of two, and pushed
that many times. The servers add the copies in fp32, and no other rank needs to know.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._native import CHUNK
from .._tensors.managed_param import Span
from .job_handle import Piece

_LARGEST = torch.finfo(torch.float16).max


class Repeat(NamedTuple):
    start: int  # Of a block of at most CHUNK elements, within its span.
    times: int  # Beyond the push of the whole span.


def fit_into_fp16(total: Tensor, count: int) -> list[Repeat]:
    """Divides the blocks that need it, of a sum of `count` gradients. Infinities and NaNs stay."""
    if not len(total) or not _LARGEST < _peak(total) <= count * _LARGEST:
        return []
    repeats = []
    for index, block in enumerate(total.split(CHUNK)):
        if (peak := _peak(block)) > _LARGEST:
            copies = 2 ** math.ceil(math.log2(peak / _LARGEST))
            block.div_(copies)
            repeats.append(Repeat(index * CHUNK, copies - 1))
    return repeats


def chunks_of(span: Span, values: Tensor, start: int) -> Iterator[Piece]:
    """The block of the span's `values` from `start` on, filled up with zeros to whole chunks.

    Ranks may share a chunk of a sharded tensor, and a server wants all of it equally often.
    """
    size, block = span.tensor.shape.numel(), values[start : start + CHUNK].cpu()
    offset, run, stride, _ = span.region or (0, size, 0, 1)
    local = torch.arange(start, start + len(block), device="cpu")
    places = offset + local // run * stride + local % run
    for first in (places // CHUNK * CHUNK).unique_consecutive().tolist():
        chunk = block.new_zeros(min(CHUNK, size - first))
        inside = (first <= places) & (places < first + CHUNK)
        chunk[places[inside] - first] = block[inside]
        yield Span(span.tensor, 0, len(chunk), (first, len(chunk), 0, 1)), chunk


def _peak(values: Tensor) -> float:
    """The largest magnitude, or NaN."""
    low, high = torch.aminmax(values)
    return torch.maximum(-low, high).item()
