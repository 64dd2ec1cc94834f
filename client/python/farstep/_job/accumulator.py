"""Where a rank's gradients go: straight to the servers, or into fp32 sums that it pushes once."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch

from .. import _native
from .._errors import UnavailableError, UsageError
from .._settings import Settings
from .._tensors.managed_param import ManagedParam, Span
from .fp16_range import chunks_of
from .job_handle import JobHandle, Piece
from .sums import Rounded, Sums, Term, partition_of

# Sums that are left at the step are rounded, and pushed, about this many elements at a time.
_BATCH = 4 * _native.CHUNK
_POLL_SECONDS, _SLOW_SECONDS = 0.05, 1


class Reader(Protocol):
    """Borrows some gradients until it is done."""

    def done(self) -> bool: ...
    def wait(self) -> None: ...


@dataclass(eq=False, slots=True)
class _Addition:
    future: Future[list[Rounded]]
    nbytes: int
    timeout: float
    on_slow: Callable[[], None]

    def done(self) -> bool:
        return self.future.done()

    def wait(self) -> None:
        start = time.monotonic()
        while not self.future.done() and not wait([self.future], _POLL_SECONDS).done:
            _native.check_interrupt()
            waited = time.monotonic() - start
            if waited > min(_SLOW_SECONDS, self.timeout):
                self.on_slow()
            if waited > self.timeout and not self.future.done():
                raise UnavailableError(
                    f"a gradient has not been added to its sum in {waited:.0f} s; look for a GPU "
                    "that has stalled, or raise timeout="
                )
        self.future.result()


class Accumulator:
    """Except for `close`, its methods need the handle's guard.

    A thread of its own does the arithmetic, so that backward waits only for room in the `window`.
    That thread may not use the job, so the sums that it has rounded leave with the next call here.
    """

    def __init__(self, handle: JobHandle, settings: Settings, tensors: list[ManagedParam]) -> None:
        """`tensors` is the registry's list, which grows."""
        self._handle, self._settings, self._tensors = handle, settings, tensors
        self._aborts = handle.aborts
        self.holding = False  # More passes will come, so gradients are only added to the sums.
        self.window = 0  # The bytes of gradients that may wait to be added, besides the newest.
        self.on_slow: Callable[[], None] = lambda: None  # May raise the cause of a long wait.
        self._sums: Sums | None = None
        self._reserved = 0  # So many of the tensors have memory there.
        self._worker = ThreadPoolExecutor(1, "farstep-sums")  # It starts with its first task.
        self._counts: dict[Span, int] = {}  # The gradients in each sum that is not empty.
        self._additions: deque[_Addition] = deque()
        self._waiting = 0  # Their bytes.
        self._leaving: set[Span] = set()  # A push of the sum may be still to start, or under way.

    def reserve(self, on_host: bool) -> None:
        """Takes the sums' memory, until the job is closed."""
        if not self._reserved:
            self._sums = Sums(on_host, self._settings.pin_memory)
        if self._with_all_tensors().on_host != on_host:
            raise UsageError(
                'an optimizer has one fp32 sum; keep to either accumulate_on="host" or "gpu"'
            )

    def push(self, summed: bool, pieces: list[Piece]) -> Reader:
        """Each piece has exactly its span's elements. Those on a GPU are read after the work that
        its current stream holds now.
        """
        if self._reserved:
            spans = [span for span, _ in pieces]
            self._wait_until_free(spans)
            if self.holding or not self._counts.keys().isdisjoint(spans):
                return self._add([Term(s, g, self._counts.get(s, 0) + 1) for s, g in pieces])
        return self._handle.send(partial(self._handle.job.push, summed), pieces)

    def flush(self) -> None:
        """Starts the push of every sum, also of tensors that the last pass has left out."""
        self.holding = False
        self._forget_if_aborted()
        terms, size = [], 0
        for span, count in list(self._counts.items()):
            terms.append(Term(span, None, count))
            size += span.size
            if size >= _BATCH or len(terms) == len(self._counts):
                self._add(terms)
                terms, size = [], 0
        self.drain()

    def drop(self, tensors: list[ManagedParam]) -> None:
        """Forgets their gradients, here and on the servers."""
        if self._reserved:
            spans = partition_of(tensors)
            self._wait_until_free(spans)
            for span in spans:
                self._counts.pop(span, None)
        self._handle.job.drop_gradients([tensor.id for tensor in tensors])

    def drain(self, window: int | None = None) -> None:
        """As the handle's, for additions. It starts the pushes of the sums that they round."""
        self._forget_if_aborted()
        additions = self._additions
        while additions and (
            window is None or self._waiting - additions[-1].nbytes > window or additions[0].done()
        ):
            if not additions[0].done():
                start = time.perf_counter()
                additions[0].wait()
                self._handle.timeline.waited("wait for the sum", start)
            self._send(additions[0].future.result())
            self._waiting -= additions.popleft().nbytes

    def close(self) -> None:
        """An addition or a push that is under way keeps its memory until it ends."""
        self._worker.shutdown(wait=False, cancel_futures=True)
        self._sums, self._reserved = None, 0
        self._additions.clear()

    def _with_all_tensors(self) -> Sums:
        assert self._sums
        if self._reserved < len(self._tensors):
            self._sums.reserve(self._tensors[self._reserved :])
            self._reserved = len(self._tensors)
        return self._sums

    def _forget_if_aborted(self) -> None:
        """The sums are lost with the gradients on the servers."""
        if self._aborts != self._handle.aborts:
            self._counts, self._waiting = {}, 0
            self._additions.clear()
            self._aborts = self._handle.aborts

    def _wait_until_free(self, spans: Iterable[Span]) -> None:
        """A push reads the sum in place, and a later gradient must not overtake it."""
        self._forget_if_aborted()
        if not self._leaving.isdisjoint(spans):
            self.drain()
            self._handle.drain()
            self._leaving.clear()

    def _add(self, terms: list[Term]) -> _Addition:
        gradients = [term.gradient for term in terms if term.gradient is not None]
        gpus = {gradient.device for gradient in gradients if gradient.is_cuda}
        ready = {gpu: torch.cuda.current_stream(gpu).record_event() for gpu in gpus}
        future = self._worker.submit(self._with_all_tensors().add, terms, ready, not self.holding)
        for span, _, count in terms:
            if self.holding:
                self._counts[span] = count
            else:
                self._counts.pop(span, None)
                self._leaving.add(span)
        nbytes = sum(gradient.nbytes for gradient in gradients)
        addition = _Addition(future, nbytes, self._settings.timeout, self.on_slow)
        self._additions.append(addition)
        self._waiting += nbytes
        self.drain(self.window)
        return addition

    def _send(self, sums: list[Rounded]) -> None:
        handle = self._handle
        kinds: dict[bool, list[Piece]] = {}
        for span, values, repeats in sums:
            kinds.setdefault(span.tensor.summed or bool(repeats), []).append((span, values))
        for summed, pieces in kinds.items():
            handle.send(partial(handle.job.push, summed), pieces)
        for span, values, repeats in sums:
            for start, times in repeats:
                pieces = list(chunks_of(span, values, start))
                for _ in range(times):
                    handle.send(partial(handle.job.push, True), pieces)
                    handle.drain(self.window)
