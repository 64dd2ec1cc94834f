"""Sends gradients to the servers as backward produces them."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .._compat.autograd import in_backward, will_run
from .._job.job_handle import current_stream
from .._job.node_reducer import Bucket
from .._job.session import Session
from .._tensors.managed_param import ManagedParam
from .borrowing import graphs_in_use, refuse_capture, safe_to_borrow, watch_cuda_graphs
from .placeholder import GradientRecord, Placeholder

# Smaller gradients wait for company, to share the cost of a call.
BATCH_BYTES = 2 << 20


class GradientPusher:
    """Follows backward passes, from `begin` to `end`. Its methods need the handle's guard."""

    def __init__(
        self, session: Session, window: int, left: Callable[[list[ManagedParam]], None]
    ) -> None:
        """`left` hears of tensors that the pass has finished with."""
        self._session, self._window, self._left = session, window, left
        session.accumulator.window = window
        watch_cuda_graphs()
        self._aborts = session.handle.aborts
        # Each with what is in p.grad.
        self._records: dict[ManagedParam, tuple[GradientRecord, Tensor]] = {}
        # How often a pass delivers each gradient: more than once only if a shared parameter is in
        # several reentrant checkpoints. Parts are added up here, to round as without overlap.
        self.deliveries: Counter[ManagedParam] = Counter()
        self._repeated: bool | None = None  # Whether any pass has. None until one has been seen.
        # Those that the outer graph does not show, being inside a reentrant checkpoint. None until
        # a pass has been seen.
        self._unannounced: set[ManagedParam] | None = None

        self.paced = False  # Until the pass ends, only the owner calls `reduce_buckets`.
        self._open = False
        # In the current or last pass, in the order of each one's latest delivery.
        self.arrived: dict[ManagedParam, int] = {}
        self._announced: set[ManagedParam] = set()
        self._batch: list[ManagedParam] = []
        self._batch_bytes = 0
        # The batch's stream, if it is on a GPU, and the same as `current_stream` gives it.
        self._stream: torch.cuda.Stream | None = None
        self._handle: tuple[int, int] | None = None
        # The node's buckets still to reduce in this pass, with the gradients that each waits for.
        self._buckets: deque[tuple[Bucket, set[ManagedParam]]] = deque()
        self._awaited: dict[ManagedParam, set[ManagedParam]] = {}

    @property
    def open(self) -> bool:
        if self._aborts != self._session.handle.aborts:
            self._open, self._batch, self._batch_bytes = False, [], 0
            for record, _ in self._records.values():
                if record.sent:
                    record.spent = "was lost when the step was interrupted"
            self._aborts = self._session.handle.aborts
        return self._open

    @property
    def may_repeat(self) -> bool:
        return self._repeated is not False

    def begin(self, predicted: Counter[ManagedParam], holding: bool) -> None:
        """`predicted` is how often each gradient will come, in forward's order, if known.

        With `holding`, the pass goes only as far as this rank's sums.
        """
        refuse_capture()
        self.deliveries |= predicted
        self._drop_cleared()
        self._keep_order(self._records)
        self._open, self._session.accumulator.holding = True, holding
        self._session.handle.timeline.begin("backward")
        before, self.arrived = self.arrived, {}
        node = self._session.node
        if not node or not node.buckets:
            return
        self._announced = {tensor for tensor in node.bucket_of if _will_arrive(tensor)}
        unannounced = (
            (predicted or node.bucket_of) if self._unannounced is None else self._unannounced
        )
        expected = self._announced | (node.bucket_of.keys() & unannounced)
        listed = (tensor for bucket in node.buckets for tensor in bucket.tensors)
        forward = dict.fromkeys([*predicted, *reversed(before), *listed])
        buckets, _ = node.open_round((t for t in reversed(forward) if t in expected), more=True)
        self._buckets = deque((bucket, expected.intersection(bucket.tensors)) for bucket in buckets)
        self._awaited = {tensor: waiting for _, waiting in self._buckets for tensor in waiting}

    def arrive(self, tensor: ManagedParam) -> None:
        count = self.arrived[tensor] = self.arrived.pop(tensor, 0) + 1
        # Most are taken as they leave, since a loop over many is far quicker. Taking a shard may be
        # collective, and a graph's output must be copied before the next graph runs.
        if tensor.shard or graphs_in_use():
            self._take(tensor)
        if count >= self.deliveries.get(tensor, 0):
            self._release(tensor)

    def end(self) -> None:
        for tensor, count in self.arrived.items() if self.deliveries else ():
            if count < self.deliveries.get(tensor, 0):
                self._release(tensor)
        self.deliveries = Counter({t: count for t, count in self.arrived.items() if count > 1})
        self._repeated = self._repeated or bool(self.deliveries)
        self._flush()
        self.reduce_buckets(len(self._buckets))
        session = self._session
        if not session.accumulator.holding:
            # Only a call from this thread starts the pushes, and the next may be long in coming.
            session.accumulator.drain()
        self._open = session.accumulator.holding = False
        session.handle.timeline.end("backward")
        shared = session.node.bucket_of if session.node else {}
        if shared:
            hidden = (self.arrived.keys() & shared.keys()) - self._announced
            self._unannounced = hidden | (self._unannounced or set())
        # A replica may have sent what this rank has not, and a zero_grad() must be seen by all.
        for tensor in session.registry.tensors if len(session.ranks.stage) > 1 else ():
            if (tensor.summed or tensor in shared) and tensor.param.requires_grad:
                (self._take(tensor) or self._open_record(tensor, None)).on_servers = True

    def buckets_due(self) -> int:
        """How many of the next buckets have all of their gradients."""
        waiting = (index for index, (_, awaited) in enumerate(self._buckets) if awaited)
        return next(waiting, len(self._buckets))

    def reduce_buckets(self, count: int) -> None:
        for _ in range(count):
            self._reduce(self._buckets.popleft()[0])

    def collect(
        self, tensors: list[ManagedParam]
    ) -> tuple[dict[ManagedParam, Tensor], dict[ManagedParam, float]]:
        """As Schedule.collect, in the order of `tensors`."""
        if self.open:
            self.end()
        self._drop_cleared()
        gradients, factors = {}, {}
        for tensor in tensors:
            record = self._take(tensor) if tensor.group is not None else None
            if record is None or not record.exists:
                continue
            record.check_unspent()
            if record.held is not None:
                gradients[tensor] = record.held
            elif not record.sent:
                zero = torch.zeros((), dtype=tensor.dtype, device=tensor.device)
                gradients[tensor] = zero.expand(tensor.local_shape)
            factors[tensor] = record.factor
        self._keep_order(gradients)
        for tensor in gradients:
            self._records[tensor][0].mark_sent()
        return gradients, factors

    def spend(self) -> None:
        for tensor, (record, _) in list(self._records.items()):
            record.spent, record.sent, record.on_servers = "was used by step()", False, False
            if not record.exists:
                tensor.param.grad = None
                del self._records[tensor]

    def detach(self) -> None:
        for tensor, (_, placeholder) in self._records.items():
            if tensor.param.grad is placeholder:
                tensor.param.grad = None
        self._records.clear()

    def _keep_order(self, tensors: Iterable[ManagedParam]) -> None:
        """Servers add in the order of arrival, so a pass must not overtake the one before."""
        if any(self._records[tensor][0].on_servers for tensor in tensors):
            self._session.handle.drain()

    def _drop_cleared(self) -> None:
        dropped = []
        for tensor, (record, placeholder) in list(self._records.items()):
            replaced = tensor.param.grad is not placeholder
            if record.on_servers and (replaced or record.cleared):
                dropped.append(tensor)
                record.on_servers = False
            record.cleared = False
            if replaced:
                del self._records[tensor]
        if dropped:
            self._session.accumulator.drop(dropped)

    def _take(self, tensor: ManagedParam) -> GradientRecord | None:
        """Moves a real gradient from p.grad into a record."""
        gradient = tensor.param.grad
        record, placeholder = self._records.get(tensor, (None, None))
        if gradient is placeholder:
            if record and record.cleared:  # After a pass that failed, and so never ended.
                self._drop_cleared()
            return record
        self._records.pop(tensor, None)
        if record and record.on_servers:
            self._session.accumulator.drop([tensor])
        if gradient is None:
            return None
        held = safe_to_borrow(tensor.local_gradient(gradient), tensor.shard is not None)
        return self._open_record(tensor, held)

    def _open_record(self, tensor: ManagedParam, held: Tensor | None) -> GradientRecord:
        record = GradientRecord(tensor, held)
        placeholder: Tensor = Placeholder.of(record, tensor.weight if held is None else held)
        if tensor.shard:
            placeholder = tensor.shard.wrap(placeholder)
        # First, so that Ctrl-C leaves no placeholder that would be taken for a real gradient.
        self._records[tensor] = record, placeholder
        tensor.param.grad = placeholder
        return record

    def _unsent(self, tensors: list[ManagedParam]) -> dict[ManagedParam, Tensor]:
        unsent = {}
        for tensor in tensors:
            if (record := self._take(tensor)) and record.held is not None:
                unsent[tensor] = record.held
                record.mark_sent()
        return unsent

    def _release(self, tensor: ManagedParam) -> None:
        node = self._session.node
        if node and tensor in node.bucket_of:
            node.follow(tensor.device)
            # One that comes after its bucket has gone stays here until the next pass or the step.
            self._awaited.get(tensor, set()).discard(tensor)
            if not self.paced:
                self.reduce_buckets(self.buckets_due())
            return
        # FSDP2 delivers on a stream of its own, and a push is ordered after only one.
        handle = current_stream(tensor.device) if tensor.is_cuda else None
        if handle != self._handle:
            self._flush()
            stream = torch.cuda.current_stream(tensor.device) if handle else None
            self._stream, self._handle = stream, handle
        self._batch.append(tensor)
        self._batch_bytes += tensor.nbytes
        if self._batch_bytes >= BATCH_BYTES:
            self._flush()

    def _flush(self) -> None:
        batch, self._batch, self._batch_bytes = list(dict.fromkeys(self._batch)), [], 0
        if self._stream is None or current_stream(self._stream.device) == self._handle:
            self._push(batch)
        else:
            with torch.cuda.stream(self._stream):
                self._push(batch)
        handle, start = self._session.handle, time.perf_counter()
        handle.drain(self._window)
        handle.timeline.waited("wait for room", start)

    def _push(self, batch: list[ManagedParam]) -> None:
        self._session.push(self._unsent(batch))
        self._left(batch)

    def _reduce(self, bucket: Bucket) -> None:
        assert self._session.node
        self._session.node.reduce(bucket, self._unsent(bucket.tensors))
        self._left([tensor for tensor in bucket.tensors if tensor in self.arrived])


def _will_arrive(tensor: ManagedParam) -> bool:
    if not tensor.param.requires_grad or not in_backward():
        return False
    with torch.enable_grad():
        accumulator = torch.autograd.graph.get_gradient_edge(tensor.param).node
    return will_run(accumulator)
