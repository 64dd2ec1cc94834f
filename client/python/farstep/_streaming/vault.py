"""The frozen weights, on the servers in an unnamed job of their own, which no checkpoint holds.

A job keeps three fp32 arrays for each tensor. Those take the bytes as they are, so a frozen 16-bit
parameter costs a server 2.3 bytes and not 14.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from .. import _native
from .._channel import Channel
from .._hosting import open_job
from .._ranks import Ranks
from .._session import Session
from .._timeline import Timeline
from .layers import Half

_ARRAYS = (_native.State.MASTER, _native.State.EXP_AVG, _native.State.EXP_AVG_SQ)


class Vault:
    """Making one is collective. Tensors here are bytes, and must outlast their transfers."""

    def __init__(self, session: Session, halves: dict[str, Half], device: torch.device) -> None:
        no_series = _native.Checkpoints(b"", 0, 1)
        settings = replace(
            session.settings, job="", resume=_native.Resume.NO, checkpoints=no_series
        )
        job, self._embedded = open_job(settings, Ranks(settings, ()), session.embedded)
        self._channel = Channel(job, Timeline(None, 0, 1))
        self._channel.reserve([device])
        stage = session.ranks.stage[0]
        specs = [
            (f"{stage}: {name}", [h.size // 12], _native.Dtype.BF16) for name, h in halves.items()
        ]
        self._ids = dict(zip(halves.values(), job.add([*specs]), strict=True))

    def read(self, half: Half, start: int, to: Tensor) -> list[_native.Transfer]:
        return self._transfer(self._channel.job.read, half, start, to)

    def write(self, half: Half, start: int, values: Tensor) -> None:
        for transfer in self._transfer(self._channel.job.write, half, start, values):
            transfer.wait()

    def close(self) -> None:
        self._channel.close()
        self._embedded = None

    def _transfer(
        self, operation: Callable[..., _native.Transfer], half: Half, start: int, memory: Tensor
    ) -> list[_native.Transfer]:
        gpu = None
        if not memory.is_cpu:
            gpu = memory.device.index, torch.cuda.current_stream(memory.device).cuda_stream
        third, transfers = half.size // 3, []
        for index, array in enumerate(_ARRAYS):
            first, last = max(start, index * third), min(start + len(memory), (index + 1) * third)
            if first < last:
                region = (first - index * third) // 4, (last - first) // 4, 0, 1
                buffers = [self._ids[half]], [memory.data_ptr() + first - start], [region], [gpu]
                transfers.append(operation(array, buffers))
        return transfers
