"""The native reader, which admits one call at a time, and its end."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

from .. import _native
from .._errors import UsageError
from .._job.connect import claim_grpc

_T = TypeVar("_T")
_EXIT_SECONDS = 2


class Connection:
    """`release` and `close` never wait for a call, which may be stalled, or be the very one that a
    signal or the garbage collector has interrupted. That call does their work when it ends.
    """

    def __init__(self, options: _native.ReaderOptions) -> None:
        claim_grpc()
        self._native: _native.Reader | None = _native.Reader(options)
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._holder: int | None = None  # The thread that has the lock.
        self._released: list[int] = []
        self._closing = False
        _open.add(self)

    def call(self, action: Callable[[_native.Reader], _T]) -> _T:
        if os.getpid() != self._pid:
            raise UsageError("a reader cannot be used in a forked child of its process")
        if self._holder == threading.get_ident():
            raise UsageError("a reader cannot be used by a signal handler that has interrupted it")
        try:
            with self._lock:
                if self._closing or self._native is None:
                    raise UsageError("the reader is closed")
                try:
                    self._holder = threading.get_ident()
                    return action(self._native)
                finally:
                    self._holder = None
        finally:
            self._clean_up()

    def release(self, lease: int) -> None:
        self._released.append(lease)
        self._clean_up()

    def close(self) -> None:
        self._closing = True
        self._clean_up()

    def _clean_up(self) -> None:
        while (self._released or self._closing) and self._native is not None:
            if os.getpid() != self._pid or self._lock.locked():
                return
            with self._lock:
                if self._native and self._closing:
                    native, self._native = self._native, None
                    native.close()
                elif self._native and self._released:
                    self._native.release(self._released.pop())

    def close_at_exit(self) -> None:
        """Lets a daemon thread leave the client first, since Python would end it in there."""
        self._closing = True
        if os.getpid() == self._pid and self._lock.acquire(timeout=_EXIT_SECONDS):
            self._lock.release()
        self._clean_up()


_open: weakref.WeakSet[Connection] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for connection in list(_open):
        connection.close_at_exit()
