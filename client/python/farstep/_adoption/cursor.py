"""Where one of Accelerate's data loaders stands, and how it gets back there."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate import skip_first_batches

from .order import Order, order_of, set_order

# "epoch", the "batches" of it that have been taken, and its "order".
Place = dict[str, Any]


class Cursor:
    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._place: Place | None = None  # While a loop is taking batches.
        self.window: Place | None = None  # Before the first batch since the last step.
        self.due: Place | None = None  # Where the next loop starts.
        self.follow(loader, skipped=0)

    def follow(self, loader: Any, skipped: int) -> None:
        """`loader` is the prepared one, or a copy that skips so many batches."""
        plain = type(loader)

        def iterate(this: Any) -> Iterator[Any]:
            return self._iterate(lambda: plain.__iter__(this), skipped)

        followed = type(plain.__name__, (plain,), {"__iter__": iterate})
        # A prepared loader hides its class behind a property.
        vars(object)["__class__"].__set__(loader, followed)

    @property
    def after(self) -> Place | None:
        """Where the batch after the latest comes from."""
        if self._place and self._source.end_of_dataloader:
            order = order_of([self._loader], shared=False)
            return {"epoch": self._place["epoch"] + 1, "batches": 0, "order": order}
        return self._place and dict(self._place)

    def _iterate(self, start: Callable[[], Iterator[Any]], skipped: int) -> Iterator[Any]:
        loader, (due, self.due) = self._loader, (self.due, None)
        now = torch.get_rng_state()
        if due and not skipped:
            loader.set_epoch(due["epoch"])
            set_order([loader], due["order"])
            if skipped := due["batches"]:
                start = skip_first_batches(loader, skipped).__iter__
        order: Order = order_of([loader])
        place = {"epoch": loader.iteration, "batches": skipped, "order": order}
        try:
            for batch in start():
                if due and "torch" in due["order"] and place["batches"] == skipped:
                    torch.set_rng_state(now)  # The order has been drawn.
                self._source = loader.gradient_state.active_dataloader
                self.window = self.window or dict(place)
                place["batches"] += 1
                self._place = place
                yield batch
            loader.iteration = place["epoch"] + 1
        finally:
            self._place = None
