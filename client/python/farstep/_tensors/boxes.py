"""Parts of a tensor that are one range of each dimension."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

Box: TypeAlias = tuple[slice, ...]
# `count` runs of `run` elements: offset, run, stride and count.
Region: TypeAlias = tuple[int, int, int, int]


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def sizes_of(box: Box) -> list[int]:
    return [part.stop - part.start for part in box]


def shifted(box: Box, origin: Box) -> Box:
    """`box` counts from the corner of `origin`, and the result from that of the whole tensor."""
    pairs = zip(box, origin, strict=True)
    return tuple(slice(at.start + part.start, at.start + part.stop) for part, at in pairs)


def covering(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """The boxes that make up elements `start` to `stop` in row-major order, in that order."""
    if not shape:
        yield from [()] * (stop - start)
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, offset = divmod(start, row)
        if offset == 0 and (rows := (stop - start) // row):
            yield (slice(index, index + rows), *whole_box(shape[1:]))
            start += rows * row
        else:
            length = min(row - offset, stop - start)
            for rest in covering(shape[1:], offset, offset + length):
                yield (slice(index, index + 1), *rest)
            start += length


def region_of(shape: Sequence[int], box: Box) -> Region | None:
    """None for the whole tensor. Raises ValueError if the box's runs are not evenly spaced."""
    sizes = sizes_of(box)
    cut = [dim for dim, size in enumerate(sizes) if size != shape[dim]]
    if not cut:
        return None
    if 0 in sizes:
        return (0, 0, 0, 1)
    inner = cut[-1]
    if any(math.prod(sizes[:dim]) > 1 for dim in cut[:-1]):
        raise ValueError("of two sharded dimensions, one must be the first")
    pitches = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    offset = sum(part.start * pitch for part, pitch in zip(box, pitches, strict=True))
    run, stride = sizes[inner] * pitches[inner], shape[inner] * pitches[inner]
    return (offset, run, stride, math.prod(sizes[:inner]))
