"""One training run of a framework's on one job: its steps, its saves, and its way back in.

A step commits the framework's state as it is inside `optimizer.step()`. All that the framework does
after that, from the scheduler to evaluation and saving, may or may not have happened when the
trainer died. So a resumed framework starts one step early, and repeats the committed step as one
that changes nothing on the servers and puts its own state back. From there its own code goes on.
"""

import math
import secrets
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat.features import require
from .._compat.modules import is_persistent, parameter_table, plain_name
from .._deepspeed.config import EARLIER_PLACE
from .._errors import Error, UsageError, warn
from .._gates import Hook
from .._job.bootstrap import world
from .._job.checkpoints import PendingSave
from .._job.packing import pack
from .._loading.meta import initialize_adapters
from .._loading.pretrained import Pretrained
from .._optim.optimizer import Optimizer
from .._optim.rules import Adam
from .._optim.scaler import GradScaler
from .._overlap.overlap import DELAY_REFUSED, overlap
from .._overlap.weight_wait_hooks import roots_of
from .._settings import (
    LossScale,
    check_accumulate_on,
    parse_average,
    parse_failover,
    parse_gradients,
    parse_moments,
    parse_publish_every,
    parse_replicas,
    parse_size,
    parse_spares,
)
from .._streaming import start as streaming
from .._streaming.arena import check_budget
from .._streaming.weight_offloader import WeightOffloader
from .._tensors.param_registry import listed
from .._tensors.shards import is_dtensor
from . import earlier_runs
from .accumulation import KEY, Accumulation, check_place
from .cast import Cast, fp32_parameters, is_rounded
from .convert_optimizer import accept, convert_optimizer, parameter_names
from .moving_averages import AverageWatch, note_averaged_models
from .reference_models import round_like
from .resume_state import Part, ResumeState, random_state, set_random_state, why_unfit
from .unmanaged_params import refuse_gradients
from .untrained import tensors_of
from .weight_caster import BufferSync, WeightCaster, WithFiles, broadcast

_JOB_OPTIONS = ("servers", "job", "resume", "checkpoint", "credentials", "loss_scale", "max_skips")
_LINK_OPTIONS = (
    "timeout",
    "pin_memory",
    "transport",
    "delta",
    "gradients",
    "early_weights",
    "publish_every",
    "replicas",
    "spares",
    "failover",
)
_STATE_OPTIONS = ("moments", "average", "init_from", "spill")
_OWN_OPTIONS = (
    "accumulate_on",
    "overlap",
    "delay_after",
    "gradient_memory",
    "device_memory",
    "gather",
)
_RESTORED_FROM = "restored from"
_NEED_OVERLAP = ("delay_after", "gradient_memory", "device_memory")
# As GradScaler's, which has no floor: by this scale, nothing is left of an fp16 gradient.
FP16_SCALE = LossScale(minimum=2.0**-24)


