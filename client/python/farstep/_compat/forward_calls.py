"""Follows which modules are in their forward, even if Ctrl-C skips the hooks that end one."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import FrameType

from torch import nn

from .._gates import Hook
from .autograd import in_backward
from .features import bind
from .interpreter import is_on_stack

# A generator that yields once. What follows the `yield` runs when the forward has ended.
Around = Callable[[nn.Module], Iterator[None]]

_MODULE_CALL = bind("torch.nn:Module._call_impl").__code__


class Calls:
    """Each call is known by its frame, and is over once that is off the stack."""

    def __init__(self) -> None:
        self._open: list[tuple[nn.Module, FrameType | None, Iterator[None]]] = []

    def wrap(self, module: nn.Module, around: Around, undo: ExitStack) -> None:
        def before(_: nn.Module) -> None:
            self.end_interrupted()
            frame: FrameType | None = sys._getframe()
            while frame and frame.f_code is not _MODULE_CALL:
                frame = frame.f_back
            steps = around(module)
            self._open += [(module, frame, steps)]
            next(steps)

        def after(_: nn.Module) -> None:
            if self._open and self._open[-1][0] is module:
                self._end_innermost()

        undo.enter_context(module.register_forward_pre_hook(Hook(before)))
        undo.enter_context(module.register_forward_hook(Hook(after), always_call=True))

    def end_interrupted(self) -> None:
        while self._open and (caller := self._open[-1][1]):
            # Backward may run on a thread of its own, within another thread's forward.
            if is_on_stack(caller) or in_backward():
                return
            self._end_innermost()

    def end_all(self) -> None:
        while self._open:
            self._end_innermost()

    def _end_innermost(self) -> None:
        for _ in self._open[-1][2]:
            pass
        del self._open[-1]
