"""The frozen weights, as tensors of the job that no checkpoint holds.

They have the rule of raw bytes, so a frozen parameter costs a server its own size and no more.
"""

import torch
from torch import Tensor, nn

from .. import _native
from .._errors import OutOfMemoryError
from .._job.checkpoints import run_leader_task
from .._job.job_handle import Buffers, Fetch, current_stream
from .._job.session import Session
from .layers import LayerSegment

_WORD = 4  # The bytes in one element of such a tensor.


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
                f"{_native.UNSAVED_PREFIX}{stage}{names[id(param)]} ({param.nbytes} raw bytes)",
                [_words(param)],
                _native.Dtype.FP32,
            )
            for param in params
        ]
        try:
            ids = run_leader_task(
                session, lambda: self._handle.job.add([*specs], _native.Rule.RAW_BYTES)
            )
        except OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"the servers have no room for {sum(param.nbytes for param in params):,} bytes of "
                f"frozen weights, of which every {_WORD} count as a parameter: {error}"
            ) from None
        id_of = dict(zip(map(id, params), ids, strict=True))
        # For each segment: the tensors' ids, and the bytes of the segment that they hold.
        self._ranges = {
            segment: [(id_of[id(p)], at, at + _WORD * _words(p)) for p, at in segment.offsets]
            for segment in segments
        }
        with self._handle.guard():
            self._handle.reserve([device])
        self._direct = device.type == "cpu" or self._handle.has_staging_pool(device)

    def read(self, segment: LayerSegment, start: int, to: Tensor) -> Fetch:
        handle = self._handle
        target = to if self._direct else torch.empty_like(to, device="cpu")
        fetch = handle.track(
            handle.job.read(_native.State.MASTER, self._buffers(segment, start, target)), target
        )
        if not self._direct:
            handle.finish(fetch)
            to.copy_(target)
        return fetch

    def write(self, segment: LayerSegment, start: int, values: Tensor) -> None:
        values = values if self._direct else values.cpu()
        self._handle.job.write(_native.State.MASTER, self._buffers(segment, start, values)).wait()

    def _buffers(self, segment: LayerSegment, start: int, memory: Tensor) -> Buffers:
        """The parts of the job's tensors that `memory` stands for, from `start` in the segment."""
        gpu = None if memory.is_cpu else current_stream(memory.device)
        address, stop = memory.data_ptr(), start + len(memory)
        buffers: Buffers = [], [], [], []
        ids, addresses, regions, gpus = buffers
        for tensor, begin, end in self._ranges[segment]:
            first, last = max(start, begin), min(stop, end)
            if first < last:
                ids.append(tensor)
                addresses.append(address + first - start)
                regions.append(((first - begin) // _WORD, (last - first) // _WORD, 0, 1))
                gpus.append(gpu)
        return buffers


def _words(param: Tensor) -> int:
    return -(-param.nbytes // _WORD)
