"""Admits one caller at a time, and cannot be left locked by Ctrl-C."""

import threading
from types import FrameType

from .._compat.autograd import in_backward
from .._compat.interpreter import is_on_stack, ownership_test


class CallLock:
    """KeyboardInterrupt can land between any two calls, so a caller may never leave.

    Each is therefore known by its frame, and is gone once that is off its thread's stack.
    """

    def __init__(self) -> None:
        # Unlike a Lock, it records its owner in the same step that takes it.
        self._lock = threading.RLock()
        self._is_ours = ownership_test(self._lock)
        self.caller: FrameType | None = None

    @property
    def abandoned(self) -> bool:
        """Whether this thread entered in a call that is over."""
        return self._is_ours() and not is_on_stack(self.caller)

    @property
    def free(self) -> bool:
        return self.caller is None or self.abandoned

    def enter(self, caller: FrameType) -> bool:
        """Returns whether the caller was admitted."""
        lock = self._lock
        # Backward has a thread for each device, and those take turns.
        if self._is_ours() or not (lock.acquire(False) or (in_backward() and lock.acquire())):
            return False
        self.caller = caller
        return True

    def leave(self) -> None:
        self.caller = None
        self._lock.release()
