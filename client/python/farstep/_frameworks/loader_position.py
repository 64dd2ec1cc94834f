"""Where one of Accelerate's data loaders stands, and how it gets back there."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import skip_first_batches

from .._compat.interpreter import set_class
from .order import order_of, set_order

_batches = itertools.count(1)

# The "epoch", or None if that is unknown; the "batches" of it that have been taken; its "order";
# and the loader's "iteration".
Place = dict[str, Any]


@dataclass
class _Loop:
    place: Place
    unstepped: Place | None = None  # Before the first batch since the last step.
    at_end: bool = False
    left: bool = False


class LoaderPosition:
    """An epoch is a loop over the loader that trains. One that only looks or evaluates is none."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._loop: _Loop | None = None  # That gave the latest batch.
        self._training: _Loop | None = None
        self._first_epoch: int | None = 0
        self.latest = 0  # Orders the loaders by their last batch.
        self.window: Place | None = None  # Before the first batch of the coming step.
        self.due: Place | None = None  # Where the next epoch starts.
        self.follow(loader, skipped=0)

    def follow(self, loader: Any, skipped: int) -> None:
        """`loader` is the prepared one, or a copy that skips so many batches."""
        plain = type(loader)

        def iterate(this: Any) -> Iterator[Any]:
            return self._iterate(lambda: plain.__iter__(this), skipped)

        set_class(loader, type(plain.__name__, (plain,), {"__iter__": iterate}))

    @property
    def has_trained(self) -> bool:
        return self._training is not None

    def note_backward(self, even_if_over: bool = False) -> None:
        """A loop that takes a step's batches first has ended by the time of its last step."""
        if self._loop and (not self._loop.left or (even_if_over and self._loop.unstepped)):
            self._training, self.due = self._loop, None
        if self._training and (even_if_over or not self._training.left):
            self.window = self.window or self._training.unstepped

    def note_step(self) -> None:
        self.window = self.due = None
        for loop in filter(None, (self._loop, self._training)):
            loop.unstepped = None

    def rewind(self, epoch: int | None) -> None:
        """`epoch` is that of the next loop, even if it finds its own place."""
        self._first_epoch = epoch
        self._loop = self._training = self.window = self.due = None

    @property
    def next_step(self) -> Place | None:
        """Where the data of the coming step begins. None if the loader has trained nothing."""
        loop = self._training
        if loop is None or self.window:
            return self.window or self.due
        if not loop.left and (loop.unstepped or not loop.at_end):
            return loop.unstepped or dict(loop.place)
        return {
            "epoch": self._next_epoch(),
            "iteration": self._loader.iteration if loop.left else loop.place["iteration"] + 1,
            "batches": 0,
            "order": order_of([self._loader], shared=False),
        }

    def _next_epoch(self) -> int | None:
        if self._training is None:
            return self._first_epoch
        epoch: int | None = self._training.place["epoch"]
        return None if epoch is None else epoch + 1

    def _iterate(self, start: Callable[[], Iterator[Any]], skipped: int) -> Iterator[Any]:
        loader, due = self._loader, self.due if torch.is_grad_enabled() else None
        now = torch.get_rng_state()
        if due:
            loader.set_epoch(due["iteration"])
            set_order([loader], due["order"])
            if not skipped and (skipped := due["batches"]):
                start = skip_first_batches(loader, skipped).__iter__
        place = {
            "epoch": due["epoch"] if due else self._next_epoch(),
            "iteration": loader.iteration,
        }
        loop = _Loop({**place, "batches": skipped, "order": order_of([loader])})
        try:
            for batch in start():
                if due and "torch" in due["order"] and loop.place["batches"] == skipped:
                    torch.set_rng_state(now)  # The order has been drawn.
                loop.unstepped = loop.unstepped or dict(loop.place)
                loop.place["batches"] += 1
                self._loop, self.latest = loop, next(_batches)
                loop.at_end = loader.gradient_state.end_of_dataloader
                yield batch
            loader.iteration = max(loader.iteration, place["iteration"] + 1)
        finally:
            loop.left = True
