"""One job as this rank takes part in it: its tensors and its steps."""

import atexit
import logging
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from itertools import pairwise
from typing import Protocol

import torch
from torch import Tensor

from .._errors import UsageError
from .._native import UNSAVED_PREFIX, Gradients, Rule
from .._settings import GroupOptions, Place, Settings
from .._tensors.managed_param import DTYPES, ManagedParam
from .._tensors.param_registry import ParamRegistry, is_positional
from . import momentum
from .accumulator import Accumulator
from .array_writer import filled, write_array
from .connect import open_job
from .job_group import JobGroup
from .job_handle import JobHandle, Piece
from .node_reducer import NodeReducer
from .rank_state import RankState
from .ranks import Ranks
from .report import LastStep, StepReport
from .timeline import Timeline
from .weight_sync import WeightSync

_log = logging.getLogger("farstep")


class Schedule(Protocol):
    """Moves transfers out of `step()`. Unless they take it, its methods need the handle's guard."""

    def rejoin(self) -> None:
        """Finishes the gathers and reductions that neighbours may be in before their `step()`."""

    def collect(self) -> tuple[dict[ManagedParam, Tensor], dict[ManagedParam, float]]:
        """Returns the gradients still to push, and a factor for each tensor that steps."""

    def stepped(self, step: int) -> None:
        """Takes care of the weights that are now owed."""

    def reveal(self) -> None:
        """Says that no weight is on its way any more."""

    def end_pass(self) -> None:
        """Sends what the last backward pass has left, if that ended unseen. Takes the guard."""

    def accumulate_on(self, place: Place) -> Place:
        """Sets where the coming passes add up, and returns the old setting. Takes the guard."""

    def detach(self) -> None:
        """Leaves the model as it was found."""


