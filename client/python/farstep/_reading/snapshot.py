"""One step's weights, as a stream of tensors."""

import weakref
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from .._errors import UsageError
from .connection import Connection
from .lease import Lease, Part, batches, buffers_of
from .selection import chosen


@dataclass(frozen=True)
class Form:
    """How a snapshot gives its tensors."""

    average: bool
    dtype: torch.dtype | None
    device: torch.device
    destination: torch.device  # Where the client puts them.


class Snapshot:
    """The weights of exactly one step. Iterating over it fetches (name, tensor) pairs, which are
    the caller's to keep. Use it in a `with` block.

    step: The number of steps that its weights have taken.
    id: Names the content. After a job has gone back to a checkpoint, a step can have another.
    shapes: Those of the tensors that it gives, by name.

    Notes:

    It fetches ahead, and so holds two batches of 64 MiB, or of one larger tensor each. Once it has
    fetched nothing for 60 seconds, the servers no longer count it as being read.
    """

    def __init__(self, connection: Connection, lease: Lease, parts: list[Part], form: Form) -> None:
        self._release = weakref.finalize(self, connection.release, lease.number)
        self._release.atexit = False
        self._connection, self._lease, self._form = connection, lease.number, form
        self._parts = {part.name: part for part in parts}
        self.step, self.id = lease.step, lease.id
        self.shapes = {part.name: part.shape for part in parts}

    def __iter__(self) -> Generator[tuple[str, Tensor], None, None]:
        return self.read(self._parts)

    def read(self, names: Iterable[str]) -> Generator[tuple[str, Tensor], None, None]:
        """Iterates over only these, in this order."""
        self._check_open()
        return self._stream(chosen(self._parts, names))

    def _stream(self, parts: list[Part]) -> Generator[tuple[str, Tensor], None, None]:
        fetcher = ThreadPoolExecutor(1, "farstep-snapshot")
        try:
            fetches = (self._fetch(fetcher, batch) for batch in batches(parts))
            under_way = deque(islice(fetches, 2))
            while under_way:
                arrived = under_way.popleft().result()
                while arrived:
                    self._check_open()
                    name, tensor = arrived.popleft()
                    yield name, tensor.to(self._form.device, self._form.dtype)
                    del tensor
                under_way.extend(islice(fetches, 1))
        finally:
            fetcher.shutdown(wait=False, cancel_futures=True)

    def _fetch(
        self, fetcher: ThreadPoolExecutor, batch: list[Part]
    ) -> Future[deque[tuple[str, Tensor]]]:
        # On the caller's thread, so that a GPU's memory belongs to the caller's stream.
        tensors = [part.empty(self._form.destination) for part in batch]
        arguments = self._lease, self._form.average, False, buffers_of(batch, tensors)

        def receive() -> deque[tuple[str, Tensor]]:
            self._connection.call(lambda native: native.read(*arguments))
            return deque(zip((part.name for part in batch), tensors, strict=True))

        return fetcher.submit(receive)

    def _check_open(self) -> None:
        if not self._release.alive:
            raise UsageError("the snapshot is closed; read it within its `with` block")

    def close(self) -> None:
        """Lets the servers replace this version. Garbage collection does so too."""
        self._release()

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
