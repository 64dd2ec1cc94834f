"""Hides the transfers behind compute: pushes during backward, and pulls during the next pass."""

import time
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._compat import intercept
from .._compat.autograd import call_after_backward, in_backward, running_node
from .._compat.compiler import CompilerWatch
from .._compat.ddp import bypass_reducer, running_ddp
from .._compat.features import require
from .._errors import UsageError, warn
from .._gates import Hook
from .._job.node_reducer import Bucket
from .._job.session import Session
from .._optim.optimizer import Optimizer
from .._settings import SUMMED_PLACES, Place, count
from .._tensors.managed_param import ManagedParam
from .gradient_counter import GradientCounter
from .gradient_pusher import BATCH_BYTES, GradientPusher
from .weight_wait_hooks import WeightWaitHooks, roots_of

# A delayed update waits for as many backward passes as the longest of this many steps had.
_STEPS_REMEMBERED = 8
DELAY_REFUSED = (
    "stream_weights cannot be combined with delay_after: a layer that is fetched again in backward "
    "would be newer than it was in forward"
)


def overlap(
    model: nn.Module,
    optimizer: Optimizer,
    delay_after: int | None = None,
    *,
    gradient_memory: int | None = None,
) -> None:
    """Pushes gradients as backward produces them, and pulls weights during the next forward.

    model: What the training loop calls, or a ModuleList of a rank's pipeline stages.
    delay_after: After this many steps, each update reaches the model one step late, which changes
        the results.
    gradient_memory: Backward waits while more bytes than this are on their way, not counting the
        newest tensor. By default 256 MiB on a GPU and 32 MiB elsewhere.

    Notes:

    Call it on every rank, once the model is cast, moved and wrapped. `step()` then returns once the
    step is decided, and any use of a parameter waits for its new weights. It lasts until the
    optimizer is closed.

    You may multiply or divide `p.grad` by a number in place, add a tensor to it, or assign another.
    To see a gradient, use `p.register_hook`. `zero_grad()` forgets what was sent, and all replicas
    must call it. Call it too before you move the model. Gradients that no hook saw, such as a
    zero-bubble schedule's, are collected in `step()`.

    A node's ranks send tensors in buckets, in the order in which the last pass finished them. So a
    model whose order changes at every step holds more gradients at once.

    An edit through an alias such as `p.data`, while weights arrive, is kept but raises an error
    that says to call `synchronize()`. Pass another module's parameter to an extension as
    `p.view_as(p)`. If `torch.compile` is applied outside `model`, there is one warning, and
    `step()` waits for the weights.

    With `delay_after`, each layer is pulled after its last backward pass, so there is no second
    copy of the model. That pass is judged by the longest of the last eight steps. Any further
    passes get the newer weights, which `no_sync()` on all but the last avoids. `synchronize()`,
    `averaged_weights()` and `close()` drain the delay, and a resumed job starts drained.

    Ranks may run different numbers of micro-batches. An extra pass waits until the others reach
    `step()`, so run it under a bare `no_sync()` if a collective of your own comes first. On a GPU a
    node's exchange has a stream of its own, and backward waits for it only beyond
    `gradient_memory`.
    """
    if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer):
        raise UsageError("overlap() takes a torch.nn.Module and an optimizer such as farstep.AdamW")
    require("overlap()")
    if delay_after is not None:
        count("delay_after", delay_after, 0)
    session = optimizer._follow_for("overlap()")
    if session.weights.streamer and delay_after is not None:
        raise UsageError(DELAY_REFUSED)
    if session.schedule:
        raise UsageError(
            "overlap() has already been called for this optimizer, or stream_weights()"
        )
    tensors = session.registry.tensors
    if tensors and not any(session.registry.find(param) for param in model.parameters()):
        raise UsageError("none of the model's parameters are in the optimizer")
    if gradient_memory is None:
        gradient_memory = (256 if any(t.device.type == "cuda" for t in tensors) else 32) << 20
    window = count("gradient_memory", gradient_memory, 0)
    with session.handle.guard():
        session.stage.check_equal(
            "call overlap()", [f"delay_after={delay_after}"], "give all the same"
        )
        session.begin()
        session.synchronize(together=True)
        session.schedule = Overlap(model, session, delay_after, window)


