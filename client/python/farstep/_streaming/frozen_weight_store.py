"""The frozen weights, as tensors of the job that no checkpoint holds.

A job keeps three fp32 arrays for each tensor. Those take the bytes as they are, so a frozen 16-bit
parameter costs a server 2.3 bytes and not 14.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .. import _native
from .._errors import OutOfMemoryError
from .._job.checkpoints import run_leader_task
from .._job.job_handle import Buffers, Fetch, current_stream
from .._job.session import Session
from .layers import LayerSegment

_ARRAYS = (_native.State.MASTER, _native.State.EXP_AVG, _native.State.EXP_AVG_SQ)


class FrozenWeightStore:
    """Making one is collective. Its methods need the handle's guard, and take tensors of bytes
    that begin and end at multiples of 4 within their segment.
    """

    def __init__(
        self, session: Session, model: nn.Module, segments: list[LayerSegment], device: torch.device
    ) -> None:
        self._handle = session.handle
        stages = session.ranks.stage_leaders
        stage = f"stage {stages.index(session.ranks.stage[0])}: " if len(stages) > 1 else ""
        names = {id(param): name for name, param in model.named_parameters()}
        params = [param for segment in segments for param, _ in segment.offsets]
        # One for each parameter, so that a resume finds its room again whatever its layers are.
        specs = [
            (
                f"{_native.UNSAVED_PREFIX}{stage}{names[id(param)]} ({param.nbytes} bytes)",
                [-(-param.nbytes // 12)],
                _native.Dtype.BF16,
            )
            for param in params
        ]
        try:
            ids = run_leader_task(session, lambda: self._handle.job.add([*specs]))
        except OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"the servers have no room for {sum(param.nbytes for param in params):,} bytes of "
                f"frozen weights, of which every 12 count as a parameter: {error}"
            ) from None
        id_of = dict(zip(map(id, params), ids, strict=True))
        # For each segment and array: the tensors' ids, and the bytes of the segment that they hold.
        self._ranges = {
            segment: [
                [(id_of[id(p)], *_third(offset, p.nbytes, index)) for p, offset in segment.offsets]
                for index in range(len(_ARRAYS))
            ]
            for segment in segments
        }
        with self._handle.guard():
            self._handle.reserve([device])
        self._direct = device.type == "cpu" or self._handle.has_ring(device)

    def read(self, segment: LayerSegment, start: int, to: Tensor) -> list[Fetch]:
        handle = self._handle
        target = to if self._direct else torch.empty_like(to, device="cpu")
        transfers = self._transfer(handle.job.read, segment, start, target)
        fetches = [handle.track(transfer, target) for transfer in transfers]
        if not self._direct:
            for fetch in fetches:
                handle.finish(fetch)
            to.copy_(target)
        return fetches

    def write(self, segment: LayerSegment, start: int, values: Tensor) -> None:
        values = values if self._direct else values.cpu()
        for transfer in self._transfer(self._handle.job.write, segment, start, values):
            transfer.wait()

    def _transfer(
        self,
        operation: Callable[..., _native.Transfer],
        segment: LayerSegment,
        start: int,
        memory: Tensor,
    ) -> list[_native.Transfer]:
        gpu = None if memory.is_cpu else current_stream(memory.device)
        address, stop, transfers = memory.data_ptr(), start + len(memory), []
        for array, ranges in zip(_ARRAYS, self._ranges[segment], strict=True):
            buffers: Buffers = [], [], [], []
            ids, addresses, regions, gpus = buffers
            for tensor, begin, end in ranges:
                first, last = max(start, begin), min(stop, end)
                if first < last:
                    ids.append(tensor)
                    addresses.append(address + first - start)
                    regions.append(((first - begin) // 4, (last - first) // 4, 0, 1))
                    gpus.append(gpu)
            if ids:
                transfers.append(operation(array, buffers))
        return transfers


def _third(offset: int, nbytes: int, index: int) -> tuple[int, int]:
    """The start and stop of one third of a parameter, in whole words of 4 bytes."""
    size, stop = -(-nbytes // 12) * 4, offset + -(-nbytes // 4) * 4
    return offset + index * size, min(offset + (index + 1) * size, stop)