def split_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Takes Farstep's options out of a framework's keyword arguments."""
    names = (*_JOB_OPTIONS, *_LINK_OPTIONS, *_STATE_OPTIONS, *_OWN_OPTIONS, "timeline")
    options = {name: arguments.pop(name) for name in names if name in arguments}
    check_accumulate_on(options.get("accumulate_on", "auto"), "auto")
    parse_gradients(options.get("gradients", "exact"))
    parse_moments(options.get("moments", "fp32"))
    parse_average(options.get("average"))
    parse_publish_every(options.get("publish_every"))
    parse_replicas(options.get("replicas"))
    parse_spares(options.get("spares"))
    parse_failover(options.get("failover", 3.0))
    if not isinstance(overlapped := options.get("overlap", True), bool):
        raise UsageError(f"overlap must be True or False, not {overlapped!r}")
    return options


def check_untrained_use(model: nn.Module, options: dict[str, Any], instead: str) -> None:
    """For an evaluation before any training, which is when the options take effect."""
    if options.get("init_from") and any(param.is_meta for param in model.parameters()):
        raise UsageError(f"init_from= fills the model when training starts; evaluate by {instead}")
    if options.get("device_memory"):
        warn(
            f"streaming starts with training, so the whole model goes to the device; see {instead}"
        )


def live_resume_state(framework: str, options: dict[str, Any]) -> ResumeState | None:
    """Collective. Where the job stands that these options resume. Fences its old trainers."""
    if not options.get("resume"):
        return None
    needed = {key: options[key] for key in (*_JOB_OPTIONS, *_LINK_OPTIONS) if key in options}
    with Adam([{"params": []}], **needed) as visitor:
        if visitor.resumed:
            # The run's own optimizer will find the job alive.
            if visitor.restored_from:
                options[_RESTORED_FROM] = visitor.restored_from
            return _own_resume_state(framework, visitor)
        visitor.close(delete=True)
    return None


def _own_resume_state(framework: str, optimizer: Optimizer) -> ResumeState:
    resume_state = ResumeState.decode(optimizer.user_state)
    if resume_state is None or resume_state.framework != framework:
        raise UsageError(
            f"job {optimizer._settings.job!r} was last stepped by "
            f"{resume_state.framework if resume_state else 'another program'}, so {framework} "
            "cannot tell where it stands; resume from a checkpoint, or remove it with "
            "`farstep job rm`"
        )
    return resume_state


class Run:
    """Making one is collective. `model` gives the names, and `root` is what the loop calls.

    It closes the runs that train any of its tensors, and the one that it `follows`.
    """

    def __init__(
        self,
        framework: str,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        options: dict[str, Any],
        *,
        cast: Cast,
        device: torch.device | None,
        root: nn.Module | None = None,
        sync_buffers: bool = True,
        rewinding: bool = False,
        follows: "Run | None" = None,
    ) -> None:
        require("a framework's training")
        accept(optimizer, options)
        self.model, self._framework = model, framework
        check_place(options)
        restored_from = options.pop(_RESTORED_FROM, None)
        names = (*_OWN_OPTIONS, EARLIER_PLACE)
        own = {key: options[key] for key in names if options.get(key) is not None}
        options = {key: value for key, value in options.items() if key not in names}
        if cast.dtype is torch.float16:
            options.setdefault("loss_scale", FP16_SCALE)
        if rewinding and options.get("job") and options.get("resume") is not False:
            options["resume"] = "auto"
        overlapped = own.get("overlap", True)
        if not overlapped and (needy := next((key for key in _NEED_OVERLAP if key in own), None)):
            raise UsageError(f"{needy}= needs the overlap; leave out either it or overlap=False")
        self.streaming = "device_memory" in own
        self._from_files = bool(files := options.get("init_from"))
        earlier = [*earlier_runs.rivals_of(optimizer), *filter(None, [follows])]
        # A model that is streamed may have no room for them on the host.
        masters = {} if files or self.streaming else earlier_runs.read_masters(earlier, model)
        for run in earlier:
            run.close(delete=run._only_holds_the_name(options.get("job")))
        trained = (p for _, p, _ in listed(optimizer.param_groups) if p.requires_grad)
        coarse = next((p for p in trained if is_rounded(p) and id(p) not in masters), None)
        were_fp32 = fp32_parameters(model)
        root = root or model
        files = _pretrained(files, model, device) if files else None
        if files and files.model:  # Like any other weights, they are then cast and broadcast.
            initialize_adapters(files.model)

        def serve(cast: Cast) -> Optimizer:
            if self.streaming:
                dtypes = cast.plan(model)
                return _stream(model, root, optimizer, options, own, files, dtypes, device)
            caster = WeightCaster(model, masters)
            with caster.set_aside(cast, device):
                initializer = WithFiles(caster, files) if files else caster
                return convert_optimizer(optimizer, model, {**options, "init_from": initializer})

        self.optimizer = _in_the_jobs_dtypes(serve, cast, options.get("job"))
        if overlapped and not self.streaming:
            window = own.get("gradient_memory")
            overlap(root, self.optimizer, own.get("delay_after"), gradient_memory=window)
        cast.note(model, were_fp32)

        self.optimizer._restored_from = self.optimizer._restored_from or restored_from
        session = self.optimizer._open_session()
        with session.handle.guard():
            session.begin()
        self._undo = session.at_close
        earlier_runs.runs.add(self)
        self._copies: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        for each in roots_of(root) if sync_buffers else ():
            if not any(map(is_dtensor, each.parameters())):
                self._undo.enter_context(each.register_forward_pre_hook(Hook(BufferSync())))
        self.guard(model)
        note_averaged_models(model)
        self._averages = AverageWatch(model, self.optimizer)
        scaler = GradScaler(self.optimizer)
        self.scaler = scaler if scaler.is_enabled() else None
        self.skipped = self._clipped = False
        self.device = next(model.parameters()).device

        self._name = world().broadcast("name the run", partial(secrets.token_hex, 4))
        self._rank = dist.get_rank() if dist.is_initialized() else 0
        self._fitness: dict[str, bool] = {}
        self._parts = {
            "random generators": Part(partial(random_state, self.device), self._put_random),
            "buffers": Part(self._buffers, self._put_buffers),
            "learning rates": Part(self._rates, self._put_rates),
        }
        # The step that the framework has to repeat before it may take another.
        self.replay: ResumeState | None = None
        if self.optimizer.resumed and not rewinding:
            self.replay = _own_resume_state(framework, self.optimizer)
        self.accumulation = Accumulation(self.optimizer, own, self.replay)
        afresh = not (rewinding or self.optimizer.resumed or files)
        if coarse is not None and afresh and self._rank == 0:
            warn(
                f"tensor {parameter_names(model).get(id(coarse))!r} starts from the 16 bits to "
                f"which an earlier training has rounded it, where {framework} would have kept "
                "fp32. To keep that, build the model anew, or have the earlier training include "
                "the tensor, and keep its trainer open and in a variable until this one, without "
                "device_memory=, has begun"
            )

    def parameters(self) -> Iterator[Tensor]:
        """The optimizer's."""
        return (param for _, param, _ in listed(self.optimizer.param_groups))

    def guard(self, model: nn.Module) -> None:
        """For any model that DDP would have wrapped."""
        refuse_gradients(model, self.optimizer, self._undo)

    def round_if_copy(self, model: nn.Module) -> None:
        """Has a copy of the trained model compute with weights that are rounded like its own."""
        if not self.optimizer._closed and model not in self._copies:
            self._copies.add(model)
            round_like(model, self.model, self._undo)

    def trained_names(self) -> set[str]:
        """The keys of the state dict that the job's masters cover, with all names of tied ones."""
        registry = self.optimizer._open_session().registry
        return {name for name, tensor in tensors_of(self.model).items() if registry.find(tensor)}

    def track(self, name: str, part: Part) -> None:
        self._parts[name] = part

    def track_stateful(self, name: str, owner: Any) -> None:
        self.track(name, Part(owner.state_dict, owner.load_state_dict))

    def accumulating(self) -> AbstractContextManager[None]:
        """For the backward passes of a step but the last."""
        return self.accumulation.early_pass()

    def clip(self, params: Iterable[Tensor], limit: float) -> None:
        """Has the next step clip the gradients, which `params` must all have."""
        given = {id(param) for param in params if param.grad is not None}
        if given != {id(param) for param in self.parameters() if param.grad is not None}:
            raise UsageError(
                "the servers clip by the norm of all of the optimizer's gradients, and of no "
                "others; pass exactly its parameters"
            )
        self.limit_next_norm(limit)

    def limit_next_norm(self, limit: float) -> None:
        """Has the next step clip all of the optimizer's gradients."""
        earlier = self.optimizer.max_grad_norm if self._clipped else None
        self.optimizer.max_grad_norm = min(limit, earlier or math.inf)
        self._clipped |= limit < math.inf

    def before_backward(self) -> None:
        if not self._clipped:
            return
        if any(param.grad is not None for param in self.parameters()):
            raise UsageError(
                "gradients were clipped and are now added to, but the servers clip only once, in "
                "the step; clip after the last backward pass of a step, which for Accelerate is "
                "under `if accelerator.sync_gradients:`"
            )
        self.optimizer.max_grad_norm, self._clipped = None, False  # They were thrown away.

    def check_optimizers(self, optimizers: Iterable[object]) -> None:
        """Those that the framework now means to step."""
        if [id(each) for each in optimizers] != [id(self.optimizer)]:
            raise UsageError(
                f"the optimizer was replaced while {self._framework} was training, but its state "
                "is on the servers; change its param_groups in place or call add_param_group(), "
                "or else end this training and start another"
            )

    def step(self, number: int, position: Callable[[], Any]) -> None:
        """`number` counts from 1. `position` says how the framework gets back to this step."""
        if self.replay:
            self._repeat(self.replay, number)
        else:
            self._averages.note_step()
            self.accumulation.before_step()
            parts = {name: part.get() for name, part in self._parts.items() if self._fits(name)}
            stamp = f"step {number} of run {self._name}"
            body = pack({**parts, "position": position(), KEY: self.accumulation.place})
            resume_state = ResumeState(self._framework, stamp, number, self._rank, body)
            self.optimizer.user_state = resume_state.encode()
            self.optimizer.step()
            assert self.optimizer.last_step
            self.skipped = self.optimizer.last_step.skipped
        self.optimizer.max_grad_norm, self._clipped = None, False

    def synchronize(self) -> None:
        """A closed run has left the model its newest weights."""
        if not self.optimizer._closed:
            self.optimizer.synchronize()

    @property
    def resume_state(self) -> ResumeState | None:
        """Of the last step."""
        return ResumeState.decode(self.optimizer.user_state)

    @property
    def stamp(self) -> str:
        return self.resume_state.stamp if self.resume_state else ""

    @property
    def applied_steps(self) -> int:
        return self.optimizer._open_session().handle.job.progress().step

    def save(self, folder: Path) -> PendingSave:
        if self.replay:
            raise UsageError(
                f"the job is at step {self.replay.step}, which the resumed loop has yet to reach, "
                "so a checkpoint would mix two points in time; save after the next step"
            )
        return self.optimizer.save(folder, wait=False)

    def load(self, folder: Path) -> None:
        """Collective. Rewinds the job, whatever it was."""
        self.optimizer.load(folder)
        self.accumulation.follow(self.resume_state)
        # The files have filled the buffers since the framework loaded them.
        if (
            self._from_files
            and self.resume_state
            and "buffers" in (parts := self.resume_state.parts)
        ):
            self._put_buffers(parts["buffers"])
        self.replay = None

    def close(self, delete: bool = False) -> None:
        """Collective. The model keeps its weights."""
        if self.streaming and not self.optimizer._closed:
            streaming.close_and_keep(self.model, self.optimizer, delete)
        self.optimizer.close(delete)

    def _only_holds_the_name(self, job: str | None) -> bool:
        """Whether it has that job, with no step in it, as a rate finder leaves it."""
        if self.optimizer._settings.job == job and not self.resume_state:
            with suppress(Error):  # It is closed or lost.
                return self.applied_steps == 0
        return False

    def _repeat(self, resume_state: ResumeState, number: int) -> None:
        if number > resume_state.step:
            raise UsageError(
                f"the job is at step {resume_state.step}, but {self._framework} is at step "
                f"{number}, which mixes two points in time; resume from a checkpoint"
            )
        self.optimizer.zero_grad()
        if number < resume_state.step:
            return
        saved = resume_state.parts
        for name, part in self._parts.items():
            if name in saved:
                part.put(saved[name])
            elif name.startswith("scheduler"):
                raise UsageError(f"the job has not kept its {name}; resume from a checkpoint")
            else:
                warn(f"the job has not kept the {name}, so that has not been resumed")
        self.skipped = self.optimizer._open_session().handle.job.progress().skips_in_a_row > 0
        self.replay = None

    def _fits(self, name: str) -> bool:
        if name not in self._fitness:
            reason = why_unfit(self._parts[name].get())
            self._fitness[name] = not reason
            if reason and self.optimizer._settings.job:
                warn(f"a resume of the live job will lack the {name}: {reason}")
        return self._fitness[name]

    def _put_random(self, state: dict[str, Any]) -> None:
        # A rank that is new has the first one's resume state, and must not repeat its dropout.
        if self.replay and self.replay.rank == self._rank:
            set_random_state(self.device, state)

    def _buffers(self) -> dict[str, Tensor]:
        return {
            plain_name(f"{prefix}.{name}"): buffer
            for prefix, module in self.model.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if is_persistent(module, name) and not is_dtensor(buffer)
        }

    def _put_buffers(self, saved: dict[str, Tensor]) -> None:
        for name, buffer in self._buffers().items():
            buffer.data.copy_(saved[name])

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _put_rates(self, rates: list[float]) -> None:
        if len(rates) != len(self.optimizer.param_groups):
            raise UsageError(
                f"the job had {len(rates)} parameter groups at its last step, but the optimizer "
                f"has {len(self.optimizer.param_groups)}; before the first step of a resume, add "
                "the groups that the training had added by then"
            )
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate


