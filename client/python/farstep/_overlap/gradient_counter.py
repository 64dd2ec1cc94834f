"""Predicts how many times a backward pass will deliver each gradient.

Each reentrant checkpoint runs a backward pass of its own, which nothing announces. A parameter that
several of them share gets its gradient in parts, and those must be added up before they leave, to
round as they would without overlap.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial

import torch

from .._compat import intercept
from .._compat.autograd import next_node_number
from .._tensors.managed_param import ManagedParam


class GradientCounter:
    """Counts the graphs that use each parameter. Too high a count only holds a gradient longer."""

    def __init__(self) -> None:
        self._counting = False
        self._watched: set[ManagedParam] = set()
        self._graphs: defaultdict[ManagedParam, set[int | None]] = defaultdict(set)

    def start(self, tensors: Iterable[ManagedParam]) -> None:
        self.stop()
        # A shard's gradient comes from the gathered copy that forward uses in its place.
        self._watched = {tensor for tensor in tensors if not tensor.shard}
        self._counting = bool(self._watched)
        self.resume()

    def hand_over(self, tensors: Iterable[ManagedParam]) -> None:
        """Notes one use of each by compiled code, which needs them to be of their own classes."""
        for tensor in tensors if self._counting else ():
            self._note(tensor)
            self._watched.discard(tensor)
            intercept.unwatch(tensor.param)

    def pause(self) -> None:
        """Until `resume`, counts only what is handed over."""
        for tensor in self._watched:
            intercept.unwatch(tensor.param)

    def resume(self) -> None:
        for tensor in self._watched:
            intercept.watch(tensor.param, partial(self._note, tensor))

    def stop(self) -> None:
        self.pause()
        self._counting, self._watched = False, set()

    def take(self) -> Counter[ManagedParam]:
        """The counts of all forward passes since the last call."""
        self.stop()
        graphs, self._graphs = self._graphs, defaultdict(set)
        return Counter({tensor: len(seen) for tensor, seen in graphs.items()})

    def _note(self, tensor: ManagedParam) -> None:
        # A checkpoint is a node that makes no others while it runs, so the next number names it.
        graph = None if torch.is_grad_enabled() else next_node_number()
        self._graphs[tensor].add(graph)
