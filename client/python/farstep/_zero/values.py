"""Runs of numbers that stay in their files until a part of them is asked for."""

import bisect
import itertools
import math
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

from .._errors import CheckpointError

Floats: TypeAlias = npt.NDArray[np.float32]

# By the names of PyTorch's storage classes. NumPy has no bf16, which is fp32's upper half.
LAYOUTS = {
    "BFloat16": "<u2",
    "Half": "<f2",
    "Float": "<f4",
    "Double": "<f8",
    "Byte": "u1",
    "Bool": "u1",
    "Char": "i1",
    "Short": "<i2",
    "Int": "<i4",
    "Long": "<i8",
    "ComplexFloat": "<c8",
    "ComplexDouble": "<c16",
}
_BLOCK = 4 << 20


class Values(Protocol):
    @property
    def size(self) -> int: ...

    def read(self, begin: int, out: Floats) -> None:
        """Fills `out` with the elements from `begin`, all of which exist."""


@dataclass(eq=False)
class Storage:
    """The bytes behind one or more tensors."""

    path: Path
    kind: str
    elements: int
    start: int = -1  # In the file.
    crc: int = 0  # Zero where the writer has left it out.

    @property
    def width(self) -> int:
        return np.dtype(LAYOUTS[self.kind]).itemsize

    def bytes_at(self, offset: int, count: int) -> bytes:
        # Not kept open: a checkpoint may have more files than a process has descriptors.
        with self.path.open("rb", buffering=0) as file:
            data = os.pread(file.fileno(), count, self.start + offset)
        if len(data) != count:
            raise CheckpointError(
                f"'{self.path}' has shrunk during the import; wait until it is saved or copied"
            )
        return data

    def verify(self) -> None:
        if not self.crc:
            return
        crc, total = 0, self.elements * self.width
        for offset in range(0, total, _BLOCK):
            crc = zlib.crc32(self.bytes_at(offset, min(_BLOCK, total - offset)), crc)
        if crc != self.crc:
            raise CheckpointError(
                f"'{self.path}' is damaged: bytes {self.start:,} to {self.start + total:,} fail "
                "their checksum; copy it again, or use an earlier checkpoint"
            )


@dataclass(frozen=True)
class Stored:
    """A tensor in a file."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def check(self) -> None:
        """Whether `read` can serve it."""
        step, dense = 1, True
        for extent, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            dense &= extent == 1 or stride == step
            step *= extent
        if self.size and not (dense and 0 <= self.offset <= self.storage.elements - self.size):
            raise CheckpointError(
                f"'{self.storage.path}' has a tensor of shape {list(self.shape)} that is not one "
                "run of its storage, as DeepSpeed writes them; import the unedited checkpoint"
            )

    def _raw(self, begin: int, count: int) -> npt.NDArray[np.generic]:
        storage = self.storage
        data = storage.bytes_at((self.offset + begin) * storage.width, count * storage.width)
        return np.frombuffer(data, LAYOUTS[storage.kind])

    def read(self, begin: int, out: Floats) -> None:
        raw = self._raw(begin, len(out))
        if self.storage.kind == "BFloat16":
            out.view(np.uint32)[:] = raw.astype(np.uint32) << 16
        else:
            out[:] = raw

    def item(self) -> float:
        self.check()
        self.storage.verify()
        return float(self._raw(0, 1)[0])


@dataclass(frozen=True)
class Zeros:
    size: int

    def read(self, begin: int, out: Floats) -> None:
        out[:] = 0


@dataclass(frozen=True)
class Window:
    whole: Values
    offset: int
    size: int

    def read(self, begin: int, out: Floats) -> None:
        self.whole.read(self.offset + begin, out)


class Joined:
    """The parts, one after the other."""

    def __init__(self, parts: Sequence[Values]) -> None:
        self._parts = parts
        self._ends = list(itertools.accumulate(part.size for part in parts))
        self.size = self._ends[-1]

    def read(self, begin: int, out: Floats) -> None:
        while len(out):
            index = bisect.bisect_right(self._ends, begin)
            part, left = self._parts[index], self._ends[index] - begin
            part.read(part.size - left, out[:left])
            begin, out = begin + left, out[left:]


@dataclass(frozen=True)
class Striped:
    """The `width` elements from `offset` of each part in turn, cut off at `size`."""

    parts: Sequence[Values]
    offset: int
    width: int
    size: int

    def read(self, begin: int, out: Floats) -> None:
        while len(out):
            index, within = divmod(begin, self.width)
            left = self.width - within
            self.parts[index].read(self.offset + within, out[:left])
            begin, out = begin + left, out[left:]
