"""torch.compile: which modules it has taken, and when it is at work."""

from collections.abc import Callable

import torch
import torch._dynamo
from torch import nn

from . import intercept
from .features import bind

_callbacks = bind("torch._dynamo:callback_handler")
_guard_failures = bind("torch._dynamo.utils:guard_failures")


def is_compile_wrapper(module: nn.Module) -> bool:
    """Whether it is what torch.compile returns, with the original as its only child."""
    return isinstance(module, torch._dynamo.OptimizedModule)


def is_compiled(module: nn.Module) -> bool:
    """By a wrapper, in place, or as a script."""
    return is_compile_wrapper(module) or compiled_entry(module) is not None


def compiled_entry(module: nn.Module) -> str | None:
    """The attribute by which a call enters the module's compiled code, before any hook runs."""
    if module._compiled_call_impl is not None:
        return "_compiled_call_impl"
    return "_call_impl" if isinstance(module, torch.jit.ScriptModule) else None


class CompilerWatch:
    """Calls `before` and `after` around each compilation, which cannot trace a parameter
    whose class intercepts.
    """

    def __init__(self, before: Callable[[], None], after: Callable[[], None]) -> None:
        self._before, self._after = before, after
        self._failures = 0
        self._compiled = self._tripped = False
        self._register()

    def poll(self) -> tuple[bool, bool]:
        """Since the last call: whether code was compiled, and whether the class was the cause."""
        self._register()
        news, self._compiled, self._tripped = (self._compiled, self._tripped), False, False
        return news

    def close(self) -> None:
        if self._on_start in _callbacks.start_callbacks:
            _callbacks.remove_start_callback(self._on_start)
            _callbacks.remove_end_callback(self._on_end)

    def _register(self) -> None:
        # torch.compiler.reset() forgets both the callbacks and the failures.
        if self._on_start not in _callbacks.start_callbacks:
            _callbacks.register_start_callback(self._on_start)
            _callbacks.register_end_callback(self._on_end)
            self._failures, self._compiled = _count_failures(), True

    def _on_start(self, *_: object) -> None:
        before, self._failures = self._failures, _count_failures()
        self._compiled = True
        self._tripped |= self._failures > before
        self._before()

    def _on_end(self, *_: object) -> None:
        self._after()


def _count_failures() -> int:
    """Of the guards of compiled code, those that have met such a class."""
    reasons = (str(reason) for failures in _guard_failures.values() for reason in failures)
    return sum(intercept.__name__ in reason for reason in reasons)
