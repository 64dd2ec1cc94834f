"""Keeps parameters whose class has been changed away from torch.compile."""

from collections.abc import Callable

from torch._dynamo import callback_handler
from torch._dynamo.utils import guard_failures

from .._compat import intercept


class CompilerWatch:
    """Calls `before` and `after` around each compilation, which cannot trace such a class."""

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
        if self._on_start in callback_handler.start_callbacks:
            callback_handler.remove_start_callback(self._on_start)
            callback_handler.remove_end_callback(self._on_end)

    def _register(self) -> None:
        # torch.compiler.reset() forgets both the callbacks and the failures.
        if self._on_start not in callback_handler.start_callbacks:
            callback_handler.register_start_callback(self._on_start)
            callback_handler.register_end_callback(self._on_end)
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
    reasons = (str(reason) for failures in guard_failures.values() for reason in failures)
    return sum(intercept.__name__ in reason for reason in reasons)
