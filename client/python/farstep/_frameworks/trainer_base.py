"""The part of the Trainer's integration that stands in for Transformers' own code.

In an adopted class it comes just before transformers.Trainer, so that the overrides of a subclass
such as TRL's still run, and reach Farstep through `super()`.
"""

import dataclasses
import json
import logging
import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from accelerate.utils import save_fsdp_model
from torch import nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState, TrainerState
from transformers.trainer_utils import rotate_checkpoints
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from .._compat import transformers as compat
from .._compat.features import require
from .._compat.interpreter import set_class
from .._deepspeed.config import Config
from .._deepspeed.schedule import wind_forward
from .._errors import CheckpointError, UsageError, warn
from .._optim.rules import Adam
from .._settings import parse_servers
from . import command
from .accelerator_base import AcceleratorBase
from .early_placement import EarlyPlacement
from .resume_state import Part, ResumeState
from .run import Run, check_untrained_use, live_resume_state, split_options
from .saved import read_on_first_rank, saved_names
from .stamps import STATE, agreed_stamp, write_stamp
from .trainer_deepspeed import read_config
from .trainer_saves import Background, check_checkpoint, list_checkpoints, newest_checkpoint
from .unmanaged_params import unmanaged_params
from .untrained import load_untrained

_log = logging.getLogger("farstep")
_NAME = "the Trainer"

if TYPE_CHECKING:
    _Base: Any = object  # Its annotations do not hold together.
else:
    _Base = transformers.Trainer


