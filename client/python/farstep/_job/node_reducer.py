"""Replicas on one node: each pushes and pulls only its partition of their plain tensors."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from .. import _native
from .._tensors.managed_param import ManagedParam, Span
from .accumulator import Accumulator, Reader
from .collectives import Collectives
from .job_group import JobGroup
from .job_handle import JobHandle
from .ranks import Ranks

# One collective gives each rank about this many bytes, and at most one chunk more.
_PART = 4 << 20
_SLOT = _PART + 4 * _native.CHUNK


@dataclass(eq=False)
class Bucket:
    """Tensors of one dtype and device that are reduced, and gathered, together."""

    tensors: list[ManagedParam] = field(default_factory=list)
    nbytes: int = 0
    # For each collective, each rank's spans.
    slabs: list[list[list[Span]]] = field(default_factory=list)


class _Workspace:
    """All the memory that the collectives on one device need, taken before the first batch is."""

    def __init__(
        self, device: torch.device, stream: torch.cuda.Stream | None, ranks: int, window: int
    ) -> None:
        def reserve(size: int) -> Tensor:
            # PyTorch gives freed memory to the next tensor of the stream that it was made on.
            with self.on_own_stream():
                return torch.empty(size, dtype=torch.uint8, device=device)

        self.device, self.stream = device, stream
        self.followed: torch.cuda.Stream | None = None  # The last of the trainer's to come by.
        self.outgoing, self.incoming = reserve(ranks * _SLOT), reserve(ranks * _SLOT)
        self.total = reserve(2 * _SLOT).view(torch.float32)
        # Reduced partitions, each with the push or the addition that last read it.
        self.ring: deque[tuple[Tensor, Reader | None]] = deque(
            (reserve(_SLOT), None) for _ in range(max(2, window // _SLOT))
        )

    def on_own_stream(self) -> AbstractContextManager[object]:
        return nullcontext() if self.stream is None else torch.cuda.stream(self.stream)

    def wait_for_trainer(self) -> None:
        if self.stream is not None:
            self.stream.wait_stream(torch.cuda.current_stream(self.device))

    def make_trainer_wait(self) -> None:
        if self.stream is not None:
            torch.cuda.current_stream(self.device).wait_stream(self.stream)


class NodeReducer:
    """The neighbours must make the same calls in the same order."""

    def __init__(self, ranks: Ranks, handle: JobHandle, accumulator: Accumulator) -> None:
        self._ranks, self._handle, self._accumulator = ranks, handle, accumulator
        self._collectives = Collectives(ranks)
        self.size, self._index = self._collectives.size, self._collectives.index
        # A power of two keeps the sum within fp16's range at no cost in precision.
        self._divisor = 1 << (ranks.widest_node - 1).bit_length()
        self._workspaces: dict[torch.device, _Workspace] = {}
        self._window = 32 << 20
        self.buckets: list[Bucket] = []  # In the order in which forward needs them.
        self.bucket_of: dict[ManagedParam, Bucket] = {}
        handle.on_abort = self._collectives.leave
        # If it is a neighbour that holds an addition up, only this can say which.
        accumulator.on_slow = self._collectives.finish

    def append(self, tensors: list[ManagedParam]) -> None:
        filling: dict[tuple[torch.dtype, torch.device], Bucket] = {}
        first = len(self.buckets)
        for tensor in tensors:
            bucket = filling.get((tensor.dtype, tensor.device))
            if bucket is None or bucket.nbytes >= self.size * _PART // 2:
                bucket = filling[tensor.dtype, tensor.device] = Bucket()
                self.buckets.append(bucket)
            bucket.tensors.append(tensor)
            bucket.nbytes += tensor.nbytes
            self.bucket_of[tensor] = bucket
            tensor.scale = self._divisor / len(self._ranks.stage)
            if tensor.device not in self._workspaces:
                self._reserve(tensor.device)
        for bucket in self.buckets[first:]:
            self._partition(bucket)

    def rearrange(self, tensors: list[ManagedParam], window: int) -> None:
        """Buckets the same tensors in a new order, with room for `window` bytes of pushes."""
        tensors = [tensor for tensor in tensors if tensor in self.bucket_of]
        order = [f"{tensor.name!r} at place {place}" for place, tensor in enumerate(tensors)]
        stage = JobGroup(self._handle, self._ranks, self._ranks.stage)
        stage.check_equal("order its tensors", order, "replicas must have the same model")
        self.buckets, self._window = [], window
        self._workspaces.clear()
        self.append(tensors)

    def close(self) -> None:
        self._collectives.close()
        self._workspaces.clear()

    def _reserve(self, device: torch.device) -> None:
        stream = self._collectives.stream(device)
        workspace = self._workspaces[device] = _Workspace(device, stream, self.size, self._window)
        # NCCL takes its own buffers at the first use of each kind of collective.
        with workspace.on_own_stream():
            self._all_to_all(workspace, [16] * self.size)
            self._collectives.all_gather(workspace.incoming[: 16 * self.size])

    def _partition(self, bucket: Bucket) -> None:
        """Deals whole chunks, so that no two ranks share one."""
        slabs = max(1, -(-bucket.nbytes // (self.size * _PART)))
        parts: list[list[Span]] = [[] for _ in range(slabs * self.size)]
        total, done = sum(tensor.size for tensor in bucket.tensors), 0
        for tensor in bucket.tensors:
            for start in range(0, tensor.size, _native.CHUNK):
                stop = min(start + _native.CHUNK, tensor.size)
                part = parts[(2 * done + start + stop) * len(parts) // (2 * total)]
                joined = part.pop().start if part and part[-1].tensor is tensor else start
                part.append(Span.of(tensor, joined, stop))
            done += tensor.size
            tensor.own = []
        bucket.slabs = [parts[i : i + self.size] for i in range(0, len(parts), self.size)]
        for slab in bucket.slabs:
            for span in slab[self._index]:
                span.tensor.own.append(span)

    def open_round(self, wanted: Iterable[ManagedParam], more: bool) -> tuple[list[Bucket], bool]:
        """Agrees on the buckets to reduce next, in order: those that any neighbour wants.

        `wanted` is in the order in which the gradients are expected. Also returns whether any
        neighbour is still in backward, and so will open another round.
        """
        due = {self.bucket_of[tensor]: place for place, tensor in enumerate(wanted, 1)}
        anyone, *places = self.most([int(more), *(due.get(b, 0) for b in self.buckets)])
        due = dict(zip(self.buckets, places, strict=True))
        ordered = sorted(self.buckets, key=due.__getitem__, reverse=True)
        if anyone:  # What backward finishes last, forward needs first.
            self.buckets = ordered
        return [bucket for bucket in reversed(ordered) if due[bucket]], bool(anyone)

    def most(self, numbers: list[int], lane: str = "") -> list[int]:
        """The largest of the neighbours' at each place. Lanes keep kinds of meetings apart."""
        return self._collectives.most(numbers, lane)

    def share_of(self, nbytes: int) -> tuple[int, int]:
        return nbytes // self.size * self._index, nbytes // self.size * (self._index + 1)

    def gather_shares(self, memory: Tensor) -> None:
        """Fills bytes of which each neighbour has its share, in place."""
        if memory.device not in self._workspaces:
            self._reserve(memory.device)
        workspace = self._workspaces[memory.device]
        workspace.wait_for_trainer()
        with workspace.on_own_stream():
            self._collectives.all_gather(memory)
        workspace.make_trainer_wait()

    def follow(self, device: torch.device) -> None:
        """Orders the current stream after those of earlier calls, reductions and gathers."""
        if device.type == "cuda" and (workspace := self._workspaces.get(device)):
            current = torch.cuda.current_stream(device)
            if workspace.followed is not None and workspace.followed != current:
                current.wait_stream(workspace.followed)
            workspace.followed = current

    def reduce(self, bucket: Bucket, gradients: Mapping[ManagedParam, Tensor]) -> None:
        """Reduce-scatters, and pushes this rank's part. A missing gradient counts as zero.

        The gradients must not change until `finish`. The trainer's streams wait for none of this.
        """
        workspace = self._workspaces[bucket.tensors[0].device]
        self.follow(workspace.device)
        workspace.wait_for_trainer()
        for tensor in bucket.tensors:
            if workspace.stream is not None and tensor in gradients:
                gradients[tensor].record_stream(workspace.stream)
        with workspace.on_own_stream():
            for slab in bucket.slabs:
                self._reduce_slab(workspace, bucket.tensors[0], slab, gradients)

    def _reduce_slab(
        self,
        workspace: _Workspace,
        first: ManagedParam,
        slab: list[list[Span]],
        gradients: Mapping[ManagedParam, Tensor],
    ) -> None:
        """The ranks exchange parts and each adds its own in fp32, in rank order. A library's
        reduce-scatter would round at every hop, in an order that depends on the bucket.
        """
        slot, reader = workspace.ring[0]
        if reader and not reader.done():
            # If it is a neighbour that holds the push up, only this wait can say which.
            self._collectives.finish()
        spans = [span for part in slab for span in part]
        for span, place in _places(spans, workspace.outgoing.view(first.dtype)):
            if span.tensor in gradients:
                span.pack(gradients[span.tensor], place)
            else:
                place.zero_()
        rows = self._all_to_all(workspace, [_bytes(part) for part in slab])
        if rows.numel() == 0:
            return
        rows = rows.view(first.dtype)
        total = workspace.total[: rows.shape[1]].copy_(rows[0])
        for row in rows[1:]:
            total.add_(row)
        if reader:
            reader.wait()
        reduced = slot.view(first.dtype)[: len(total)].copy_(total.div_(self._divisor))
        pieces = _places(slab[self._index], reduced)
        workspace.ring[0] = slot, self._accumulator.push(first.summed, pieces)
        workspace.ring.rotate(-1)

    def finish(self) -> None:
        """Waits for the collectives so far, and fails unless they have ended well."""
        self._collectives.finish()
        # The last use of the old weights, which gathers that run `ahead` will overwrite.
        for workspace in self._workspaces.values():
            workspace.wait_for_trainer()

    def gather(self, bucket: Bucket, wanted: Collection[ManagedParam], ahead: bool) -> None:
        """Gives the others this rank's part, and takes theirs of the wanted tensors.

        ahead: The model has not used the bucket's weights since `finish`, so the gather need not
            wait for the work that the trainer has queued.
        """
        first = bucket.tensors[0]
        workspace = self._workspaces[first.device]
        self.follow(first.device)
        # Weights that cannot be pulled in place have been put there by the trainer's stream.
        in_place = self._handle.has_staging_pool(first.device) and all(
            tensor.weight.is_contiguous() for tensor in bucket.tensors
        )
        if not (ahead and in_place):
            workspace.wait_for_trainer()
        with workspace.on_own_stream():
            for slab in bucket.slabs:
                memory = workspace.incoming[: self.size * max(4, *map(_bytes, slab))]
                rows = memory.view(self.size, -1).view(first.dtype)
                own = _places(slab[self._index], rows[self._index])
                theirs = [
                    (span, place)
                    for index, part in enumerate(slab)
                    for span, place in _places(part, rows[index])
                    if index != self._index and span.tensor in wanted
                ]
                # What is queued behind an aborted collective still runs. It then unpacks the old
                # weights, and not whatever the workspace held.
                for span, place in own if workspace.stream is None else own + theirs:
                    span.pack(span.tensor.weight, place)
                self._collectives.all_gather(memory)
                for span, place in theirs:
                    span.unpack(place, span.tensor.weight)
        workspace.make_trainer_wait()

    def foreign_spans(self, bucket: Bucket) -> list[Span]:
        others = (part for slab in bucket.slabs for part in slab if part is not slab[self._index])
        return [span for part in others for span in part]

    def _all_to_all(self, workspace: _Workspace, sizes: list[int]) -> Tensor:
        mine = sizes[self._index]
        target = workspace.incoming[: self.size * mine]
        self._collectives.all_to_all(target, workspace.outgoing[: sum(sizes)], sizes)
        return target.view(self.size, mine)


def _bytes(spans: list[Span]) -> int:
    return sum(span.size * span.tensor.dtype.itemsize for span in spans)


def _places(spans: list[Span], flat: Tensor) -> list[tuple[Span, Tensor]]:
    """Lays the spans end to end in `flat`."""
    ends = accumulate(span.size for span in spans)
    return [(span, flat[end - span.size : end]) for span, end in zip(spans, ends, strict=True)]
