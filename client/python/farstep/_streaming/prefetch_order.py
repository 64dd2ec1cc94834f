"""Expects the layers to be used in the order in which they last were."""

import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from operator import itemgetter

from .layers import Layer

_LONGEST = 1 << 17
_LAYER = itemgetter(2)


class PrefetchOrder:
    """A turn is one use of a layer. Turns are counted on through each repeat of the order."""

    def __init__(self, guess: list[Layer]) -> None:
        self._seen = guess
        # The layers that have a place and could lose it, by their next turn.
        self._queue: list[tuple[float, int, Layer]] = []
        self._queued: dict[Layer, float] = {}
        self.restart()

    def restart(self, cyclic: bool = False) -> None:
        """`cyclic` says that the same pass will follow, as for each token of `generate()`.

        Fetching far ahead would then displace every layer between one use and the next. So layers
        are displaced only while less than an average one is on its way.
        """
        self._lap = self._next = 0  # The turn at which this repeat began, and the next within it.
        if self._seen:
            self._order, self._seen = self._seen, []
            self._turns: dict[Layer, list[int]] = defaultdict(list)
            for turn, layer in enumerate(self._order):
                self._turns[layer].append(turn)
        sizes = [layer.nbytes for layer in self._turns if not layer.permanent] if cyclic else ()
        self._window = sum(sizes) / len(sizes) if sizes else None
        self.start_from(list(self._queued))

    def start_from(self, placed: Iterable[Layer]) -> None:
        """Exactly these have places, and any may have yet to be fetched."""
        self._queue, self._queued, self._fetched = [], {}, 0
        # With a window: the bytes of the layers that have been fetched ahead, and not yet used.
        self._coming: dict[Layer, int] = {}
        for layer in placed:
            self.add(layer)

    def add(self, layer: Layer) -> None:
        """It has got a place."""
        if not layer.permanent:
            turn = self._queued[layer] = self._next_turn(layer)
            insort(self._queue, (turn, layer.index, layer))

    def remove(self, layer: Layer) -> None:
        """It has lost its place."""
        turn = self._queued.pop(layer)
        self._coming.pop(layer, None)
        del self._queue[bisect_left(self._queue, (turn, layer.index))]
        if turn - self._lap < self._fetched:
            self._fetched = int(turn) - self._lap

    def note(self, layer: Layer) -> None:
        """It is being used."""
        if len(self._seen) < _LONGEST:
            self._seen.append(layer)
        if layer not in self._turns:
            return
        turn = int(self._next_turn(layer))
        if turn - self._lap >= len(self._order):
            self._lap += len(self._order)
            self._fetched = 0
        self._next = turn - self._lap + 1
        queue = self._queue
        while queue and queue[0][0] <= turn:
            passed = queue.pop(0)[2]
            self._coming.pop(passed, None)
            self.add(passed)

    def spare(self, beyond: float) -> Iterable[Layer]:
        """The placed layers that more than `beyond` other uses precede, the last needed first."""
        queue = self._queue
        count = len(queue) - bisect_left(queue, (self._lap + self._next + beyond + 1,))
        return map(_LAYER, islice(reversed(queue), count)) if count else ()

    def unfetched(self) -> tuple[Layer, float] | None:
        """The next layer to fetch ahead, and how many uses must precede any that it displaces."""
        if self._fetched < self._next:
            self._fetched = self._next
        if self._fetched == len(self._order):
            return None
        enough = self._window is not None and sum(self._coming.values()) >= self._window
        return self._order[self._fetched], math.inf if enough else self._fetched - self._next

    def note_fetch(self) -> None:
        layer = self._order[self._fetched]
        if self._window is not None and not layer.ready():
            self._coming[layer] = layer.nbytes
        self._fetched += 1

    def forget_fetches(self) -> None:
        self._fetched = 0

    def _next_turn(self, layer: Layer) -> float:
        turns = self._turns.get(layer)
        if not turns:
            return math.inf
        coming = bisect_left(turns, self._next)
        return self._lap + (turns[coming] if coming < len(turns) else turns[0] + len(self._order))
