"""Where one of Accelerate's data loaders stands, and how it gets back there."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import skip_first_batches

from .order import order_of, set_order

# "epoch", the "batches" of it that have been taken, its "order", and the loader's "iteration".
Place = dict[str, Any]


@dataclass
class _Loop:
    place: Place
    unstepped: Place | None = None  # Before the first batch since the last step.
    at_end: bool = False
    left: bool = False


class Cursor:
    """An epoch is a loop over the loader that trains. One that only looks or evaluates is none."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._loop: _Loop | None = None  # That gave the latest batch.
        self._training: _Loop | None = None
        self.window: Place | None = None  # Before the first batch of the coming step.
        self.due: Place | None = None  # Where the next epoch starts.
        self.follow(loader, skipped=0)

    def follow(self, loader: Any, skipped: int) -> None:
        """`loader` is the prepared one, or a copy that skips so many batches."""
        plain = type(loader)

        def iterate(this: Any) -> Iterator[Any]:
            return self._iterate(lambda: plain.__iter__(this), skipped)

        followed = type(plain.__name__, (plain,), {"__iter__": iterate})
        # A prepared loader hides its class behind a property.
        vars(object)["__class__"].__set__(loader, followed)

    def note_backward(self) -> None:
        if self._loop and not self._loop.left:
            self._training, self.due = self._loop, None
        if self._training and not self._training.left:
            self.window = self.window or self._training.unstepped

    def note_step(self) -> None:
        self.window = self.due = None
        if self._training:
            self._training.unstepped = None

    def rewind(self) -> None:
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
            "epoch": loop.place["epoch"] + 1,
            "iteration": self._loader.iteration if loop.left else loop.place["iteration"] + 1,
            "batches": 0,
            "order": order_of([self._loader], shared=False),
        }

    def _iterate(self, start: Callable[[], Iterator[Any]], skipped: int) -> Iterator[Any]:
        loader, due = self._loader, self.due if torch.is_grad_enabled() else None
        now = torch.get_rng_state()
        if due:
            loader.set_epoch(due["iteration"])
            set_order([loader], due["order"])
            if not skipped and (skipped := due["batches"]):
                start = skip_first_batches(loader, skipped).__iter__
        following = self._training.place["epoch"] + 1 if self._training else 0
        place = {"epoch": due["epoch"] if due else following, "iteration": loader.iteration}
        loop = _Loop({**place, "batches": skipped, "order": order_of([loader])})
        try:
            for batch in start():
                if due and "torch" in due["order"] and loop.place["batches"] == skipped:
                    torch.set_rng_state(now)  # The order has been drawn.
                loop.unstepped = loop.unstepped or dict(loop.place)
                loop.place["batches"] += 1
                self._loop = loop
                loop.at_end = loader.gradient_state.end_of_dataloader
                yield batch
            loader.iteration = max(loader.iteration, place["iteration"] + 1)
        finally:
            loop.left = True
