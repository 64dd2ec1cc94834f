"""torch.optim's interface to a job."""

import dataclasses
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Literal, NoReturn, TypeVar, overload

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from .. import _native
from .._compat import callers
from .._compat.features import require
from .._compat.tensors import ignoring_subclasses
from .._credentials import Credentials, parse_credentials
from .._errors import UsageError, warn
from .._job import checkpoints, state_io
from .._job.averaged_weights import show_average
from .._job.checkpoints import PendingSave
from .._job.publishing import publish
from .._job.rank_state import RankState, check_user_state
from .._job.report import StepReport
from .._job.timeline import parse_timeline
from .._loading.pretrained import (
    FilePath,
    MasterInitializer,
    Pretrained,
    PretrainedLoader,
    parse_init_from,
)
from .._settings import (
    SUMMED_PLACES,
    Checkpoints,
    GroupOptions,
    LossScale,
    Place,
    Settings,
    Spill,
    check_accumulate_on,
    count,
    group_options,
    number,
    parse_average,
    parse_checkpoints,
    parse_delta,
    parse_early_weights,
    parse_failover,
    parse_folder,
    parse_gradients,
    parse_job,
    parse_loss_scale,
    parse_max_grad_norm,
    parse_publish_every,
    parse_replicas,
    parse_resume,
    parse_servers,
    parse_spares,
    parse_spill,
    parse_transport,
)
from .._tensors.param_registry import Groups, listed
from . import state_dict as layout
from .kind_chooser import KindChooser, saved_buffers
from .session_builder import inherited
from .session_owner import SessionOwner

_Self = TypeVar("_Self", bound="Optimizer")


