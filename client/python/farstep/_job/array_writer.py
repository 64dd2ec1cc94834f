"""Writes arrays of the state, so that their bits do not depend on which rank is quickest."""

import math
from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor

from .._native import INT8_BLOCK, Moments
from .._tensors.managed_param import ManagedParam
from .._tensors.state_kind import ARRAYS
from .job_handle import JobHandle
from .rank_group import RankGroup


def filled(tensor: ManagedParam, value: float) -> Tensor:
    """What this rank holds of the tensor, with one value throughout. It takes no memory."""
    return torch.full((), value, dtype=torch.float32, device="cpu").expand(tensor.local_shape)


def write_array(
    handle: JobHandle, stage: RankGroup, key: str, values: Mapping[ManagedParam, Tensor]
) -> None:
    """Collective, under the handle's guard. The values are what this rank holds of each tensor."""

    def send(arrays: Iterable[tuple[ManagedParam, Tensor]]) -> None:
        pieces = ((span, array) for t, array in arrays if t.pushes for span in t.own)
        handle.send(partial(handle.job.write, ARRAYS[key]), pieces, torch.float32)
        handle.drain()

    moment = key not in ("master", "average")
    blocked = [t for t in values if moment and t.shard and t.kind.moments is Moments.INT8]
    shared = {tensor: values[tensor] for tensor in blocked if _cuts_a_block(tensor)}
    # Old values in a neighbour's part of a block could widen its range, and round the new ones.
    send((t, filled(t, 0) if t in shared else array) for t, array in values.items())
    if blocked:
        for rank in stage.members:
            stage.barrier("write its part of the state")
            if rank == stage.me:
                send(shared.items())


def _cuts_a_block(tensor: ManagedParam) -> bool:
    if tensor.whole.region is None or tensor.size == 0:
        return False
    offset, run, stride, count = tensor.whole.region
    to_the_end = count == 1 and offset + run == math.prod(tensor.shape)
    edges = (offset, 0 if to_the_end else run, stride if count > 1 else 0)
    # A write of part of a block encodes the rest of it anew.
    return any(edge % INT8_BLOCK for edge in edges)
