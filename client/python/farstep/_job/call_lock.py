"""Admits one caller at a time, and cannot be left shut by Ctrl-C."""

import sys
import threading
import traceback
from types import FrameType
from typing import Any

import torch


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


class CallLock:
    """KeyboardInterrupt can land between any two calls, so a caller may never leave.

    Each is therefore known by its frame, and is gone once that is off its thread's stack.
    """

    def __init__(self) -> None:
        # Unlike a Lock, it records its owner in the same step that takes it.
        self._lock: Any = threading.RLock()
        self.caller: FrameType | None = None

    @property
    def abandoned(self) -> bool:
        """Whether this thread entered in a call that is over."""
        if not self._lock._is_owned():
            return False
        return not any(frame is self.caller for frame, _ in traceback.walk_stack(sys._getframe()))

    @property
    def free(self) -> bool:
        return self.caller is None or self.abandoned

    def enter(self, caller: FrameType) -> bool:
        """Returns whether the caller was admitted."""
        lock = self._lock
        # Backward has a thread for each device, and those take turns.
        if lock._is_owned() or not (lock.acquire(False) or (in_backward() and lock.acquire())):
            return False
        self.caller = caller
        return True

    def leave(self) -> None:
        self.caller = None
        self._lock.release()