def _in_the_jobs_dtypes(
    serve: Callable[[Cast], Optimizer], cast: Cast, job: str | None
) -> Optimizer:
    """Earlier versions cast more under autocast, and the dtypes of a job cannot change."""
    try:
        return serve(cast)
    except UsageError as error:
        if cast.is_needed or not cast.dtype or error.reason != "other_dtype":
            raise
        try:
            optimizer = serve(Cast(cast.dtype, "parameters"))
        except UsageError:
            raise error from None  # Which speaks of the dtypes that the script has chosen.
    warn(
        f"job {job!r} has its weights in {cast.dtype}, so the whole model is cast to that; to "
        "keep the model's own dtypes, save a checkpoint, remove the job with `farstep job rm`, "
        "and resume from the checkpoint"
    )
    return optimizer


def _pretrained(given: Any, model: nn.Module, device: torch.device | None) -> Pretrained:
    """A module that only wraps one network, as a LightningModule does, is not in the files."""
    whole = given if isinstance(given, Pretrained) else Pretrained(given)
    networks = [child for child in model.children() if any(True for _ in child.parameters())]
    if hasattr(model, "training_step") and len(networks) == 1 and not parameter_table(model):
        model = networks[0]
    return replace(whole, model=whole.model or model, device=whole.device or device)


def _stream(
    model: nn.Module,
    root: nn.Module,
    optimizer: torch.optim.Optimizer,
    options: dict[str, Any],
    own: dict[str, Any],
    files: Pretrained | None,
    dtypes: dict[int, torch.dtype],
    device: torch.device | None,
) -> Optimizer:
    if "delay_after" in own:
        raise UsageError(DELAY_REFUSED)
    budget = parse_size("device_memory", own["device_memory"])
    least, reason = streaming.least_budget(model, budget, dtypes)
    if isinstance(own["device_memory"], streaming.SoftBudget):
        budget = max(budget, 2 * least)
    check_budget(budget, least, reason)
    offloader = WeightOffloader(model, device or next(model.parameters()).device)
    with offloader.emptied(dtypes, files):
        served = convert_optimizer(optimizer, model, {**options, "init_from": offloader})
        broadcast(model.buffers())
        overlap(root, served, gradient_memory=own.get("gradient_memory"))
        streaming.start(offloader, root, served, budget, own.get("gather", True))
    return served
