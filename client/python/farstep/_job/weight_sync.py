"""Which of the model's weights are older than their masters, and how they catch up."""

from collections import deque
from collections.abc import Collection, Iterable
from functools import partial
from typing import Protocol

from torch import Tensor

from .._tensors.managed_param import ManagedParam
from .job_handle import Fetch, JobHandle, Operation
from .node_reducer import Bucket, NodeReducer

# Fewer bytes are copied in less time than Python takes to offer them.
_LEAST_OFFERED = 16 << 10


class Streaming(Protocol):
    """Looks after the weights of streamed tensors. Except for `close`, under the handle's guard."""

    def keep_edits(self) -> None: ...
    def edited(self, tensor: ManagedParam) -> Tensor | None: ...
    def outdate(self, tensors: list[ManagedParam]) -> None: ...
    def stepped(self) -> None: ...
    def refresh_views(self) -> None: ...
    def close(self) -> None: ...


class WeightSync:
    """A rank pulls its own part of a tensor. The rest comes from its neighbours, if all of them are
    sure to ask at this point (`together`), and otherwise from the servers too.
    """

    def __init__(self, handle: JobHandle, node: NodeReducer | None) -> None:
        self._handle, self._node = handle, node
        self._aborts = handle.aborts
        self.streamer: Streaming | None = None
        self.owed: dict[ManagedParam, None] = {}  # Not yet asked for; in order.
        self.exposed_to_edits = False  # The user's code has run since these became owed.
        # Each with its fetch, and all the tensors of that.
        self._flying: dict[ManagedParam, tuple[Fetch, Collection[ManagedParam]]] = {}
        self._partial: set[ManagedParam] = set()  # The neighbours' parts are still old.
        # Due even where this rank has since pulled it all, because the others count on its part.
        self._gathers: deque[Bucket] = deque()
        self.averaged = False  # Pulls bring the moving average.
        # These may hold it, so nothing counts as an edit until they have their weights back.
        self._displaced: list[ManagedParam] = []
        self._recalled = False  # Those weights are owed.

    @property
    def returning(self) -> bool:
        """Whether the model should have its weights back from the average, and has not yet."""
        return bool(self._displaced) and not self.averaged

    def switch_to_average(self, tensors: list[ManagedParam]) -> None:
        """Until `averaged` is cleared. Edits must have been adopted, and nothing be under way."""
        self._displaced, self._recalled, self.averaged = tensors, False, True
        self.owe(tensors)

    def pull(self, guard: bool = False) -> Operation:
        job = self._handle.job
        return partial(job.pull_average if self.averaged else job.pull, guard)

    def stale(self, tensor: ManagedParam) -> bool:
        waiting = tensor in self.owed or tensor in self._flying or tensor in self._partial
        return waiting or tensor.streamed

    def usable(self, tensor: ManagedParam) -> bool:
        """Whether `wait` would have nothing to do. It needs no guard."""
        return not (self._node or tensor in self._flying or tensor in self.owed)

    def editable(self, tensor: ManagedParam) -> Tensor | None:
        """This rank's weights, unless they cannot hold an edit that the servers lack."""
        if self._displaced:
            return None
        if self.streamer and tensor.streamed:
            return self.streamer.edited(tensor)
        return None if self.stale(tensor) or not tensor.comparable() else tensor.weight

    @property
    def interrupted(self) -> bool:
        return self._aborts != self._handle.aborts

    def adopt_edits(self, tensors: Iterable[ManagedParam]) -> None:
        if self._displaced:
            return
        if self.streamer:
            self.streamer.keep_edits()
        pieces = ((span, t.weight) for t in tensors if not t.streamed for span in t.own)
        self._handle.send(self._handle.job.adopt_edits, pieces)

    def offer(self, tensors: Iterable[ManagedParam]) -> None:
        """Before a commit that updates these, and that `wait_for_all` follows at once."""
        large = [t for t in tensors if t.nbytes >= _LEAST_OFFERED and t.group is not None]
        on_host = (t for t in large if not t.streamed and t.device.type == "cpu")
        self._handle.offer_weights((span, t.weight) for t in on_host for span in t.own)

    def owe(self, tensors: list[ManagedParam]) -> None:
        """Notes that exactly these have new masters. Nothing else may be under way."""
        if self.streamer:
            self.streamer.outdate([tensor for tensor in tensors if tensor.streamed])
        self.owed = dict.fromkeys(tensor for tensor in tensors if not tensor.streamed)
        self.exposed_to_edits = False
        if self._node:
            self._partial = self.owed.keys() & self._node.bucket_of.keys()
            buckets = {self._node.bucket_of[tensor] for tensor in self._partial}
            self._gathers = deque(bucket for bucket in self._node.buckets if bucket in buckets)

    def fetch(self, tensors: Collection[ManagedParam], background: bool) -> None:
        """Starts to pull this rank's parts of owed tensors."""
        # In the background the user may edit a parameter, or give it other memory.
        pieces = (
            (span, tensor.weight.data if background else tensor.weight)
            for tensor in tensors
            for span in tensor.own
        )
        guard = background or self.exposed_to_edits
        fetch = self._handle.fetch(self.pull(guard), pieces)
        self._flying.update(dict.fromkeys(tensors, (fetch, tensors)))
        for tensor in tensors:
            del self.owed[tensor]

    def wait(self, tensors: Collection[ManagedParam], together: bool) -> None:
        self.recover()
        self._wait_for_own(tensors)
        if self._node:  # They may have been gathered with others, on another stream.
            for device in {tensor.device for tensor in tensors}:
                self._node.follow(device)
        for tensor in tensors if self._partial else ():
            while together and tensor in self._partial:
                self._gather_next(in_forward=True)
            if tensor in self._partial:
                self._pull_the_rest(tensor)

    def wait_for_all(self, together: bool) -> None:
        self.recover()
        if self.returning and not self._recalled:
            self._finish(list(self._flying))
            self.owe(self._displaced)
            self._recalled = True
        if self.owed:
            self.fetch(list(self.owed), background=False)
        while together and self._gathers:
            self._gather_next()
        self._finish(list(self._flying))
        while self._partial:
            self._pull_the_rest(next(iter(self._partial)))
        if self.returning:
            self._displaced = []

    def recover(self) -> None:
        """After a failure, asks again for what was under way. Edits made since then stand."""
        if not self.interrupted:
            return
        self._handle.job.settle()
        self.owed.update(dict.fromkeys(self._flying))
        self._flying.clear()
        self.adopt_edits(self.owed)
        self._handle.drain()
        self._aborts = self._handle.aborts

    def _wait_for_own(self, tensors: Collection[ManagedParam]) -> None:
        if unasked := [tensor for tensor in tensors if tensor in self.owed]:
            self.fetch(unasked, background=False)
        self._finish(tensors)

    def _finish(self, tensors: Collection[ManagedParam]) -> None:
        flying = self._flying
        for tensor in tensors:
            if tensor in flying:
                fetch, company = flying[tensor]
                self._handle.finish(fetch)
                for landed in company:
                    del flying[landed]

    def _gather_next(self, in_forward: bool = False) -> None:
        assert self._node
        bucket = self._gathers.popleft()
        self._wait_for_own(bucket.tensors)
        wanted = self._partial.intersection(bucket.tensors)
        ahead = in_forward and len(wanted) == len(bucket.tensors)
        self._node.gather(bucket, wanted, ahead)
        self._partial -= wanted

    def _pull_the_rest(self, tensor: ManagedParam) -> None:
        assert self._node
        bucket = self._node.bucket_of[tensor]
        spans = [span for span in self._node.foreign_spans(bucket) if span.tensor is tensor]
        pieces = [(span, tensor.weight) for span in spans]
        self._handle.finish(self._handle.fetch(self.pull(), pieces))
        self._partial.remove(tensor)