class Optimizer(SessionOwner):
    """The base of Farstep's optimizers, which all take its keywords.

    moments: "bf16" or "int8" stores the moments in fewer bytes. A group may have its own "moments".
    average: The decay, such as 0.999, of a moving average of the masters. See `averaged_weights()`.
    servers: "HOST:PORT,HOST:PORT" or a list. By default $FARSTEP_SERVERS, or else a server inside
        this process.
    job: A name. A named job outlives its trainers, until `close(delete=True)`.
    resume: True takes the named job over and loads its weights into the model, or fails. "auto"
        creates the job if there is none.
    checkpoint: A folder, or Checkpoints, for periodic saves. A resume that finds the job lost
        restores the newest.
    credentials: For servers with a token or TLS. By default from $FARSTEP_TOKEN_FILE and the like.
    max_grad_norm: Clips the norm of the whole job's averaged gradient.
    loss_scale: A number, "dynamic" or a LossScale. Use `opt.scale(loss).backward()`.
    max_skips: After this many skipped steps in a row, `step()` raises NonFiniteError.
    process_group: The job's ranks, which share one norm and one decision to skip. By default all.
    replica_group: The ranks that hold the same tensors as this one. By default `process_group`.
    transport: What carries gradients and weights: "grpc", "shm", "ucx" or "auto".
    delta: Whether pulls carry only the weights' change, which loses nothing. "auto" goes by the
        link.
    gradients: "int8" or "int4" rounds the gradients, so that a push takes fewer bytes.
    timeout: Seconds that any wait may last without progress.
    init_from: Files that fill the model and the masters: safetensors, a model's folder, or a
        Pretrained.
    pin_memory: Whether to pin the host memory that a GPU's gradients and weights pass through.
    timeline: A file for Perfetto, of what this rank does when. By default $FARSTEP_TIMELINE.
    spill: A folder, or Spill, for the state that does not fit in an embedded server's memory.
    early_weights: The servers compute a step's weights first, and write its state afterwards.
    publish_every: Steps between the versions that a Reader gets. It needs `servers` and `job`.
    replicas: 2 keeps all state on two servers, so that training goes on when one fails. By default
        $FARSTEP_JOB_REPLICAS, or else 1.
    spares: Servers that replace failed ones, listed like `servers`. By default $FARSTEP_SPARES.
    failover: Seconds of silence after which a job with replicas gives up on a server.

    With several ranks, all must construct it, step it and load it together.

    Notes:

    Bare `parameters()` are named by their position. `foreach`, `fused` and `capturable` are
    accepted and change nothing, but no step can be captured in a CUDA graph. A group's options are
    read at every step, and so are the attributes `max_grad_norm` and `average`.

    What the servers keep for a tensor follows `moments`, `amsgrad`, and whether there is a momentum
    and an average. Those may change until the first step or `overlap()`, but not in a resumed job.
    A load converts other moments, and starts an average that is missing from the masters.

    The average starts from a tensor's masters at its first step. After each later step, with or
    without a gradient, it is `average * old + (1 - average) * master`. A skipped step leaves it
    alone, and so does an edit.

    An embedded server uses all the cores that the process may use, and opens no socket unless there
    are several ranks. The first contact with any other server gets at most 10 seconds. A transport
    that is asked for by name and cannot be had is an error.

    Exact gradients travel in their parameter's dtype. A wider `grad_dtype` gets a warning. Each
    tensor has its own step count. One that is unfrozen later starts from its weights as they are.

    With several ranks, a gradient that some lack counts as zero there. Replicas' weights are
    compared only at their first step, and each rank looks for later edits only in its own part.
    These DTensors are refused: a parameter that is a partial sum, a shard that is not one range of
    each dimension, two sharded dimensions of which neither is the first, and a mesh that does not
    divide the ranks that hold its tensor.

    Calls release the GIL, and Ctrl-C ends them even if a server has stalled. That includes waits
    within backward on a GPU, unless the program has a SIGINT handler of its own, which Python runs
    only afterwards. With one rank, the next `step()` or `synchronize()` completes what was left
    open, and with overlap or streaming so does the next forward pass.

    A tensor that is taken out of its group keeps its state on the servers, and goes on from it if
    it is added again. Sparse gradients, parameters that share memory and `differentiable` are
    refused. So is `amsgrad` with int8 moments, whose noise would raise its maximum.

    Only one thread at a time may use an optimizer. Forked children, such as a DataLoader's workers,
    do no harm, but they cannot reach the servers. If a child needs to, start it with `spawn`. gRPC
    needs up to 38 threads, and at least four for each server. A trainer that runs out of threads or
    file descriptors gets an error within `timeout`: raise `ulimit -u`, `ulimit -n` or the limit on
    pids.

    `transport="auto"` means $FARSTEP_TRANSPORT, or else shared memory to servers on this host and
    gRPC to the others. `delta="auto"` pulls changes where sending whole weights would take longer
    than encoding the change.

    With `gradients="int8"` or "int4", each group of 32 values shares a scale, and each value is
    rounded to a multiple of that. Clipping uses the norm of the rounded gradient, and a value that
    is not finite still skips the step. A resume may pass another value.

    With `early_weights` and overlap, the servers compute the weights even during backward, as long
    as steps do not clip. It gains nothing with `delay_after`, or for spilled state. Rank 0's value
    counts, and a named job keeps it on or off until it is restored from a checkpoint.

    `replicas=2` doubles the servers' memory, disk and work. They must reach each other at the
    addresses in `servers`. A job gains replicas when it is resumed with them, and never drops them.
    Lost copies are made again only while steps are taken. `failover` is at most `timeout / 4`.

    A GPU's transfers are ordered after the current stream. They pass through a ring of staging
    buffers, as many as the links to the servers can use: at most 60 MiB on the GPU, and as much in
    pinned host memory. The first step pins that, and so takes longer than the rest. Without a
    usable driver or the CUDA build, and for any tensor that is not contiguous, PyTorch copies the
    tensors while the trainer waits.

    In PyTorch 2.8, FSDP2 over Gloo sums gradients instead of averaging them, with any optimizer,
    and Farstep refuses uneven FSDP2 shards on top of tensor parallelism.
    """

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        *,
        moments: Literal["fp32", "bf16", "int8"] = "fp32",
        average: float | None = None,
        servers: str | Sequence[str] | None = None,
        job: str | None = None,
        resume: bool | Literal["auto"] = False,
        checkpoint: FilePath | Checkpoints | None = None,
        credentials: Credentials | None = None,
        max_grad_norm: float | None = None,
        loss_scale: float | Literal["dynamic"] | LossScale | None = None,
        max_skips: int = 100,
        process_group: dist.ProcessGroup | None = None,
        replica_group: dist.ProcessGroup | None = None,
        timeout: float = 300,
        init_from: FilePath | Pretrained | None = None,
        pin_memory: bool = True,
        transport: Literal["auto", "grpc", "shm", "ucx"] = "auto",
        delta: bool | Literal["auto"] = "auto",
        gradients: Literal["exact", "int8", "int4"] = "exact",
        timeline: FilePath | None = None,
        spill: FilePath | Spill | None = None,
        early_weights: bool = False,
        publish_every: int | None = None,
        replicas: int | None = None,
        spares: str | Sequence[str] | None = None,
        failover: float = 3.0,
    ) -> None:
        require("the optimizer")
        initializer: MasterInitializer | None = (
            init_from if isinstance(init_from, MasterInitializer) else None
        )
        pretrained = None if initializer else parse_init_from(init_from, params)
        parse_max_grad_norm(max_grad_norm)
        parse_average(average)
        self.max_grad_norm, self.average = max_grad_norm, average
        addresses, replicas = parse_servers(servers), parse_replicas(replicas)
        settings = Settings(
            servers=addresses,
            job=parse_job(job),
            resume=parse_resume(resume),
            checkpoints=parse_checkpoints(checkpoint),
            credentials=parse_credentials(credentials),
            loss_scale=parse_loss_scale(loss_scale),
            max_skips=count("max_skips", max_skips, 1),
            timeout=number("timeout", timeout, above_zero=True),
            process_group=process_group,
            replica_group=replica_group,
            pin_memory=bool(pin_memory),
            transport=parse_transport(transport, remote=bool(addresses)),
            deltas=parse_delta(delta),
            gradients=parse_gradients(gradients),
            timeline=parse_timeline(timeline),
            spill=parse_spill(spill),
            early_weights=parse_early_weights(early_weights),
            publish_every=parse_publish_every(publish_every),
            replicas=replicas,
            spares=parse_spares(spares, replicas),
            failover=parse_failover(failover),
        )
        self._set_up(settings, KindChooser(self._rule_of, moments, defaults))
        self._stepped = self._scale_read = self._loaded = False
        group_options(defaults, self._options_of)
        super().__init__(params, defaults)
        self._loader = PretrainedLoader(pretrained) if pretrained else initializer
        # Otherwise a lazy model, or one on the meta device, gets its values later.
        unready = (is_lazy(param) or param.is_meta for _, param, _ in listed(self.param_groups))
        if self._loader or not any(unready):
            self._follow()

    @staticmethod
    def _rule_of(group: Mapping[str, Any]) -> _native.Rule:
        raise NotImplementedError

    @staticmethod
    def _options_of(group: Mapping[str, Any]) -> GroupOptions:
        """Those that not all rules have."""
        raise UsageError("farstep.Optimizer is only a base; use one such as farstep.AdamW")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            group_options(param_group, self._options_of, self.average)
            self._chooser.choose([param_group], self.average)
            if session := self._session:
                session.refuse_while_averaged("add_param_group()")
                groups = self.param_groups
                buffered = saved_buffers(session.resumed, session, groups, session.inherited)
                self._follow(inherited(session, groups), buffered=buffered)
                if self._restored:
                    self._restored.restore_options(groups, len(groups) - 1)
        except BaseException:
            self.param_groups.pop()
            raise
        self._chooser.remember([param_group])

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Applies the gradients on every server, or skips the step if one is not finite."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step(self) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise UsageError(
                "step() waits for the servers, which cannot be captured in a CUDA graph, even with "
                "capturable=True; capture only forward and backward"
            )
        # It must not refer to the optimizer.
        options = partial(_options, self.param_groups, self._options_of, self.average)
        groups = options()
        max_grad_norm = parse_max_grad_norm(self.max_grad_norm)
        session = self._follow_for("step()")
        if not self._stepped:
            callers.check_first_step(
                scale_unread=session.loss_scale != 1 and not self._scale_read,
                resumed_unnoticed=bool(session.resumed) and not (self._loaded or self._user_state),
            )
            session.check_unclaimed()
        if session.begun:
            layout.check_untouched(self.state, session)
        rank_state = RankState(self.param_groups, self._user_state)
        with session.handle.guard():
            report, culprit = session.step(groups, max_grad_norm, rank_state)
        self._stepped = True
        session.live_options = options
        session.committed = self._user_state
        # Overflows are how a dynamic scale finds its level.
        if report.skipped and not self._settings.dynamic:
            warn(
                f"step {report.step + 1} was skipped: the gradient of tensor {culprit!r} "
                "is not finite"
            )

    @property
    def last_step(self) -> StepReport | None:
        """The last step's StepReport, even if the step raised. Resumes and loads restore it."""
        return self._session.last_step.get() if self._session else None

    @last_step.setter
    def last_step(self, report: StepReport | None) -> None:
        if self._session or report:
            (self._session or self._open_session()).last_step.replace(report)

    @property
    def user_state(self) -> bytes:
        """This rank's own bytes. Each step commits them, and a resume brings them back."""
        return self._user_state

    @user_state.setter
    def user_state(self, value: bytes) -> None:
        self._user_state = check_user_state(value)

    @property
    def resumed(self) -> bool:
        """Whether the job was taken over from an earlier trainer."""
        return (self._session or self._open_session()).resumed is not None

    @property
    def restored_from(self) -> str | None:
        """The checkpoint from which the job was resumed, if the servers had lost it."""
        return self._restored_from if self.resumed else None

    @property
    def servers(self) -> list[str]:
        """Where the job is now, without servers that it has given up on. Empty if embedded."""
        return self._open_session().handle.job.servers() if self._settings.servers else []

    @property
    def loss_scale(self) -> float:
        """The factor for the next backward pass."""
        self._scale_read = True
        return self._session.loss_scale if self._session else self._settings.initial_scale

    def scale(self, loss: Tensor) -> Tensor:
        """Returns the loss times `loss_scale`, in fp32 at least so that it does not overflow."""
        if self.loss_scale == 1:
            return loss
        return loss.to(torch.promote_types(loss.dtype, torch.float32)) * self.loss_scale

    @contextmanager
    def no_sync(self, *, accumulate_on: Place = "trainer") -> Iterator[None]:
        """Backward passes within it add up on the trainer, as all do without `overlap`.

        Notes:

        `accumulate_on="trainer"` adds them up in `p.grad`. "host" and "gpu" need `overlap`, free
        each gradient at once, and keep an fp32 sum of this rank's part. "servers" pushes each.

        A sum takes 4 bytes for each parameter of that part, from its first use until `close()`.
        "gpu" keeps it on the parameter's own device, with the same bits as "host". The next pass
        outside the context, or else `step()`, rounds it once to the gradient's dtype and pushes it.
        An fp16 sum does not overflow unless one of its gradients has.
        """
        check_accumulate_on(accumulate_on)
        schedule = self._session.schedule if self._session else None
        if accumulate_on in SUMMED_PLACES and not schedule:
            self._open_session()
            raise UsageError(
                f'accumulate_on="{accumulate_on}" needs the overlap; call farstep.overlap() first'
            )
        before = schedule.accumulate_on(accumulate_on) if schedule else accumulate_on
        try:
            yield
            if schedule and accumulate_on in SUMMED_PLACES:
                schedule.end_pass()
        finally:
            if schedule:
                schedule.accumulate_on(before)

    def synchronize(self) -> None:
        """Waits until the model holds the newest weights. One rank may call it alone."""
        session = self._open_session()
        with session.handle.guard():
            session.synchronize()

    def averaged_weights(self) -> AbstractContextManager[None]:
        """Within it the model holds the moving average, and afterwards its weights. Collective.

        Notes:

        Buffers, and tensors that have never been trained, stay as they are. Edits made before it
        are kept. Those made within it are undone at its end, with a warning. `step()`, loads and
        new groups are refused there, while `save()`, `state_dict()` and `read_state()` give what
        they would outside it.

        Entering and leaving each pull the weights once, and nothing is copied. So it drains a
        delayed update. If Ctrl-C ends the pull on leaving, `synchronize()` completes it.
        """
        if self.average is None:
            raise UsageError(
                "the optimizer keeps no moving average; construct it with a decay, such as "
                "average=0.999"
            )
        return _native.Context(self._show_average())

    def _show_average(self) -> Generator[None, None, None]:
        yield from show_average(self._follow())

    def publish(self) -> None:
        """Gives readers the weights as they are now, even before the first step. Collective.

        Notes:

        Edits are part of them. Unlike `publish_every`, it waits for the last step's weights, and so
        drains a delayed update. The first call admits the memory that `publish_every` takes.
        """
        self._settings.check_readable("publish()")
        publish(self._follow_for("publish()"))

    def read_state(self, param: Tensor) -> dict[str, Any]:
        """Returns "step", and in fp32 on the CPU "master", any "average" and PyTorch's moments."""
        session = self._session
        tensor = session.registry.find(param) if session else None
        # Following all parameters at each read would make reading them all quadratic.
        with ignoring_subclasses():
            if session is None or tensor is None or tensor.changed() or self._unfit(tensor):
                session = self._open_session()
                tensor = session.registry.find(param)
        if tensor is None:
            for _, other, group in listed(self.param_groups):
                if other is param:
                    return state_io.unstepped(param, self._kinds().of(param, group))
            raise UsageError("the tensor is not one of this optimizer's parameters")
        with session.handle.guard():
            (state,) = state_io.read(session, [tensor], whole=True)
            state_io.show_edits(session, tensor, state)
        return state

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state in PyTorch's layout, with each tensor's "master" and any "average".

        Notes:

        It has whole plain tensors, and this rank's shards of DTensors, all in fp32. The job's
        counters are under "farstep". As in PyTorch, a tensor has no entry before its first step,
        except with Adagrad, and for torch.distributed.checkpoint, which needs one to load into.
        """
        if callers.in_accelerate_wrapper():
            return {}
        session = self._open_session()
        session.check_whole()
        self._mark_state()

        def fill(_: object, saved: dict[str, Any]) -> None:
            with session.handle.guard():
                layout.pack_state(session, self.param_groups, self._kinds(), saved)

        # As a hook, so that the user's hooks see the state.
        with self.register_state_dict_post_hook(fill, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads Farstep's or torch.optim's state. Saved masters replace the model's weights.

        Notes:

        It checks everything before it changes anything. A tensor without an entry starts afresh.
        Weights that should win over the masters must be loaded afterwards.
        """
        if callers.in_accelerate_wrapper():
            return
        self._open_session().refuse_while_averaged("load_state_dict()")

        def load(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            check = partial(group_options, options_of_rule=self._options_of)
            groups = layout.check_groups(self.param_groups, self.defaults, saved, check)
            entries = layout.entries_of(self.param_groups, saved)
            buffered = layout.with_buffers(entries)
            kinds = self._kinds(groups, buffered)
            states = layout.check_entries(self.param_groups, kinds, entries, "farstep" in saved)
            session = self._follow(frozen_too=states, options=groups, buffered=buffered)
            with session.handle.guard():
                session.synchronize(together=True)
                tensors = session.registry.tensors
                own = {t: states[id(t.param)] for t in tensors if id(t.param) in states}
                rank_state = RankState(groups, self._user_state)
                written = state_io.write(session, own, saved.get("farstep", {}), rank_state)
                session.reload_weights(written)
                session.half_loaded = False
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(load),
            self.register_load_state_dict_post_hook(lambda _: self._mark_state(), prepend=True),
        ):
            super().load_state_dict(state_dict)
        self._loaded = True

    @overload
    def save(self, folder: FilePath | None = None, wait: Literal[True] = True) -> None: ...
    @overload
    def save(self, folder: FilePath | None = None, *, wait: Literal[False]) -> PendingSave: ...
    @overload
    def save(self, folder: FilePath | None = None, wait: bool = True) -> PendingSave | None: ...

    def save(self, folder: FilePath | None = None, wait: bool = True) -> PendingSave | None:
        """Writes a checkpoint, by default the next of `checkpoint=`. Rank 0 may call it alone.

        It returns once that is durable or, with `wait=False`, at once, and training may go on.

        Notes:

        The state is that of the last `step()`, and the options of the groups are those at this
        call. With one rank, `user_state`, edits and newly unfrozen tensors are also saved as they
        are at this call. With several ranks, they are saved as they were at the last `step()`.

        Your own keys of a group are saved if they hold numbers, strings, None, or lists and dicts
        of those. Any other keeps the value that the new script gives it, and a load warns if it has
        none.

        Other ranks may call it too, with the same folder, and then hear the result. With a delayed
        update all should, since it drains the delay only where it is called. A second save waits
        for the first, and so does exit. Other files in the folder are left alone.

        Saving over a checkpoint replaces it atomically, and needs room for both meanwhile. Each
        file, of about 256 MiB, must be written or read within `timeout`. The death of rank 0
        abandons a save that is under way.
        """
        path = b"" if folder is None else parse_folder(folder)
        rank_state = RankState(self.param_groups, self._user_state)
        session = self._open_session()
        with ignoring_subclasses():
            unfrozen = session.registry.compare(self.param_groups, self._kinds()).fresh
        if unfrozen and len(session.ranks.members) == 1:
            session = self._follow()
        pending = checkpoints.save(session, path, rank_state)
        if not wait:
            return pending
        pending.wait()
        return None

    def load(self, folder: FilePath) -> None:
        """Loads a checkpoint, or a series' newest, and sets the model's weights. Collective.

        Notes:

        Rank 0's folder is read. The tensors may be frozen now, or have another dtype. One that was
        taken out of `param_groups`, before the save or the load, may be missing on the other side,
        and its weights reach the model only if the optimizer lists it. A static `loss_scale` stays
        as given.

        A missing or truncated file changes nothing. If the job has taken a step, neither does a
        flipped bit, because all files are then read twice: first to check them.

        Moments of another format are converted, and the average is added or dropped, with a log
        line. If a load fails after it has begun to write, the job refuses to step, save or resume
        until a load succeeds.
        """
        path, session = parse_folder(folder), self._follow_for("load()")
        contents = checkpoints.inspect(session, path)
        params, saved = listed(self.param_groups), contents.names
        session = self._follow(
            frozen_too={id(p) for name, p, _ in params if session.name_on_servers(name) in saved},
            buffered=saved_buffers(contents.own, session, self.param_groups, saved),
        )
        self._take_back(checkpoints.load(session, path, contents))
        self._loaded = True

    def move(self, servers: str | Sequence[str]) -> int:
        """Puts the job on these servers, and returns how many parameters had to move.

        All ranks call it, after `step()` and before the next backward pass.

        Notes:

        It drains a delayed update, which `farstep job move` does not. Only the chunks of the
        servers that leave are copied and, if the set grows, what the others hold beyond their
        share. A job with replicas needs at least two.

        A trainer's death during a move can leave an unused copy, which `farstep status` shows as
        `(arriving)`. The next resume that sees it frees it, and so does `farstep job rm ID`.
        """
        if servers is None or not self._settings.servers:
            raise UsageError(
                "move() needs servers, both now and next; to leave an embedded one, save() and "
                "load() into a new optimizer"
            )
        addresses, session = parse_servers(servers), self._open_session()
        moved = checkpoints.run_leader_task(session, lambda: session.handle.job.move(addresses))
        self._settings = dataclasses.replace(self._settings, servers=addresses)
        return moved

    def close(self, delete: bool = False) -> None:
        """Waits for the last weights, and leaves the job. Exit and garbage collection do so too.

        That frees an unnamed job. `delete` frees a named one too, and all ranks must pass it.
        """
        self._closed = True
        if self._session:
            self._session.close(delete=delete)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> NoReturn:
        raise UsageError("the optimizer's state is on servers; copy or save its state_dict()")


def _options(
    groups: Groups, options_of_rule: Callable[[Mapping[str, Any]], GroupOptions], average: object
) -> list[GroupOptions]:
    return [group_options(group, options_of_rule, average) for group in groups]