class Overlap:
    """A Schedule. It must not refer to the optimizer, whose collection ends the job."""

    def __init__(self, model: nn.Module, session: Session, delay: int | None, window: int) -> None:
        self._session, self.delay_after = session, delay
        self.pusher = GradientPusher(session, window, self._fetch_behind_backward)
        self._undo = ExitStack()
        self._hooked: set[ManagedParam] = set()
        self._place: Place = "servers"
        self._end_queued = False
        self._together = False  # In a training forward, which all the node's ranks are sure to run.
        self._delayed = False  # The weights that are owed wait for the last backward pass.
        self.passes = 0  # Backward passes that were pushed since the last step.
        self._passes_before = deque([0], _STEPS_REMEMBERED)
        self._fetched_in_backward = False
        self._exposed = False  # Compiled code reads weights with no hook before it.
        self._wrappers: set[DistributedDataParallel] = set()
        self._counter = GradientCounter()

        # In the order in which forward needs them, as far as that is known.
        known = (tensor for p in model.parameters() if (tensor := session.registry.find(p)))
        self._order = list(dict.fromkeys([*known, *session.registry.tensors]))
        if session.node:
            session.node.rearrange(self._order, window)
        self._hook_new_tensors()
        self._wait_hooks = WeightWaitHooks(model, self._wait_for, self._admit, self._undo)
        self._compiler = CompilerWatch(self._before_compiling, self._counter.resume)
        self._undo.callback(self._compiler.close)
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                self._bypass(module)
        enter, leave = Hook(self._enter), Hook(self._leave)
        for root in roots_of(model):
            self._undo.enter_context(root.register_forward_pre_hook(enter, prepend=True))
            self._undo.enter_context(root.register_forward_hook(leave, always_call=True))

    # Forward

    def _enter(self, root: nn.Module) -> None:
        if in_backward():
            return
        if wrapper := running_ddp():
            self._bypass(wrapper)
        session = self._session
        self.end_pass()
        # Forward must not see a mixture of two versions, nor miss a step that was cut short.
        if self._fetched_in_backward or session.weights.interrupted or session.weights.returning:
            with session.handle.guard():
                session.synchronize()
            self._fetched_in_backward = False
        if not torch.is_grad_enabled():
            # Fused inference paths are not taken while a parameter is of another class.
            self._wait_for(root.parameters())
            return
        self._together = root.training
        session.handle.timeline.begin("forward")
        if self.pusher.may_repeat and not self._exposed:
            self._wait_hooks.refresh()
            self._counter.start(self._order)

    def _leave(self, _: nn.Module) -> None:
        self._together = False
        self._counter.stop()
        self._session.handle.timeline.end("forward")

    def _bypass(self, wrapper: DistributedDataParallel) -> None:
        if wrapper not in self._wrappers:
            self._wrappers.add(wrapper)
            bypass_reducer(wrapper, self._undo)

    def _wait_for(self, params: Iterable[Tensor]) -> None:
        session = self._session
        tensors = [t for p in params if intercept.is_pending(p) and (t := session.registry.find(p))]
        if not all(map(session.weights.usable, tensors)):
            session.handle.guarded(self._wait, tensors)
        for tensor in tensors:
            intercept.reveal(tensor.param)

    def _before_use(self, param: Tensor) -> None:
        session = self._session
        if (tensor := session.registry.find(param)) and not session.weights.usable(tensor):
            session.handle.guarded(self._wait, [tensor])
        intercept.reveal(param)

    def _wait(self, tensors: list[ManagedParam]) -> None:
        session, start = self._session, time.perf_counter()
        session.weights.wait(tensors, self._together and not self._delayed)
        session.handle.timeline.waited("wait for weights", start, tensor=tensors[0].name)

    def _admit(self, params: list[Tensor]) -> None:
        self._wait_for(params)
        self._counter.hand_over(t for p in params if (t := self._session.registry.find(p)))

    def _before_compiling(self) -> None:
        self._counter.pause()
        self._wait_for(tensor.param for tensor in self._order)

    # Backward

    def _hook_new_tensors(self) -> None:
        for tensor in self._session.registry.tensors:
            if tensor not in self._hooked and tensor.param.requires_grad:
                self._hooked.add(tensor)
                hook = partial(self._on_gradient, tensor)
                self._undo.enter_context(tensor.param.register_post_accumulate_grad_hook(hook))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_gradient(self, tensor: ManagedParam, _: Tensor) -> None:
        if intercept.is_pending(tensor.param) and not self._delayed:
            raise UsageError(
                f"forward read tensor {tensor.name!r} in a way that overlap() cannot see, perhaps "
                "before its new weights were there; pass p.view_as(p) to extensions and scripts"
            )
        if self._place != "trainer" and tensor.group is not None:
            self._session.handle.guarded(self._receive, tensor)

    def _receive(self, tensor: ManagedParam) -> None:
        if not self.pusher.open:
            self._begin_pass(holding=self._place in SUMMED_PLACES)
        if not self._end_queued and in_backward():
            self._end_queued = True
            call_after_backward(self._after_backward)
        self.pusher.arrive(tensor)

    def _begin_pass(self, holding: bool) -> None:
        if self._fetched_in_backward:
            raise UsageError(
                f"this step has more backward passes than the usual {max(self._passes_before)}, "
                "and the delayed update has already begun to change the weights; run all but the "
                "last under opt.no_sync()"
            )
        self.passes += not holding
        self._end_queued = False
        self._finish_gathers()
        if not holding:
            self._session.expect_step()
        self.pusher.begin(self._counter.take(), holding)

    def _after_backward(self) -> None:
        self._end_queued = False
        # Inside a node, this was only the nested pass of a reentrant checkpoint.
        if running_node() is None and self.pusher.open:
            with self._session.handle.guard():
                self.pusher.end()

    def _finish_gathers(self) -> None:
        """The node's ranks must be done with these before they reduce again."""
        if self._session.node and not self._delayed:
            self._session.weights.wait_for_all(together=True)

    def _fetch_behind_backward(self, tensors: list[ManagedParam]) -> None:
        last = self._delayed and self.passes == max(self._passes_before)
        if last and not self._session.accumulator.holding:
            owed = [tensor for tensor in tensors if tensor in self._session.weights.owed]
            self._fetched_in_backward |= bool(owed)
            # So that autograd refuses a graph that still needs the old weights.
            torch.autograd.graph.increment_version([tensor.param for tensor in owed])
            self._fetch(owed)

    def _fetch(self, tensors: list[ManagedParam]) -> None:
        """Starts pulls that end in this order, each of a few tensors."""
        intercept.hide([tensor.param for tensor in tensors], self._before_use)
        start = size = 0
        for end, tensor in enumerate(tensors, 1):
            size += tensor.nbytes
            if size >= BATCH_BYTES or end == len(tensors):
                self._session.weights.fetch(tensors[start:end], background=True)
                start, size = end, 0

    # Schedule

    def rejoin(self) -> None:
        self._finish_gathers()
        if self.pusher.open:
            self.pusher.end()

    def collect(self) -> tuple[dict[ManagedParam, Tensor], dict[ManagedParam, float]]:
        session = self._session
        self._finish_gathers()
        # Forward needs weights in about the reverse of the order in which their gradients came.
        recent = list(reversed(self.pusher.arrived))
        if node := session.node:  # A bucket is gathered as a whole.
            units = dict.fromkeys(node.bucket_of.get(tensor, tensor) for tensor in recent)
            recent = [t for u in units for t in (u.tensors if isinstance(u, Bucket) else [u])]
        self._order = list(dict.fromkeys([*recent, *self._order, *session.registry.tensors]))
        passes, self.passes, self._fetched_in_backward = self.passes, 0, False
        collected = self.pusher.collect(self._order)
        self._passes_before.append(passes)
        return collected

    def stepped(self, step: int) -> None:
        weights = self._session.weights
        weights.exposed_to_edits = True
        self.pusher.spend()
        self.reveal()
        self._hook_new_tensors()
        self._follow_the_compiler()
        if weights.streamer:
            weights.streamer.stepped()
        self._delayed = self.delay_after is not None and step > self.delay_after
        if self._delayed:
            return
        if self._exposed:
            weights.wait_for_all(together=True)
        else:
            self._fetch([tensor for tensor in self._order if tensor in weights.owed])

    def _follow_the_compiler(self) -> None:
        compiled, tripped = self._compiler.poll()
        if compiled and not self._wait_hooks.refresh() and tripped and not self._exposed:
            self._exposed = True
            warn(
                "code that was compiled outside the model given to overlap() reads its weights, "
                "so step() now waits for them; call overlap() on the compiled model"
            )

    def reveal(self) -> None:
        self._counter.stop()
        for tensor in self._order if intercept.any_pending() else ():
            intercept.reveal(tensor.param)

    def end_pass(self) -> None:
        if self.pusher.open:  # Its last gradient came from a nested pass, or it failed.
            with self._session.handle.guard():
                self.pusher.end()

    def accumulate_on(self, place: Place) -> Place:
        if place in SUMMED_PLACES:
            self.end_pass()
            with self._session.handle.guard():
                self._session.accumulator.reserve(on_host=place == "host")
        before, self._place = self._place, place
        return before

    def detach(self) -> None:
        self.reveal()
        self.pusher.detach()
        self._undo.close()
