"""Replicas on one node: each pushes and pulls only its partition of their plain tensors."""

import time
import traceback
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

from . import _native
from ._channel import Channel
from ._errors import AbortedError, UnavailableError
from ._ranks import GRACE_SECONDS, Ranks, name_ranks
from ._tracked import Span, Tracked

# One collective gives each rank about this many bytes, and at most one chunk more.
_PART = 4 << 20
_SLOT = _PART + 4 * _native.CHUNK


@dataclass(eq=False)
class Bucket:
    """Tensors of one dtype and device that are reduced, and gathered, together."""

    tensors: list[Tracked] = field(default_factory=list)
    nbytes: int = 0
    # For each collective, each rank's spans.
    slabs: list[list[list[Span]]] = field(default_factory=list)


class _Workspace:
    """All the memory that the collectives on one device need, taken before the first batch is."""

    def __init__(self, device: torch.device, ranks: int, window: int) -> None:
        def reserve(size: int) -> Tensor:
            return torch.empty(size, dtype=torch.uint8, device=device)

        self.stream: torch.cuda.Stream | None = None  # The last to use it.
        self.outgoing, self.incoming = reserve(ranks * _SLOT), reserve(ranks * _SLOT)
        self.total = reserve(2 * _SLOT).view(torch.float32)
        # Reduced partitions, each with the push that last read it.
        self.ring: deque[tuple[Tensor, _native.Transfer | None]] = deque(
            (reserve(_SLOT), None) for _ in range(max(2, window // _SLOT))
        )


class Node:
    """The neighbours must make the same calls in the same order."""

    def __init__(self, ranks: Ranks, channel: Channel) -> None:
        self._ranks, self._channel = ranks, channel
        self.size, self._index = len(ranks.neighbours), ranks.neighbours.index(ranks.me)
        # A power of two keeps the sum within fp16's range at no cost in precision.
        self._divisor = 1 << (ranks.widest_node - 1).bit_length()
        self._groups: dict[str, dist.ProcessGroup] = {}
        self._workspaces: dict[torch.device, _Workspace] = {}
        self._window = 32 << 20
        self.buckets: list[Bucket] = []  # In the order in which forward needs them.
        self.bucket_of: dict[Tracked, Bucket] = {}
        channel.on_abort = partial(_leave, ranks, self._groups)

    def append(self, tensors: list[Tracked]) -> None:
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

    def rearrange(self, tensors: list[Tracked], window: int) -> None:
        """Buckets the same tensors in a new order, with room for `window` bytes of pushes."""
        tensors = [tensor for tensor in tensors if tensor in self.bucket_of]
        order = [f"{tensor.name!r} at place {place}" for place, tensor in enumerate(tensors)]
        self._ranks.agree("order its tensors", order, "replicas must have the same model")
        self.buckets, self._window = [], window
        self._workspaces.clear()
        self.append(tensors)

    def close(self) -> None:
        for device in self._workspaces:
            # Dropping NCCL's group would cut off a gather that is still running.
            if device.type == "cuda" and device.type in self._groups:
                torch.cuda.synchronize(device)
        self._groups.clear()
        self._workspaces.clear()

    def _reserve(self, device: torch.device) -> None:
        workspace = self._workspaces[device] = _Workspace(device, self.size, self._window)
        self.follow(device)
        # NCCL takes its own buffers at the first use of each kind of collective.
        self._all_to_all(workspace, [16] * self.size)
        self._all_gather(workspace, 16)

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

    def open_round(self, wanted: Iterable[Tracked], more: bool) -> tuple[list[Bucket], bool]:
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
        notes = torch.tensor(numbers, device="cpu")
        with self._naming_the_missing():
            self._group(notes.device, lane).allreduce(notes, dist.ReduceOp.MAX).wait()
        return notes.tolist()

    def share_of(self, nbytes: int) -> tuple[int, int]:
        return nbytes // self.size * self._index, nbytes // self.size * (self._index + 1)

    def gather_shares(self, memory: Tensor) -> None:
        """Fills bytes of which each neighbour has its share, in place."""
        self.follow(memory.device)
        start, stop = self.share_of(len(memory))
        with self._naming_the_missing():
            self._group(memory.device)._allgather_base(memory, memory[start:stop]).wait()

    def follow(self, device: torch.device) -> None:
        """Orders the current stream after those of earlier calls, reductions and gathers."""
        if device.type == "cuda" and (workspace := self._workspaces.get(device)):
            current = torch.cuda.current_stream(device)
            if workspace.stream is not None and workspace.stream != current:
                current.wait_stream(workspace.stream)
            workspace.stream = current

    def reduce(self, bucket: Bucket, gradients: Mapping[Tracked, Tensor]) -> None:
        """Reduce-scatters, and pushes this rank's part. A missing gradient counts as zero.

        The ranks exchange parts and each adds its own in fp32, in rank order. A library's
        reduce-scatter would round at every hop, in an order that depends on the bucket.
        """
        first = bucket.tensors[0]
        workspace = self._workspaces[first.device]
        push = partial(self._channel.job.push, first.summed)
        self.follow(first.device)
        for tensor in bucket.tensors:
            if workspace.stream is not None and tensor in gradients:
                gradients[tensor].record_stream(workspace.stream)
        for slab in bucket.slabs:
            spans = [span for part in slab for span in part]
            for span, place in _places(spans, workspace.outgoing.view(first.dtype)):
                if span.tensor in gradients:
                    span.pack(gradients[span.tensor], place)
                else:
                    place.zero_()
            sizes = [_bytes(part) for part in slab]
            rows = self._all_to_all(workspace, sizes)
            if sizes[self._index] == 0:
                continue
            rows = rows.view(first.dtype)
            total = workspace.total[: rows.shape[1]].copy_(rows[0])
            for row in rows[1:]:
                total.add_(row)
            slot, reader = workspace.ring[0]
            if reader:
                reader.wait()
            reduced = slot.view(first.dtype)[: len(total)].copy_(total.div_(self._divisor))
            workspace.ring[0] = slot, self._channel.send(push, _places(slab[self._index], reduced))
            workspace.ring.rotate(-1)

    def gather(self, bucket: Bucket, wanted: Container[Tracked]) -> None:
        """Gives the others this rank's part, and takes theirs of the wanted tensors."""
        first = bucket.tensors[0]
        workspace = self._workspaces[first.device]
        self.follow(first.device)
        for slab in bucket.slabs:
            for span, place in _places(slab[self._index], workspace.outgoing.view(first.dtype)):
                span.pack(span.tensor.weight, place)
            rows = self._all_gather(workspace, max(4, *map(_bytes, slab))).view(first.dtype)
            for index, part in enumerate(slab):
                for span, place in _places(part, rows[index]):
                    if index != self._index and span.tensor in wanted:
                        span.unpack(place, span.tensor.weight)

    def foreign_spans(self, bucket: Bucket) -> list[Span]:
        others = (part for slab in bucket.slabs for part in slab if part is not slab[self._index])
        return [span for part in others for span in part]

    def _all_to_all(self, workspace: _Workspace, sizes: list[int]) -> Tensor:
        mine = sizes[self._index]
        received = [mine] * self.size
        source, target = workspace.outgoing[: sum(sizes)], workspace.incoming[: self.size * mine]
        with self._naming_the_missing():
            self._group(source.device).alltoall_base(target, source, received, sizes).wait()
        return target.view(self.size, mine)

    def _all_gather(self, workspace: _Workspace, size: int) -> Tensor:
        source, target = workspace.outgoing[:size], workspace.incoming[: self.size * size]
        with self._naming_the_missing():
            self._group(source.device)._allgather_base(target, source).wait()
        return target.view(self.size, size)

    def _group(self, device: torch.device, lane: str = "") -> dist.ProcessGroup:
        """Made by hand: new_group needs every rank of the world, also those outside the job.

        Call its methods. torch.distributed's functions cannot report an error of such a group.
        """
        name = device.type + lane
        if name not in self._groups:
            ranks = self._ranks
            store = dist.PrefixStore(f"node/{ranks.neighbours[0]}/{name}", ranks.store)
            group = dist.ProcessGroup(store, self._index, self.size)
            timeout = timedelta(seconds=ranks.timeout)
            backend: torch._C._distributed_c10d.Backend
            if device.type == "cuda" and dist.get_backend() != "gloo":
                options = dist.ProcessGroupNCCL.Options()
                # Its watchdog ends the process, so the waits that can name a rank must end first.
                options._timeout = 3 * timeout
                kind = dist.ProcessGroup.BackendType.NCCL
                backend = dist.ProcessGroupNCCL(store, self._index, self.size, options)
            else:
                kind = dist.ProcessGroup.BackendType.GLOO
                backend = dist.ProcessGroupGloo(store, self._index, self.size, timeout)
            group._set_default_backend(kind)
            group._register_backend(torch.device(device.type), kind, backend)
            self._groups[name] = group
        return self._groups[name]

    @contextmanager
    def _naming_the_missing(self) -> Iterator[None]:
        """A failed collective does not say whose fault it was, so the survivors call the roll."""
        start = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            # Neighbours that wait for this rank would otherwise miss the roll call.
            traceback.clear_frames(error.__traceback__)
            self._groups.clear()
            missing = self._missing(start + self._ranks.timeout)
            if not missing:
                raise
            raise UnavailableError(
                f"{name_ranks(missing)} died, or did not come to exchange gradients and weights "
                f"within {self._ranks.timeout:g} s; look there for the first error. With "
                "overlap(), a node's ranks must run their training passes together"
            ) from error

    def _missing(self, deadline: float) -> list[int]:
        ranks = self._ranks
        missing = [rank for rank in ranks.neighbours if rank != ranks.me]
        try:
            for missing, waited in ranks.call_the_roll("survivors", ranks.neighbours):
                for rank in missing:
                    if ranks.store.check([f"reason/{rank}"]):
                        reason = ranks.store.get(f"reason/{rank}").decode()
                        raise AbortedError(f"rank {rank} has left the job: {reason}") from None
                # While several are missing, some may only be slow to reach the collective.
                if waited > GRACE_SECONDS and (len(missing) == 1 or time.monotonic() > deadline):
                    return missing
        except dist.DistError:
            return [0] if 0 in missing else missing  # Rank 0 may have hosted the store.
        return []


def _leave(ranks: Ranks, groups: dict[str, dist.ProcessGroup], reason: str) -> None:
    """Over Gloo, dropping the groups ends the wait of any neighbour that is in a collective."""
    if groups:
        with suppress(dist.DistError):
            ranks.store.set(f"reason/{ranks.me}", reason)
        groups.clear()


def _bytes(spans: list[Span]) -> int:
    return sum(span.size * span.tensor.dtype.itemsize for span in spans)


def _places(spans: list[Span], flat: Tensor) -> list[tuple[Span, Tensor]]:
    """Lays the spans end to end in `flat`."""
    ends = accumulate(span.size for span in spans)
    return [(span, flat[end - span.size : end]) for span, end in zip(spans, ends, strict=True)]
