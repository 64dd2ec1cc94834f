"""Expects the layers to be used in the order in which they last were."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator

from .layers import Layer

_LONGEST = 1 << 17


class Forecast:
    def __init__(self, guess: list[Layer]) -> None:
        self._seen = guess
        self.restart()

    def restart(self) -> None:
        if self._seen:
            self._order, self._seen = self._seen, []
            self._turns: dict[Layer, list[int]] = defaultdict(list)
            for turn, layer in enumerate(self._order):
                self._turns[layer].append(turn)
        self._next = self._fetched = 0

    def note(self, layer: Layer) -> None:
        if len(self._seen) < _LONGEST:
            self._seen.append(layer)
        if layer in self._turns:
            turn = (self._next + self.distance(layer)) % len(self._order)
            if turn != self._next:
                self._fetched = 0
            self._next = turn + 1

    def distance(self, layer: Layer) -> int:
        """The number of uses of other layers before its next."""
        turns = self._turns.get(layer)
        if not turns:
            return 2 * len(self._order)
        coming = bisect_left(turns, self._next)
        return (turns[coming] if coming < len(turns) else turns[0] + len(self._order)) - self._next

    def ahead(self) -> Iterator[tuple[Layer, int]]:
        """Layers with their distances. One counts as fetched once the next is asked for."""
        self._fetched = max(self._fetched, self._next)
        while self._fetched < len(self._order):
            yield self._order[self._fetched], self._fetched - self._next
            self._fetched += 1

    def forget_fetches(self) -> None:
        self._fetched = 0
