"""The loop that DeepSpeed's users have written: `engine(batch)`, `backward`, `step` and saves."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .._compat.tensors import tree_map_only
from .._deepspeed.config import Config
from .._deepspeed.file import Source
from .._deepspeed.optimizer import OptimizerBlock
from .._deepspeed.schedule import Scheduler, wind_forward
from .._errors import CheckpointError, UsageError
from .._job.bootstrap import is_first_rank, world
from .._job.packing import pack, unpack
from .._loading.pretrained import FilePath
from .._overlap.overlap import Overlap
from .._settings import parse_servers
from .cast import Cast
from .recipe import optimizer_of
from .resume_state import random_state, set_random_state
from .run import Run, split_options
from .saved import check_saved, read_on_first_rank, saved_names
from .untrained import gather, load_untrained, save_untrained, tensors_of

_STATE, _OWN, _UNTRAINED = "farstep", "engine.pt", "untrained.safetensors"


def from_deepspeed_config(
    model: nn.Module,
    config: Source,
    *,
    model_parameters: Iterable[Any] | None = None,
    optimizer: Optimizer | None = None,
    lr_scheduler: Any = None,
    auto: Mapping[str, Any] | None = None,
    **options: Any,
) -> "Engine":
    """Stands in for `deepspeed.initialize`. Collective; starts torch.distributed if that is due.

    config: The path of a DeepSpeed config, or its contents.
    model_parameters: Parameters, or groups of them. By default the model's trainable ones.
    optimizer: Any that the integrations take, in place of the config's.
    lr_scheduler: A scheduler of that optimizer's, or a function from an optimizer to one.
    auto: What "auto" stands for, by key, such as {"lr": 1e-5, "bf16.enabled": True}.
    options: `servers`, `job`, `resume` and the others of docs/frameworks.md.

    Notes:

    The file may have comments and trailing commas. "Adam" means AdamW unless `adam_w_mode` is
    false. With no optimizer at all, it is AdamW without decay, at the scheduler's or `auto`'s rate.

    Where `auto` has no value, "auto" is refused for `lr`, `warmup_num_steps` and `total_num_steps`.
    For `bf16.enabled` and `fp16.enabled` it is whether the model has that dtype, for
    `warmup_max_lr` it is `lr`, and elsewhere it is DeepSpeed's default.

    Any key that Farstep can neither apply nor do without is refused by name.
    """
    own = split_options(options)
    if options:
        raise UsageError(f"from_deepspeed_config has no argument {next(iter(options))!r}")
    ranks = (
        dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
    )
    native = next((param.dtype for param in model.parameters()), None)
    remote = bool(parse_servers(own.get("servers")))
    settings = Config(config, auto or {}, ranks, native=native, remote=remote)
    if optimizer is None and settings.lr is None:
        raise UsageError(
            "the config has no optimizer block, and no rate; pass optimizer=, or auto={'lr': ...}"
        )
    device = _join(ranks)
    if is_first_rank():
        settings.log()
    if optimizer is None:
        trainable = [param for param in model.parameters() if param.requires_grad]
        adamw = OptimizerBlock("Adam", {"lr": settings.lr, "decoupled_weight_decay": True})
        given = trainable if model_parameters is None else model_parameters
        optimizer = optimizer_of(settings.optimizer or adamw, given)
    if settings.shard and "device_memory" not in own:
        _shard(model, optimizer, device)
    return Engine(model, optimizer, lr_scheduler, settings, {**settings.options, **own}, device)


def _join(ranks: int) -> torch.device:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device(
            "cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        )
        torch.cuda.set_device(device)
    if ranks > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def _shard(model: nn.Module, optimizer: Optimizer, device: torch.device) -> None:
    """Stage 3, by FSDP2: each entry of an outermost ModuleList is gathered on its own."""
    from torch.distributed.fsdp import fully_shard

    def blocks(module: nn.Module) -> list[nn.Module]:
        if isinstance(module, nn.ModuleList):
            return [each for each in module if not isinstance(each, nn.ModuleList | nn.ModuleDict)]
        return [block for child in module.children() for block in blocks(child)]

    names = {id(param): name for name, param in model.named_parameters()}
    for param in (param for param in model.parameters() if not param.is_meta):
        value = param.detach().to(device).contiguous()
        dist.broadcast(value, 0)
        param.data.copy_(value)
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    for module in dict.fromkeys([*blocks(model), model]):
        fully_shard(module, mesh=mesh)
    for group in optimizer.param_groups:
        group["params"] = [model.get_parameter(names[id(param)]) for param in group["params"]]


class Engine(nn.Module):
    """Calls the model, and has the model's attributes.

    backward, step, compile, save_checkpoint, load_checkpoint, save_16bit_model: Methods, as
        DeepSpeed's.
    module, optimizer, lr_scheduler, device, global_steps, skipped_steps, local_rank, global_rank,
        world_size: Attributes, as DeepSpeed's.
    report: For each key of the config, its `key`, `value`, `verdict` and `note`.

    Notes:

    There is no data loader, and a plain `loss.backward()` is refused. From stage 2 on, so is a
    backward pass through another engine's module between that one's micro-batches, as in a GAN.
    Freeze that module for the pass.

    `client_state` is rank 0's, and must be plain data. `load_optimizer_states=False` and
    `load_module_only=True` need an engine that has taken no step. Resuming a live job brings back
    `global_steps`, the scheduler, the buffers and the random generators.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        scheduler: Any,
        config: Config,
        options: dict[str, Any],
        device: torch.device,
    ) -> None:
        super().__init__()
        self.module, self.device, self.report, self._config = model, device, config.report, config
        # Before the job may bring its own rates.
        if callable(scheduler):
            scheduler = scheduler(optimizer)
        self.lr_scheduler = scheduler or (config.schedule and Scheduler(optimizer, config.schedule))
        run = self._run = Run(
            "Engine",
            model,
            optimizer,
            options,
            cast=Cast(config.dtype, "parameters"),
            device=device,
        )
        self.optimizer = run.optimizer
        self.global_steps = self._passes = self._pushes_then = 0
        self._steps_before = 0  # Applied before the optimizer's state began afresh.
        self._backed = False  # Since the last call of `step`.
        self._sent: list[tuple[Tensor, Tensor]] = []  # Each parameter, and its p.grad.
        self.local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        self.global_rank = dist.get_rank() if dist.is_initialized() else 0
        self.world_size = dist.get_world_size() if dist.is_initialized() else 1
        if self.lr_scheduler:
            run.track_stateful("scheduler", self.lr_scheduler)
        if run.replay:
            self.global_steps = run.replay.step - 1
            self._take_step()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        def cast(tensor: Tensor) -> Tensor:
            return tensor.half() if tensor.is_floating_point() else tensor

        if self._config.cast_inputs:
            args, kwargs = tree_map_only(Tensor, cast, (args, kwargs))
        return self.module(*args, **kwargs)

    def compile(
        self,
        backend: Any = "inductor",
        compile_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """As DeepSpeed's, it compiles the model in place. `options` go to torch.compile too."""
        if self._run.streaming:
            raise UsageError(
                "compiled code takes all of its weights at once, but these are streamed; leave "
                "out either engine.compile(), or offload_param and device_memory="
            )
        self.module.compile(**{**(compile_kwargs or {}), **options, "backend": backend})

    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        """Divides the loss by the accumulation steps, and returns that."""
        loss = loss / self._config.passes if scale_wrt_gas else loss
        self._run.check_optimizers([self.optimizer])
        # From stage 2 on, DeepSpeed's sums are out of zero_grad()'s reach.
        if self._sent and (self._pushes() != self._pushes_then or self._has_gradients()):
            raise UsageError(
                "another backward pass has reached this engine's parameters between two of its "
                "micro-batches; call requires_grad_(False) on its module for that pass, as a GAN "
                "does with its critic"
            )
        while self._sent:
            param, gradient = self._sent.pop()
            param.grad = gradient
        self._backed = True
        with ExitStack() as stack:
            if not self.is_gradient_accumulation_boundary():
                stack.enter_context(self._run.accumulating())
            self.optimizer.scale(loss).backward(retain_graph=retain_graph)
        return loss

    def step(self) -> None:
        """Follows every backward pass, and steps the optimizer and the scheduler when it is due."""
        if not self._backed:
            raise UsageError(
                "engine.step() must follow engine.backward(loss), which scales the loss; call that "
                "in place of loss.backward()"
            )
        due = self.is_gradient_accumulation_boundary()
        self._passes, self._backed = 0 if due else self._passes + 1, False
        if due:
            self._take_step()
        elif self._config.stage >= 2:
            if schedule := self.optimizer._open_session().schedule:
                schedule.end_pass()  # Later it would take the missing p.grad for a zero_grad().
            self._sent = [(p, p.grad) for p in self.module.parameters() if p.grad is not None]
            for param, _ in self._sent:
                param.grad = None
            self._pushes_then = self._pushes()

    def _pushes(self) -> int:
        schedule = self.optimizer._open_session().schedule
        return schedule.passes if isinstance(schedule, Overlap) else 0

    def _has_gradients(self) -> bool:
        return any(param.grad is not None for param, _ in self._sent)

    def _take_step(self) -> None:
        self.optimizer.max_grad_norm = self._config.max_grad_norm or None
        self._run.step(self.global_steps + 1, dict)
        self.optimizer.zero_grad()
        self.global_steps += 1
        if self.lr_scheduler and not self._run.skipped:
            self.lr_scheduler.step()

    def is_gradient_accumulation_boundary(self) -> bool:
        return self._passes + 1 == self._config.passes

    def gradient_accumulation_steps(self) -> int:
        return self._config.passes

    def train_micro_batch_size_per_gpu(self) -> int | None:
        return self._config.micro_batch

    def train_batch_size(self) -> int | None:
        micro = self._config.micro_batch
        return micro and micro * self._config.passes * self.world_size

    def fp16_enabled(self) -> bool:
        return self._config.dtype is torch.float16

    def bfloat16_enabled(self) -> bool:
        return self._config.dtype is torch.bfloat16

    def was_step_applied(self) -> bool:
        return self.global_steps > 0 and not self._passes and not self._run.skipped

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def get_global_grad_norm(self) -> float | None:
        return self.optimizer.last_step.grad_norm if self.optimizer.last_step else None

    @property
    def skipped_steps(self) -> int:
        return self.global_steps - self._steps_before - self._run.applied_steps

    def save_checkpoint(
        self, save_dir: FilePath, tag: object = None, client_state: Mapping[str, Any] | None = None
    ) -> None:
        """Collective, between steps. Writes `save_dir`/`tag`, and then names that in `latest`."""
        if self._passes:
            raise UsageError("gradients are being accumulated; save after the step that uses them")
        name = f"global_step{self.global_steps}" if tag is None else str(tag)
        folder = Path(save_dir).expanduser() / name
        ranks = world(self.optimizer._settings.timeout)
        generators = ranks.all_gather("save a checkpoint", random_state(self.device))
        own = {
            "stamp": self._run.stamp,
            "global_steps": self.global_steps,
            "scheduler": self.lr_scheduler.state_dict() if self.lr_scheduler else None,
            "generators": list(generators.values()),
            "client_state": dict(client_state or {}),
        }
        try:
            unpack(pack(own))
        except Exception as error:  # Pickling may raise anything.
            raise UsageError(
                "client_state and the scheduler's state may hold only what "
                "torch.load(weights_only=True) reads, such as tensors, numbers, text and dicts"
            ) from error
        self._run.save(folder / _STATE).wait()
        save_untrained(self.module, folder / _UNTRAINED, self._run.trained_names())

        def publish() -> None:
            _replace(folder / _OWN, lambda path: torch.save(own, path))
            _replace(folder.parent / "latest", lambda path: path.write_text(name))

        world().broadcast("finish a checkpoint", publish)

    def save_16bit_model(
        self, save_dir: FilePath, save_filename: str = "pytorch_model.bin"
    ) -> bool:
        """Collective. The first rank gathers the whole state dict in its host's memory."""
        path = Path(save_dir).expanduser() / save_filename
        whole = gather(tensors_of(self.module))

        def write() -> bool:
            path.parent.mkdir(parents=True, exist_ok=True)
            _replace(path, lambda draft: torch.save(whole, draft))
            return True

        return world().broadcast("save the model", write)

    def load_checkpoint(
        self,
        load_dir: FilePath,
        tag: object = None,
        *,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Collective. Returns the folder and the client's state, or two Nones if there is none.

        `load_dir` may also be what `farstep checkpoint import` has written.
        """
        with_state = load_optimizer_states and not load_module_only
        scheduler = self.lr_scheduler if load_lr_scheduler_states and not load_module_only else None
        if not with_state and self._run.applied_steps:
            raise UsageError(
                "the weights alone can be loaded only before the first step; make a new engine"
            )
        found = read_on_first_rank(lambda: _find(Path(load_dir).expanduser(), tag))
        if found is None:
            return None, None
        folder = Path(found)
        self._passes, self._sent = 0, []
        self.optimizer.zero_grad()
        fresh = None if with_state else self.optimizer.state_dict()
        own: dict[str, Any] = {"client_state": {}, "generators": []}
        if read_on_first_rank((folder / "manifest.json").exists):
            self._run.load(folder)
            own["global_steps"] = self._run.applied_steps
            if scheduler:
                wind_forward(scheduler, own["global_steps"])
        else:
            own = read_on_first_rank(lambda: torch.load(folder / _OWN, "cpu", weights_only=True))
            check_saved(folder / _STATE, own["stamp"])
            self._run.load(folder / _STATE)
            load_untrained(self.module, folder / _UNTRAINED, saved_names(folder / _STATE))
            if scheduler and own["scheduler"]:
                scheduler.load_state_dict(own["scheduler"])
        applied = self._run.applied_steps
        if fresh is not None:
            self.optimizer.user_state = b""
            self.optimizer.load_state_dict(fresh)
            self._run.accumulation.follow(None)
            if scheduler:
                for group, rate in zip(
                    self.optimizer.param_groups, scheduler.get_last_lr(), strict=True
                ):
                    group["lr"] = rate
        if not load_module_only:
            self.global_steps = own["global_steps"]
            self._steps_before = applied - self._run.applied_steps
            for state in own["generators"][self.global_rank :][:1]:
                set_random_state(self.device, state)
        return str(folder), own["client_state"]


def _replace(path: Path, write: Callable[[Path], object]) -> None:
    draft = path.with_name(f".{path.name}.part")
    write(draft)
    draft.replace(path)


def _find(root: Path, tag: object) -> str | None:
    if tag is None and (root / "latest").is_file():
        tag = (root / "latest").read_text().strip()
    folder = root if tag is None else root / str(tag)
    if (folder / _OWN).is_file() or (folder / "manifest.json").is_file():
        return str(folder)
    if any(folder.glob("*_states.pt")):
        raise CheckpointError(
            f"{folder} is DeepSpeed's; convert it with `farstep checkpoint import`, and load that"
        )
    if tag is not None:
        raise CheckpointError(f"there is no whole checkpoint in {folder}")
    return None
