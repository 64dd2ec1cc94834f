"""The open job: who may use it, and how tensors of any layout get to and from it."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor

from .. import _native
from .._compat.autograd import set_grad_enabled
from .._compat.features import require
from .._compat.interpreter import frame_at
from .._compat.tensors import current_stream_handle, ignoring_subclasses
from .._errors import Error, OutOfMemoryError, UsageError, warn
from .._tensors.boxes import Region
from .._tensors.managed_param import Span
from .call_lock import CallLock
from .timeline import Timeline

# A span, with either all that this rank holds of its tensor or just the span's elements.
Piece: TypeAlias = tuple[Span, Tensor]
# Ids, addresses, regions and GPUs. Tuples by the thousand would keep the garbage collector busy.
Buffers: TypeAlias = tuple[list[int], list[int], list[Region | None], list[tuple[int, int] | None]]
# One of the job's transfers, with its other arguments bound.
Operation: TypeAlias = Callable[[Buffers], _native.Transfer]

_Argument = TypeVar("_Argument")

# What cannot be read in place is copied this many elements at a time.
_SLAB = 16 * _native.CHUNK
_STAGING_BYTES = 32 << 20


@dataclass(eq=False, slots=True)
class _Send:
    transfer: _native.Transfer
    borrowed: list[Tensor]
    nbytes: int


@dataclass(eq=False, slots=True)
class Fetch:
    """A pull or a read. What has to be copied into place travels only when it is awaited."""

    operation: Operation | None  # For `staged`.
    dtype: torch.dtype | None
    transfer: _native.Transfer
    borrowed: list[Tensor]
    staged: list[Piece]
    owner: Tensor | None


class JobHandle:
    """Keeps tensors alive while the client uses their memory. All use is under `guard`."""

    def __init__(self, job: _native.Job, timeline: Timeline) -> None:
        self.timeline = timeline
        self._job: _native.Job | None = job
        self._pid = os.getpid()
        self._lock = CallLock()
        self._closing = False
        self._sends: deque[_Send] = deque()
        self._sending = 0  # Their bytes.
        self._fetches: set[Fetch] = set()
        self._to_unpack: list[tuple[Piece, Piece]] = []
        self._staging_pools: dict[torch.device, bool] = {}  # False for a GPU that cannot have one.
        self.on_abort: Callable[[str], None] | None = None  # Hears the reason.
        self.aborts = 0  # Each one cancels all transfers, and loses the gradients pushed so far.

    @property
    def job(self) -> _native.Job:
        if self._job is None:
            raise UsageError("the optimizer is closed")
        return self._job

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

    @property
    def idle(self) -> bool:
        return self._job is not None and not self.forked and self._lock.free

    def check_usable(self) -> None:
        if self.forked:
            raise UsageError("an optimizer cannot be used in a forked child of its process")
        _ = self.job

    def guard(self) -> AbstractContextManager[None]:
        """Admits one caller. Any exception abandons the step, unless that is already decided."""
        return _native.Context(self._guard(frame_at(1)))

    def guarded(self, action: Callable[[_Argument], None], argument: _Argument) -> None:
        """Calls `action` as under `guard`, but cheaply enough to do so for each tensor."""
        caller, grad_mode = frame_at(1), torch.is_grad_enabled()
        try:
            self._enter(caller)
            if grad_mode:
                set_grad_enabled(False)
            with ignoring_subclasses():
                action(argument)
        except BaseException as error:
            self._fail(caller, error)
            raise
        finally:
            if grad_mode:
                set_grad_enabled(True)
            self._leave(caller)

    def _guard(self, caller: FrameType) -> Generator[None, None, None]:
        grad_mode = torch.is_grad_enabled()
        try:
            self._enter(caller)
            # torch.no_grad() can be interrupted in a way that leaves it on.
            set_grad_enabled(False)
            # Parameters whose weights are on their way would otherwise call back in.
            with ignoring_subclasses():
                yield
        except BaseException as error:
            self._fail(caller, error)
            raise
        finally:
            set_grad_enabled(grad_mode)
            self._leave(caller)

    def _enter(self, caller: FrameType) -> None:
        if self._job is None or os.getpid() != self._pid:
            self.check_usable()
        while not self._lock.enter(caller):
            if not self._lock.abandoned:
                raise UsageError(
                    "the optimizer is in use by another thread, or by an interrupted call"
                )
            self._abort(KeyboardInterrupt())
            self._lock.leave()

    def _fail(self, caller: FrameType, error: BaseException) -> None:
        if self._lock.caller is caller and self._job is not None:
            self._abort(error)

    def _leave(self, caller: FrameType) -> None:
        if self._lock.caller is caller:
            self._lock.leave()
            if self._closing:
                self.close()

    def _abort(self, error: BaseException) -> None:
        reason = str(error) if isinstance(error, Error) else repr(error)
        reason = reason.encode(errors="replace").decode()
        try:
            self.job.abort(reason)
        finally:  # A stalled server makes that slow enough for a second Ctrl-C.
            self.aborts += 1
            self._forget_transfers()
            if self.on_abort:
                self.on_abort(reason)
            with torch.no_grad(), ignoring_subclasses():
                self._unpack_received()

    def _forget_transfers(self) -> None:
        self._sending = 0
        self._sends.clear()
        self._fetches.clear()

    def close(self, delete: bool = False) -> None:
        """If a call is under way, the job closes when that ends."""
        self._closing = True
        if self.idle:
            job, self._job = self.job, None
            try:
                job.close(delete)
            finally:
                self._forget_transfers()
                self.timeline.close()

    def reserve(self, devices: Iterable[torch.device]) -> None:
        """Gives each NVIDIA GPU its staging pool. Other devices' tensors are copied by PyTorch."""
        for device in dict.fromkeys(devices):
            if device.type != "cuda" or torch.version.hip or device in self._staging_pools:
                continue
            require("GPUs")
            try:
                reserve_staging_pool(self.job, device.index)
                self._staging_pools[device] = True
            except UsageError as error:
                self._staging_pools[device] = False
                warn(f"{error}. Its tensors will take a slower path that blocks the trainer")

    def has_staging_pool(self, device: torch.device) -> bool:
        return self._staging_pools.get(device, False)

    def send(
        self, operation: Operation, pieces: Iterable[Piece], dtype: torch.dtype | None = None
    ) -> _native.Transfer:
        """Returns the transfer of the pieces that are read in place.

        They travel as `dtype`, or else as their parameters' own. Those on a GPU are read after the
        work that its current stream holds now.
        """
        buffers, direct, staged = self._sort(pieces, dtype)
        for slab in _slabs(staged) if staged else ():
            self.send(operation, _pack(slab, dtype), dtype)
            self.drain(_STAGING_BYTES)
        transfer = operation(buffers)
        nbytes = sum([tensor.nbytes for tensor in direct])
        self._sending += nbytes
        self._sends.append(_Send(transfer, direct, nbytes))
        if isinstance(operation, partial):  # Not the search for edits, which sends only those.
            self.timeline.watch("to the servers", transfer, buffers, direct)
        return transfer

    def drain(self, window: int | None = None) -> None:
        """Waits for all sends, or until those before the newest come to at most `window` bytes."""
        sends = self._sends
        while sends and (
            window is None or self._sending - sends[-1].nbytes > window or sends[0].transfer.done()
        ):
            sends[0].transfer.wait()
            self._sending -= sends.popleft().nbytes

    def fetch(
        self,
        operation: Operation,
        pieces: Iterable[Piece],
        dtype: torch.dtype | None = None,
        owner: Tensor | None = None,
    ) -> Fetch:
        """`owner` holds the memory, if the pieces' tensors may be given other memory meanwhile."""
        buffers, direct, staged = self._sort(pieces, dtype)
        fetch = Fetch(operation, dtype, operation(buffers), direct, staged, owner)
        self._fetches.add(fetch)
        self.timeline.watch("from the servers", fetch.transfer, buffers, direct)
        return fetch

    def offer_weights(self, pieces: Iterable[Piece]) -> None:
        """Lets an embedded server update these in place. They must be fetched after the commit,
        under the same guard.
        """
        self.job.offer_weights(self._sort(pieces, None)[0])

    def track(self, transfer: _native.Transfer, target: Tensor) -> Fetch:
        """For a read that the caller has started, into memory that is no managed tensor's."""
        fetch = Fetch(None, None, transfer, [target], [], None)
        self._fetches.add(fetch)
        return fetch

    def finish(self, fetch: Fetch) -> None:
        if fetch not in self._fetches:
            return
        for slab in _slabs(fetch.staged) if fetch.staged else ():
            assert fetch.operation
            # Filled first, so that a guard sees edits, and a pull that fails writes nothing false.
            copies = _pack(slab, fetch.dtype)
            self._to_unpack = list(zip(copies, slab, strict=True))
            fetch.operation(self._sort(copies, fetch.dtype)[0]).wait()
            self._unpack_received()
        fetch.transfer.wait()
        self._fetches.remove(fetch)
        fetch.borrowed, fetch.staged, fetch.owner = [], [], None

    def _unpack_received(self) -> None:
        # The client has noted these as the model's weights, so even Ctrl-C must not lose them.
        for (span, flat), (_, target) in self._to_unpack:
            span.unpack(flat, target)
        self._to_unpack = []

    def _sort(
        self, pieces: Iterable[Piece], dtype: torch.dtype | None
    ) -> tuple[Buffers, list[Tensor], list[Piece]]:
        """Returns the buffers and tensors of the pieces that can be used in place, and the rest."""
        gpus = {}
        for device, reserved in self._staging_pools.items():
            if reserved:
                gpus[device] = current_stream(device)
        buffers: Buffers = [], [], [], []
        ids, addresses, regions, places = buffers
        direct, staged = [], []
        for span, tensor in pieces:
            managed, elements = span.tensor, tensor.numel()
            if elements != span.size and elements != managed.size:
                raise UsageError(f"tensor {managed.name!r} has changed its size")
            gpu = gpus.get(tensor.device) if gpus else None
            dense = tensor.dtype is (dtype or managed.dtype) and tensor.is_contiguous()
            if dense and (gpu or tensor.is_cpu):
                address = tensor.data_ptr()
                if elements != span.size and address:  # Null stays null, for the client to refuse.
                    address += span.start * tensor.element_size()
                ids.append(managed.id)
                addresses.append(address)
                regions.append(span.region)
                places.append(gpu)
                direct.append(tensor)
            else:
                staged.append((span, tensor))
        return buffers, direct, staged