class TrainerBase(_Base):  # type: ignore[misc]
    # Names with two underscores are this class's alone, and cannot collide with other subclasses'.

    def _farstep_begin(self, arguments: dict[str, Any], background_saves: bool) -> None:
        """Precedes Transformers' constructor, and takes Farstep's options out of `arguments`."""
        require("its Trainer")
        self.__options = command.with_options(split_options(arguments))
        self.__in_background, self.__background = background_saves, Background()
        self.__live: ResumeState | None = None  # While the loop makes its way back to that.
        self.__early, self.__trained = EarlyPlacement(), False

    @property
    def _farstep_replays(self) -> bool:
        return self.__live is not None

    @property
    def farstep(self) -> Adam:
        """Farstep's optimizer, once training has begun."""
        return (self.__latest_run or self.__run).optimizer

    @property
    def __latest_run(self) -> Run | None:
        """A search has the accelerator forget it after each trial."""
        run: Run | None = self.accelerator.run or getattr(self.optimizer, "run", None)
        return run

    @property
    def __run(self) -> Run:
        run: Run = self.accelerator._needed_run()
        return run

    # Setting up

    def _farstep_read_arguments(self) -> None:
        """Before the accelerator is made."""
        args: Any = self.args
        if args.deepspeed and not getattr(args, "farstep_deepspeed", None):
            raise UsageError(
                "these TrainingArguments have started DeepSpeed; for Farstep to read its config, "
                "import TrainingArguments from farstep.transformers, or use `farstep run`"
            )
        if args.n_gpu > 1:
            raise UsageError(f"one process has {args.n_gpu} GPUs; launch one each, with torchrun")
        if getattr(args, "farstep_deepspeed", None):
            config = self._farstep_config()
            self.__options = {**config.options, **self.__options}
            if config.shard and not args.fsdp and "device_memory" not in self.__options:
                compat.turn_on_fsdp(args)

    def create_accelerator_and_postprocess(self) -> None:
        earlier = getattr(self, "accelerator", None)  # A search makes one for each trial.
        super().create_accelerator_and_postprocess()
        set_class(self.accelerator, AcceleratorBase)
        self.accelerator.shard_on_cpu(self.__fsdp_plugin)
        self.accelerator.set_up(_NAME, self.__options, self.__step)
        if earlier:
            self.accelerator.rewinding = earlier.rewinding
            self.accelerator.prepared_models = earlier.prepared_models
        self.is_fsdp_enabled: bool = self.accelerator.is_fsdp2

    def _farstep_config(self, steps: int | None = None) -> Config:
        return read_config(self.args, steps, bool(parse_servers(self.__options.get("servers"))))

    def _build_accelerator_args(self, **kwargs: Any) -> Any:
        self.__fsdp_plugin = kwargs.get("fsdp_plugin")
        return super()._build_accelerator_args(**kwargs)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """From the start of training, the accelerator moves the trained model, in 16 bits."""
        if getattr(self, "model", model) is not model:  # Such as a subclass's teacher.
            super()._move_model_to_device(model, device)
        elif not self.__trained and getattr(model, "hf_device_map", None) is None:
            self.__early.place(model, device, self.__options)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if self.accelerator.run is None:
            check_untrained_use(self.model, self.__options, "eval_on_start=True")
        return super().evaluation_loop(*args, **kwargs)

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """From a checkpoint, that rewinds the job. Otherwise `resume=` goes on with a live one."""
        if type(self.accelerator) is not AcceleratorBase:
            raise UsageError(
                f"{type(self).__name__} makes an accelerator of its own, through which Farstep "
                "cannot step; have its create_accelerator_and_postprocess() call that of super()"
            )
        command.note_training(self, self.__options)
        checkpoint, output_dir = resume_from_checkpoint or None, Path(self.args.output_dir)
        if self.model_init is not None and self.__latest_run:
            # The next trial has a model of its own, and needs the last one's memory and name.
            self.__latest_run.close(delete=True)
            self.__options["resume"] = False
        if not checkpoint and self.accelerator.run is None and self.__options.get("resume"):
            self.__live = live_resume_state(_NAME, self.__options)
            if self.__live and trial is not None:
                self.__live = None
                raise UsageError(
                    f"job {self.__options['job']!r} has been trained already, perhaps by another "
                    "trial; for a search, remove it with `farstep job rm`, or choose another name"
                )
            # Starting afresh would let save_total_limit remove the work that has been saved.
            if (
                not self.__live
                and trial is None
                and read_on_first_rank(lambda: any(list_checkpoints(output_dir).values()))
            ):
                _log.warning("There is no live job; resuming from a checkpoint in %s.", output_dir)
                checkpoint = True
            else:
                self.__options["resume"] = self.__live is not None
        weights_alone = self.args.save_only_model
        if checkpoint is True:
            checkpoint = read_on_first_rank(
                lambda: str(newest_checkpoint(output_dir, weights_alone))
            )
        has_state = checkpoint and check_checkpoint(Path(checkpoint), weights_alone)
        self.accelerator.rewinding = bool(has_state)
        self.__trained = True
        self.__early.end(self.accelerator._dtype)
        try:
            with tempfile.TemporaryDirectory() as scratch:
                if self.__live:
                    checkpoint = self.__stand_in_checkpoint(self.__live, Path(scratch))
                return super().train(checkpoint and str(checkpoint), trial, *args, **kwargs)
        finally:
            self.__live = None

    # Stepping

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # From its last checkpoint, as after a requeue, the Trainer would take one step more.
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **kwargs)

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        return self.__norm(self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        return self.__norm(torch.inf) if grad_norm is None else grad_norm

    def __norm(self, limit: float) -> Any:
        # A wrapper that passes the step on has the same groups.
        if self.optimizer.param_groups is not self.__run.optimizer.param_groups:
            self.__run.check_optimizers([self.optimizer])
        params = self.__run.parameters()
        return None if self.__live else self.accelerator.clip_grad_norm_(params, limit)

    def __step(self, run: Run) -> None:
        if not run.optimizer._stepped:
            unseen = unmanaged_params(run.model, run.optimizer)
            if name := next((name for name, p in unseen.items() if p.grad is not None), None):
                warn(
                    f"tensor {name!r} has a gradient but is not in the optimizer, so grad_norm and "
                    "max_grad_norm leave it out; call requires_grad_(False) on all such tensors"
                )
        run.track_stateful("scheduler", self.lr_scheduler)
        run.track("counters", Part(self.__counters, self.__put_counters))
        for index, callback in enumerate(self.callback_handler.callbacks):
            if isinstance(callback, ExportableState):
                name = f"state of callback {index}, {type(callback).__name__}"
                run.track(name, Part(callback.state, partial(_put_callback, callback)))
        run.step(self.state.global_step + 1, self.__position)
        self.__live = run.replay
        self.__background.finish(wait=False)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self.__background.finish()
        self.farstep.synchronize()
        return super()._finalize_training(*args, **kwargs)

    # A live job

    def __position(self) -> str:
        # Subclasses hang more on the state, which the Trainer could not load.
        fields = {
            each.name: getattr(self.state, each.name) for each in dataclasses.fields(self.state)
        }
        # The history would make every step slower than the one before.
        return json.dumps({**fields, "log_history": []})

    def __counters(self) -> dict[str, Any]:
        return compat.logging_counters(self) | {"tokens": self.state.num_input_tokens_seen}

    def __put_counters(self, saved: dict[str, Any]) -> None:
        compat.set_logging_counters(self, saved)
        self.state.num_input_tokens_seen = saved["tokens"]

    def __stand_in_checkpoint(self, resume_state: ResumeState, folder: Path) -> Path:
        """With it the Trainer starts one step before the resume state. See `_frameworks.run`."""
        state = json.loads(resume_state.parts["position"])
        for saved, whole in list_checkpoints(Path(self.args.output_dir)).items():
            if whole:
                history = TrainerState.load_from_json(str(saved / TRAINER_STATE_NAME)).log_history
                state["log_history"] = [
                    entry for entry in history if entry["step"] < resume_state.step
                ]
                break
        (folder / TRAINER_STATE_NAME).write_text(json.dumps(state))
        return folder

    def _load_callback_state(self) -> None:
        if not self.__live:
            super()._load_callback_state()

    # Checkpoints

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        if self.accelerator.run:
            self.__run.synchronize()
        super().save_model(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        streaming = self.accelerator.run and self.__run.streaming
        if (
            state_dict is None
            and streaming
            and self.args.should_save
            and hasattr(self.model, "peft_config")
        ):
            # PEFT would copy the whole base model, only to pick out the adapters.
            named = self.model.state_dict(keep_vars=True).items()
            state_dict = {
                name: tensor.detach().to("cpu", copy=True) if tensor.requires_grad else tensor
                for name, tensor in named
            }
        super()._save(output_dir, state_dict)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self.__background.finish()
        limit = self.args.save_total_limit
        try:
            super()._save_checkpoint(*args, **kwargs)
        finally:
            self.args.save_total_limit = limit

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        folder, limit = Path(output_dir), self.args.save_total_limit

        def rotate() -> None:
            if self.args.should_save:
                rotate_checkpoints(
                    str(folder.parent), limit, self.state.best_model_checkpoint, True
                )

        if self.args.should_save:
            folder.mkdir(parents=True, exist_ok=True)
            write_stamp(folder / OPTIMIZER_NAME, self.__run)
            torch.save(self.lr_scheduler.state_dict(), folder / SCHEDULER_NAME)
        if self.is_fsdp_enabled:
            plugin = self.accelerator.state.fsdp_plugin
            save_fsdp_model(plugin, self.accelerator, self.model, output_dir, adapter_only=True)
        save = self.__run.save(folder / STATE)
        if self.args.push_to_hub or not self.__in_background:
            save.wait()  # So trainer_state.json, which follows, marks a whole checkpoint.
        else:
            self.__background.start(save, rotate)
            self.args.save_total_limit = None  # Until `_save_checkpoint` returns.

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self.__live:
            return
        folder, module = Path(resume_from_checkpoint), model or self.model
        files = [folder / name for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)]
        ours = agreed_stamp(folder / OPTIMIZER_NAME) is not None
        imported = not ours and (folder / STATE).is_dir()
        if (ours or imported) and (file := next(filter(Path.is_file, files), None)):
            load_untrained(module, file, saved_names(folder / STATE))
        elif not imported:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or self.__live:
            return
        folder = Path(checkpoint)
        if not read_on_first_rank((folder / STATE).is_dir):  # The Trainer's own.
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        self.__run.load(folder / STATE)
        if self.__run.applied_steps > self.state.global_step:
            raise CheckpointError(f"{folder / STATE} is of a later step than the rest of {folder}")
        if (folder / SCHEDULER_NAME).is_file():
            self.lr_scheduler.load_state_dict(
                torch.load(folder / SCHEDULER_NAME, weights_only=True)
            )
        else:
            wind_forward(self.lr_scheduler, self.__run.applied_steps)


def _put_callback(callback: object, state: dict[str, Any]) -> None:
    vars(callback).update(state.get("attributes", {}))
