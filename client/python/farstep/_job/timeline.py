"""Writes what a rank does, and when, in the JSON trace format that Perfetto opens.

With several ranks, each writes its own trace.rank0.json and so on, and a second optimizer writes
trace.2.json. A new run replaces the file. On a GPU, the forward and backward slices are the host's
times, and a backward pass counts from its first gradient.
"""

import itertools
import json
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TextIO

from torch import Tensor

from .. import _native
from .._errors import UsageError, warn

_TRACKS = ("compute", "optimizer", "to the servers", "from the servers")
_in_use: set[Path] = set()


def parse_timeline(path: str | os.PathLike[str] | None) -> Path | None:
    if not isinstance(path, str | os.PathLike | None):
        raise UsageError(f"timeline must be the path of a file, not {path!r}")
    path = path or os.environ.get("FARSTEP_TIMELINE")
    return Path(path).expanduser() if path else None


class Timeline:
    """Does nothing without a path. A file that a kill has cut short lacks only its last bracket,
    which the format allows.
    """

    def __init__(self, path: Path | None, rank: int, ranks: int) -> None:
        self._file: TextIO | None = None
        self._lock = threading.Lock()
        self._rank, self._pid = rank, os.getpid()
        # The wall clock lines ranks up, and the other one never jumps.
        self._clock_offset = time.time() - time.perf_counter()
        self._begun: dict[str, float] = {}
        self._watchers: dict[str, tuple[SimpleQueue[Any], threading.Thread]] = {}
        if path is None:
            return
        if ranks > 1:
            path = path.with_stem(f"{path.stem}.rank{rank}")
        # Each of a process's optimizers has its own.
        others = (path.with_stem(f"{path.stem}.{number}") for number in itertools.count(2))
        self._path = path = next(p for p in itertools.chain([path], others) if p not in _in_use)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("w", buffering=1)
        except OSError as error:
            raise UsageError(f"cannot write the timeline {str(path)!r}: {error.strerror}") from None
        _in_use.add(path)
        self._write("[", ph="M", name="process_name", args={"name": f"rank {rank}"})
        for track in _TRACKS:
            self._write(",", ph="M", name="thread_name", tid=self._id(track), args={"name": track})

    def add(self, track: str, name: str, start: float, end: float, **details: object) -> None:
        """The times are from `time.perf_counter`."""
        if self._file:
            first, last = (round((self._clock_offset + moment) * 1e6) for moment in (start, end))
            place = {"tid": self._id(track), "ts": first, "dur": last - first}
            self._write(",", ph="X", name=name, args=details, **place)

    def begin(self, name: str) -> None:
        self._begun[name] = time.perf_counter()

    def end(self, name: str) -> None:
        if start := self._begun.pop(name, None):
            self.add("compute", name, start, time.perf_counter())

    def waited(self, name: str, start: float, **details: object) -> None:
        """Adds a wait that ends now."""
        if self._file:
            self.add("optimizer", name, start, time.perf_counter(), **details)

    def watch(
        self, track: str, transfer: _native.Transfer, buffers: Any, tensors: list[Tensor]
    ) -> None:
        """Adds the transfer once it has ended, which the trainer itself would notice late."""
        if not self._file or not tensors:
            return
        nbytes = sum(
            region[1] * region[3] * tensor.element_size() if region else tensor.nbytes
            for region, tensor in zip(buffers[2], tensors, strict=True)
        )
        if track not in self._watchers:
            queue: SimpleQueue[Any] = SimpleQueue()
            thread = threading.Thread(target=self._follow, args=(track, queue), daemon=True)
            thread.start()
            self._watchers[track] = queue, thread
        self._watchers[track][0].put((transfer, time.perf_counter(), nbytes))

    def close(self) -> None:
        """Every transfer has ended."""
        if os.getpid() != self._pid:
            return
        while self._watchers:
            queue, thread = self._watchers.popitem()[1]
            queue.put(None)
            thread.join()
        with self._lock, suppress(OSError):
            file, self._file = self._file, None
            if file:
                _in_use.discard(self._path)
                with file:
                    file.write("]\n")

    def _follow(self, track: str, queue: SimpleQueue[Any]) -> None:
        end = 0.0
        for transfer, queued, nbytes in iter(queue.get, None):
            transfer.observe()
            start, end = max(queued, end), time.perf_counter()
            self.add(track, "transfer", start, end, bytes=nbytes)

    def _id(self, track: str) -> int:
        return len(_TRACKS) * self._rank + _TRACKS.index(track) + 1

    def _write(self, lead: str, **event: object) -> None:
        with self._lock:
            if not (file := self._file):
                return
            try:
                file.write(f"{lead}{json.dumps({'pid': self._rank + 1, **event})}\n")
            except OSError as error:
                self._file = None
                with suppress(OSError):
                    file.close()
                warn(f"the timeline ends here, and training goes on: {error.strerror}")
