"""One published version: its tensors under their checkpoint names, and reads of them."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._compat.features import require
from .._compat.modules import plain_name
from .._errors import UsageError, warn
from .._job.job_handle import Buffers, current_stream, reserve_staging_pool
from .._tensors.boxes import Region
from .._tensors.managed_param import DTYPES

# Small tensors share frames, and the link is seldom idle between two reads.
BATCH_BYTES = 64 << 20
_DDP = "module."
_TORCH_DTYPES = {native: dtype for dtype, native in DTYPES.items()}


class Part(NamedTuple):
    """A published tensor, or a region of it with this shape."""

    name: str
    number: int
    shape: torch.Size
    dtype: torch.dtype
    region: Region | None = None

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device)


@dataclass(frozen=True)
class Lease:
    number: int
    step: int
    id: int
    parts: dict[str, Part]


def checkpoint_names(names: Collection[str]) -> list[str]:
    """Without wrappers, as `farstep checkpoint export` writes them, unless two become one."""
    plain = [plain_name(name) for name in names]
    if all(name.startswith(_DDP) for name in plain):
        plain = [name.removeprefix(_DDP) for name in plain]
    return plain if len(set(plain)) == len(plain) else list(names)


def lease_newest(native: _native.Reader, prefix: str) -> Lease:
    """It has the tensors whose names begin with `prefix`, which is taken off."""
    if not isinstance(prefix, str):
        raise UsageError(f'prefix must be a string such as "model.", not {prefix!r}')
    number, step, version, tensors = native.lease()
    names = checkpoint_names([name for name, *_ in tensors])
    parts = [
        Part(name.removeprefix(prefix), index, torch.Size(shape), _TORCH_DTYPES[dtype])
        for index, (name, (_, shape, dtype, _)) in enumerate(zip(names, tensors, strict=True))
        if name.startswith(prefix)
    ]
    if names and not parts:
        native.release(number)
        raise UsageError(f"no published name begins with {prefix!r}; they are like {names[0]!r}")
    return Lease(number, step, version, {part.name: part for part in parts})


def batches(parts: Iterable[Part]) -> Iterator[list[Part]]:
    """Each has at most BATCH_BYTES, or else a single tensor."""
    batch: list[Part] = []
    total = 0
    for part in parts:
        size = math.prod(part.shape) * part.dtype.itemsize
        if batch and total + size > BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(part)
        total += size
    if batch:
        yield batch


def buffers_of(parts: list[Part], tensors: list[Tensor]) -> Buffers:
    """Those on a GPU are written after the work that this thread's current stream holds."""
    return (
        [part.number for part in parts],
        [tensor.data_ptr() for tensor in tensors],
        [part.region for part in parts],
        [current_stream(tensor.device) if tensor.is_cuda else None for tensor in tensors],
    )


class Destinations:
    """Where the client puts a device's tensors: on the device if it can, and else on the CPU."""

    def __init__(self) -> None:
        self._known: dict[torch.device, torch.device] = {}

    def of(self, native: _native.Reader, device: torch.device) -> torch.device:
        if device not in self._known:
            self._known[device] = device if _reserve(native, device) else torch.device("cpu")
        return self._known[device]


def _reserve(native: _native.Reader, device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip:
        return False
    require("GPUs")
    try:
        reserve_staging_pool(native, device.index)
    except UsageError as error:
        warn(f"{error}. Its tensors will take a slower path, through the host's memory")
        return False
    return True