class Session:
    """Making one is collective. Except for `close`, its methods need the handle's guard."""

    def __init__(self, settings: Settings, tensors: list[ManagedParam], names: list[str]) -> None:
        """`tensors` only show the layout, and are still to be added. `names` has the frozen too."""
        self.settings = settings
        self.ranks = Ranks(settings, (tensor.shard.ranks for tensor in tensors if tensor.shard))
        self._unambiguous = self._names_of_this_stage_alone(names)
        timeline = Timeline(settings.timeline, self.ranks.me, len(self.ranks.members))
        try:
            job, self.embedded = open_job(settings, self.ranks)
        except BaseException:
            timeline.close()
            raise
        self.handle = JobHandle(job, timeline)
        self.everyone = JobGroup(self.handle, self.ranks, self.ranks.members)
        self.stage = JobGroup(self.handle, self.ranks, self.ranks.stage)
        self.registry = ParamRegistry()
        self.accumulator = Accumulator(self.handle, settings, self.registry.tensors)
        shared = self.ranks.widest_node > 1
        self.node = NodeReducer(self.ranks, self.handle, self.accumulator) if shared else None
        self.weights = WeightSync(self.handle, self.node)
        self.last_step = LastStep(self.handle)
        self.schedule: Schedule | None = None
        self.at_close = ExitStack()  # For what else hangs on the model while the job is open.
        self.begun = False  # From now on the parameters may not be swapped, cast or moved.
        self.half_loaded = False  # From a load's first write until the model has its weights.
        self._pulled_twice = False  # Some rank that is not in step with this one pulls its weights.
        self.loss_scale = job.progress().loss_scale
        self._traffic = job.traffic()
        # The options of the optimizer's groups, which a scheduler changes, and the rest of the
        # last commit.
        self.live_options: Callable[[], list[GroupOptions]] = list
        self._last_commit: tuple[list[momentum.Update], float] | None = None
        self._buffered: dict[str, ManagedParam] = {}  # Those with a momentum buffer, by name.
        # What a job that was taken over brings: its tensors' names, and this rank's rank state.
        self.inherited = {name for name in job.names() if not name.startswith(UNSAVED_PREFIX)}
        self.resumed = self.rank_state_from(job.resumed_states())
        self.committed = self.resumed.user_state if self.resumed else b""  # With the last step.
        # Those of them that the optimizer has not listed yet. Other stages list their own.
        self._unclaimed = set(self.inherited)
        if len(self.ranks.stage_leaders) > 1:
            self._unclaimed.intersection_update(self.resumed.removed if self.resumed else ())
        _live.add(self)

    def _names_of_this_stage_alone(self, names: list[str]) -> set[str] | None:
        """None if there is only one stage, so that no name is ambiguous."""
        ranks = self.ranks
        if len(ranks.stage_leaders) == 1:
            return None
        note = names if ranks.me in ranks.stage_leaders else []
        told = ranks.before_the_job().all_gather("list its stage's tensors", note)
        return set(told.pop(ranks.stage[0])).difference(*told.values())

    def name_on_servers(self, name: str) -> str:
        if self._unambiguous is None or name in self._unambiguous:
            return name
        return f"stage {self.ranks.stage_leaders.index(self.ranks.stage[0])}: {name}"

    def inherits(self, name: str) -> bool:
        """Whether the job had this tensor when it was taken over."""
        return self.name_on_servers(name) in self.inherited

    def check_inherited(self, tensors: list[ManagedParam]) -> None:
        """A renamed tensor would otherwise start afresh, in the midst of a resumed model."""
        for tensor in tensors:
            if not self.inherits(tensor.name):
                raise UsageError(
                    f"job {self.settings.job!r} has no tensor {tensor.name!r}; its names are like "
                    f"{min(self.inherited, default='')!r}. Resume with the model as it was, and "
                    "unfreeze or add tensors afterwards"
                )

    def check_unclaimed(self) -> None:
        """Before the first step, by when the optimizer has all the groups that it resumes with."""
        if not self.resumed or not self._unclaimed:
            return
        removed = set(self.resumed.removed)
        taken = (self.name_on_servers(t.name) for t in self.registry.tensors if t.group is not None)
        shifted = next((name for name in taken if name in removed and is_positional(name)), None)
        if shifted and self._unclaimed - removed:
            raise UsageError(
                f"{shifted!r} had been removed from job {self.settings.job!r}, and another tensor "
                "now has its position and its weights; resume with the groups as they first were "
                "and remove it again, or train with named_parameters()"
            )
        _log.warning(
            "The optimizer lacks %d of the trained tensors in job %r, such as %r. The model "
            "has not been given their weights.",
            *(len(self._unclaimed), self.settings.job, min(self._unclaimed)),
        )

    def removed(self) -> list[str]:
        """The names on the servers of this stage's tensors that are in none of the groups."""
        own = [self.name_on_servers(t.name) for t in self.registry.tensors if t.group is None]
        return own + sorted(self._unclaimed)

    def encode(self, rank_state: RankState) -> bytes:
        """The optimizer's part of a rank's state, together with the job's."""
        rank_state.removed = self.removed()
        rank_state.idle_buffers = momentum.idle_buffers(self._buffered, rank_state.groups)
        return rank_state.encode()

    def restore_buffers(self, tensors: list[ManagedParam], saved: RankState) -> None:
        for tensor in tensors:
            tensor.bare_steps = saved.idle_buffers.get(self.name_on_servers(tensor.name), 0)

    def rank_state_from(self, states: list[bytes]) -> RankState | None:
        """This rank's, or the first rank's if there were fewer ranks then."""
        index = self.ranks.members.index(self.ranks.me)
        return RankState.decode(states[index if index < len(states) else 0]) if states else None

    def add(self, tensors: list[ManagedParam]) -> None:
        """Admits the tensors, whose masters the next search for edits fills. Collective."""
        self.handle.reserve(tensor.device for tensor in tensors)
        ranks = self.ranks
        if self.weights.streamer and (late := next((t for t in tensors if t.streamed), None)):
            raise UsageError(
                f"tensor {late.name!r} was frozen, or not in the optimizer, when stream_weights() "
                "was called; have it trainable then, and freeze it afterwards until it is due"
            )
        if self.schedule and self.node:
            # A neighbour that is still in backward needs this rank, and cannot come here first.
            self.schedule.rejoin()
            self._push_the_rest({})
        self.stage.check_equal(
            "add tensors to the optimizer",
            [tensor.describe() for tensor in tensors],
            "replicas must train the same tensors, and pipeline stages need replica_group=",
        )
        for index, tensor in enumerate(tensors):
            if shard := tensor.shard:
                copies, uneven = divmod(len(ranks.stage), len(shard.ranks))
                if uneven or not set(shard.ranks) <= set(ranks.stage):
                    raise UsageError(
                        f"tensor {tensor.name!r} cannot be served: its mesh {shard.ranks} does not "
                        f"divide the ranks that hold it, {ranks.stage}"
                    )
                tensor.scale, tensor.summed = 1 / copies, copies > 1
                tensor.pushes = index % shard.replicas == shard.replica
            else:
                tensor.scale, tensor.summed = 1 / len(ranks.stage), ranks.nodes > 1
            self._pulled_twice |= tensor.summed or bool(shard and shard.replicas > 1)
        names = [self.name_on_servers(tensor.name) for tensor in tensors]
        numbers = self.handle.job.add(
            [
                (name, list(t.shape), DTYPES[t.dtype], t.kind.rule, t.kind.moments, t.kind.average)
                for name, t in zip(names, tensors, strict=True)
            ]
        )
        for name, tensor, number in zip(names, tensors, numbers, strict=True):
            tensor.id = number
            if tensor.kind.rule is Rule.MOMENTUM_SGD:
                self._buffered[name] = tensor
        if self.settings.gradients is not Gradients.EXACT:
            for tensor in tensors:
                mesh = tensor.shard.ranks if tensor.shard else None
                self.handle.job.set_contributor([tensor.id], ranks.contributor(mesh))
        if self.node:
            self.node.append([tensor for tensor in tensors if not tensor.shard])
        self.registry.extend(tensors)
        self._unclaimed.difference_update(names)
        if self.resumed:
            self.restore_buffers(tensors, self.resumed)
        new = [tensor for tensor in tensors if not self.inherits(tensor.name)]
        if sums := {t: filled(t, t.kind.initial_sum) for t in new if t.kind.initial_sum}:
            write_array(self.handle, self.stage, "sum", sums)
        if self.begun:
            self._compare_weights(new)

    def begin(self) -> None:
        """Not done at construction, since a DDP wrapper may yet broadcast the weights."""
        self.check_whole()
        if not self.begun:
            self._compare_weights(self.registry.tensors)
            self.begun = True

    def check_whole(self) -> None:
        if self.half_loaded:
            raise UsageError("loading the optimizer's state failed midway; load it again")

    def refuse_while_averaged(self, action: str) -> None:
        """It needs no guard, and so does not end the job of several ranks."""
        if self.weights.averaged:
            raise UsageError(
                f"{action} cannot be used within averaged_weights(), where the model holds the "
                "average and not its weights; leave that block first"
            )

    def _compare_weights(self, tensors: list[ManagedParam]) -> None:
        if len(self.ranks.stage) == 1:
            return
        advice = (
            "seed replicas alike or broadcast their weights, and give pipeline stages "
            "replica_group="
        )
        # Ranks that hold the same part of one tensor do so of all that are placed like it.
        kinds: dict[object, list[ManagedParam]] = defaultdict(list)
        for tensor in (tensor for tensor in tensors if not tensor.streamed):
            kinds[tensor.shard and tensor.shard.placements].append(tensor)
        for alike in kinds.values():
            facts = [f"weights of {t.name!r} with checksum {t.fingerprint():#x}" for t in alike]
            regions = [tensor.whole.region for tensor in alike]
            self.stage.check_equal("take the first step", facts, advice, peers=regions)

    def push(self, gradients: Mapping[ManagedParam, Tensor]) -> None:
        """Pushes gradients that need no reduction within the node."""
        kinds: dict[bool, list[Piece]] = {False: [], True: []}
        for tensor, gradient in gradients.items():
            if tensor.pushes:
                kinds[tensor.summed].append((tensor.whole, gradient))
        for summed, pieces in kinds.items():
            if pieces:
                self.accumulator.push(summed, pieces)

    def _push_the_rest(self, gradients: dict[ManagedParam, Tensor]) -> None:
        node = self.node
        if not node or not node.buckets:
            self.push(gradients)
            return
        self.push({t: gradient for t, gradient in gradients.items() if t not in node.bucket_of})
        unsent = {t: gradient for t, gradient in gradients.items() if t in node.bucket_of}
        more = True
        while more:
            buckets, more = node.open_round(unsent, more=False)
            for bucket in buckets:
                node.reduce(bucket, unsent)
            unsent = {}

    def expect_step(self) -> None:
        """Before backward's pushes: says that the step will be as the last, but for the options."""
        if self.settings.early_weights and self._last_commit:
            updates, max_grad_norm = self._last_commit
            with suppress(UsageError):  # The step reports it, unless it is mended by then.
                self.handle.job.expect_commit(updates, [*self.live_options()], max_grad_norm)

    def step(
        self, groups: list[GroupOptions], max_grad_norm: float, rank_state: RankState
    ) -> tuple[StepReport, str]:
        """Also returns, for a skipped step, the name of a tensor that caused it."""
        job, weights, tensors = self.handle.job, self.weights, self.registry.tensors
        start = time.perf_counter()
        self.begin()
        if self.schedule:
            gradients, factors = self.schedule.collect()
        else:
            gradients = {
                t: t.local_gradient(gradient)
                for t in tensors
                if (gradient := t.param.grad) is not None and t.group is not None
            }
            factors = dict.fromkeys(gradients, 1.0)
        self._push_the_rest(gradients)
        self.accumulator.flush()
        weights.wait_for_all(together=True)
        if self._pulled_twice:
            # A replica that is still pulling would get this rank's edits, and then repeat them.
            self.stage.barrier("take a step")
        weights.adopt_edits(tensors)
        updates = [(t.id, t.group, t.scale * f) for t, f in factors.items() if t.group is not None]
        if self.node:
            self.node.finish()
        self.handle.drain()
        # Other ranks would have to pull these weights from the masters, which are twice as large.
        if self.embedded and not self.schedule and len(self.ranks.members) == 1:
            weights.offer(factors)
        pushed = time.perf_counter()

        # If the commit is interrupted, nobody knows yet whether these have changed.
        updated = list(factors)
        weights.owe(updated)
        self.last_step.expect()
        self._last_commit = updates, max_grad_norm
        if self._buffered:
            steps, buffered = job.progress().tensor_steps, list(self._buffered.values())
            updates, groups = momentum.start_buffers(buffered, steps, updates, groups)
        by_id, encoded = self.registry.by_id, self.encode(rank_state)
        try:
            result = job.commit(updates, [*groups], max_grad_norm, encoded)
            updated = [by_id[number] for number in result.updated if number in by_id]
        finally:
            torch.autograd.graph.increment_version([tensor.param for tensor in updated])
            progress = job.progress()
            self.loss_scale = progress.loss_scale  # A skip that raises has lowered it too.
        weights.owe(updated)
        decided = time.perf_counter()

        if not self.schedule:
            weights.wait_for_all(together=True)
            if self.node:
                self.node.finish()
        # Before a schedule starts its pulls, which then all count towards the next step.
        before, self._traffic = self._traffic, job.traffic()
        if self.schedule:
            self.schedule.stepped(progress.step)
        end = time.perf_counter()

        report = StepReport(
            step=progress.step,
            skipped=result.skipped,
            grad_norm=result.grad_norm,
            loss_scale=result.loss_scale,
            bytes_pushed=self._traffic.pushed - before.pushed,
            bytes_pulled=self._traffic.pulled - before.pulled,
            seconds={
                "push": pushed - start,
                "decide": decided - pushed,
                "pull": end - decided,
                "total": end - start,
            },
        )
        self.last_step.set(report, progress)
        self._chart(report, start, pushed, decided, end)
        return report, job.names()[result.culprit] if result.skipped else ""

    def _chart(self, report: StepReport, *moments: float) -> None:
        add = partial(self.handle.timeline.add, "optimizer")
        details = {key: getattr(report, key) for key in ("step", "bytes_pushed", "bytes_pulled")}
        add("skipped step" if report.skipped else "step", moments[0], moments[-1], **details)
        for phase, (start, end) in zip(("push", "decide", "pull"), pairwise(moments), strict=True):
            add(phase, start, end)

    def initialize_masters(self, tensors: list[ManagedParam]) -> None:
        """Gives the servers the new tensors' weights, and the model those of inherited ones.

        No step's report counts that traffic.
        """
        self.weights.adopt_edits(tensor for tensor in tensors if not self.inherits(tensor.name))
        self.handle.drain()
        if inherited := [tensor for tensor in tensors if self.inherits(tensor.name)]:
            self.reload_weights(inherited)
        self._traffic = self.handle.job.traffic()

    def adopt_all_edits(self, purpose: str) -> None:
        """Between steps, gives the servers what the trainer has changed. Collective."""
        self.synchronize(together=True)
        # A replica that is still pulling would get this rank's edits, and then repeat them.
        self.stage.barrier(purpose)
        self.weights.adopt_edits(self.registry.tensors)
        self.handle.drain()

    def reload_weights(self, tensors: list[ManagedParam]) -> None:
        """Sets these weights to their rounded masters. Collective."""
        self.synchronize(together=True)
        self.weights.owe(tensors)
        self.synchronize(together=True)
        torch.autograd.graph.increment_version([tensor.param for tensor in tensors])

    def synchronize(self, together: bool = False) -> None:
        self.weights.wait_for_all(together)
        if self.weights.streamer:
            self.weights.streamer.refresh_views()
        self.loss_scale = self.handle.job.progress().loss_scale
        if self.schedule:
            self.schedule.reveal()

    def close(self, drain: bool = True, delete: bool = False) -> None:
        """With `drain`, the model first gets the weights that are on their way."""
        try:
            self.weights.averaged = False
            self.last_step.get()  # While the job can still be asked.
            if drain and self.handle.idle and not self.weights.interrupted:
                with self.handle.guard():
                    self.weights.wait_for_all(together=False)
        finally:
            if self.handle.idle:
                self.accumulator.close()
                if self.node:
                    self.node.close()
            schedule, embedded = self.schedule, self.embedded
            self.schedule = self.embedded = None
            try:
                self.handle.close(delete)
            finally:
                del embedded  # Only now may it stop.
                streamer, self.weights.streamer = self.weights.streamer, None
                if streamer:
                    streamer.close()
                if schedule:
                    schedule.detach()
                self.at_close.close()


_live: weakref.WeakSet[Session] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    # One that fails must not keep the others from finishing their saves.
    with ExitStack() as stack:
        for session in reversed(list(_live)):
            stack.callback(session.close, drain=False)