def reserve_staging_pool(client: _native.Job | _native.Reader, index: int) -> None:
    try:
        client.reserve_gpu(index)
    except OutOfMemoryError:
        # The staging pool comes from the driver, which counts PyTorch's cache as used.
        torch.cuda.empty_cache()
        client.reserve_gpu(index)


def current_stream(gpu: torch.device) -> tuple[int, int]:
    """The GPU's index and its stream's handle. Far cheaper than `torch.cuda.current_stream`."""
    return gpu.index, current_stream_handle(gpu.index)


def _slabs(pieces: list[Piece]) -> Iterator[list[Piece]]:
    slab: list[Piece] = []
    elements = 0
    for span, tensor in pieces:
        alone = span.start > 0 and tensor.numel() == span.size
        for part in [span] if alone else span.cut(_SLAB):
            slab.append((part, tensor))
            elements += part.size
            if elements >= _SLAB:
                yield slab
                slab, elements = [], 0
    if slab:
        yield slab


def _pack(slab: list[Piece], dtype: torch.dtype | None) -> list[Piece]:
    copies = []
    for span, tensor in slab:
        flat = torch.empty(span.size, dtype=dtype or span.tensor.dtype, device="cpu")
        span.pack(tensor, flat)
        copies.append((span, flat))
    return copies
