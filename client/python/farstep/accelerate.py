"""Accelerate, with the optimizer on Farstep's servers. docs/frameworks.md is the manual."""

# ruff: noqa: E402
from ._compat.versions import check_versions

check_versions("accelerate")

from pathlib import Path
from typing import Any

import torch
from accelerate.utils import FullyShardedDataParallelPlugin, parse_flag_from_env
from torch import Tensor, nn
from torch.optim import Optimizer

from ._compat.accelerate import (
    loaders_of,
    models_of,
    registered_objects_of,
    schedulers_of,
    without_optimizers,
)
from ._errors import CheckpointError, UsageError
from ._frameworks import command
from ._frameworks.accelerator_base import AcceleratorBase
from ._frameworks.loader_position import LoaderPosition
from ._frameworks.run import Run, split_options
from ._frameworks.saved import check_saved, numbered_folders, saved_names, saved_stamp
from ._frameworks.stamps import PLACES_FILE, STATE, agreed_stamp, write_stamp
from ._frameworks.untrained import load_untrained
from ._optim.rules import SGD
from ._settings import count

__all__ = ["Accelerator"]

_OPTIMIZER_FILE = "optimizer.bin"


class Accelerator(AcceleratorBase):
    """accelerate.Accelerator, which also takes Farstep's options, such as `servers` and `job`.

    Notes:

    A loop that reads neither `epoch` nor `completed_steps` gets an error from a live job, and after
    `load_state` its loaders are left alone. An epoch is a pass over a loader that trains, so a loop
    that cuts its epochs short must count their batches from `completed_steps`. `epoch` raises where
    it is unknown: after a checkpoint of Accelerate's own, or if several loaders train in turns. The
    loss of the step that a live resume repeats is of the newer weights.

    The result of `clip_grad_norm_` raises if it is read before the step. The norm leaves out
    tensors that are not the optimizer's. With `overlap=False`, gradients are this rank's own until
    the step, and carry the loss scale. fp16 uses GradScaler's settings unless `loss_scale=` is
    given.

    A prepared copy of the trained model, such as DPO's reference, keeps its fp32 weights and rounds
    them for each forward pass, so that the two compute alike.

    `prepare` puts the optimizer's state on the servers. After a resume, go on from `epoch`, or with
    data of your own from `completed_steps`. Accelerate's own checkpoint of SGD or Lion may count no
    steps, so after loading one, set `completed_steps`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = command.with_options(split_options(kwargs))
        if not kwargs.get("fsdp_plugin") and parse_flag_from_env("ACCELERATE_USE_FSDP"):
            kwargs["fsdp_plugin"] = FullyShardedDataParallelPlugin()
        super().__init__(*args, **kwargs)
        self.shard_on_cpu(kwargs.get("fsdp_plugin"))
        self.set_up("Accelerate", options, self._step)
        self._loader_positions: list[LoaderPosition] = []
        self._completed = self._passes_before = 0
        self._places: dict[int, Any] = {}  # Where each loader is to start, by its index.
        self._asked = False
        self._uncounted = False  # A checkpoint was loaded that does not say which step it is of.
        self._resumed = False  # And no step has been taken since.
        self._in_turns = False  # Several loaders train, and not all in the last step.

    @property
    def completed_steps(self) -> int:
        """Calls of `optimizer.step()` that were due, skipped ones included."""
        if self._uncounted:
            raise UsageError(
                "Accelerate's own checkpoint of this optimizer does not count its steps; set "
                "accelerator.completed_steps after load_state()"
            )
        self._note_asked()
        return self._completed

    @completed_steps.setter
    def completed_steps(self, steps: int) -> None:
        if not self._uncounted:
            raise UsageError(
                "completed_steps can be set only after loading a checkpoint that does not count "
                "its steps, as Accelerate's own of SGD or Lion"
            )
        self._completed, self._uncounted = count("completed_steps", steps, 0), False
        self._resumed = steps > 0

    @property
    def epoch(self) -> int:
        """The epoch at which the loop starts: 0, unless a job or a checkpoint was resumed."""
        self._note_asked()
        epoch = next((place["epoch"] for place in self._places.values()), None)
        if epoch is None and self._resumed:
            raise UsageError(
                "the epoch is known only if the same prepared loaders fed every step, under "
                "Farstep's Accelerator; find your place from accelerator.completed_steps"
            )
        return int(epoch or 0)

    def prepare(self, *args: Any, device_placement: list[bool] | None = None) -> Any:
        before = self.run
        if not before and any(isinstance(each, Optimizer) for each in args):
            if command.settings().get("deepspeed"):
                raise UsageError(command.DEEPSPEED_REFUSED)
            command.note_training(self, self.farstep_options)
        prepared = super().prepare(*args, device_placement=device_placement)
        known = len(self._loader_positions)
        self._loader_positions += map(LoaderPosition, loaders_of(self)[known:])
        if self.run and not before and (resume_state := self.run.replay):
            position = resume_state.parts["position"]
            self.step = position["passes"]
            self._rewind(resume_state.step - 1, position["windows"])
        if self._asked:
            self._send_loaders(known)
        return prepared

    def free_memory(self, *objects: Any) -> Any:
        self._loader_positions, self._places, self._completed, self._passes_before = [], {}, 0, 0
        self._resumed = self._in_turns = self._uncounted = False
        return super().free_memory(*objects)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        rest = super().skip_first_batches(dataloader, num_batches)
        for loader, loader_position in zip(loaders_of(self), self._loader_positions, strict=False):
            if loader is dataloader:
                loader_position.follow(rest, num_batches)
        return rest

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        self._note_backward()
        super().backward(loss, **kwargs)

    def _note_backward(self) -> None:
        for loader_position in self._loader_positions:
            loader_position.note_backward()
        if self._loader_positions and not any(
            loader_position.window for loader_position in self._loader_positions
        ):
            max(
                self._loader_positions, key=lambda loader_position: loader_position.latest
            ).note_backward(even_if_over=True)

    def _note_asked(self) -> None:
        """Only a loop that asks where it stands is moved. Any other finds its own place."""
        if not self._asked:
            self._asked = True
            self._send_loaders(0)

    def _send_loaders(self, first: int) -> None:
        for index, loader_position in enumerate(self._loader_positions[first:], first):
            loader_position.due = self._places.get(index)

    def _step(self, run: Run) -> None:
        if run.replay and not self._asked:
            raise UsageError(
                f"the job was resumed at step {run.replay.step}, but the loop has not asked where "
                "to start; write `for epoch in range(accelerator.epoch, epochs)`, or start from "
                "accelerator.completed_steps"
            )
        for index, scheduler in enumerate(schedulers_of(self)):
            run.track_stateful(f"scheduler {index}", scheduler)
        for index, custom in enumerate(registered_objects_of(self)):
            run.track_stateful(f"registered object {index}", custom)
        self._note_backward()
        self._in_turns |= any(c.has_trained and not c.window for c in self._loader_positions)
        run.step(self._completed + 1, self._position)
        self._resumed = False
        self._completed, self._passes_before, self._places = self._completed + 1, self.step, {}
        for loader_position in self._loader_positions:
            loader_position.note_step()

    def _position(self) -> dict[str, Any]:
        windows = {index: c.window for index, c in enumerate(self._loader_positions) if c.window}
        return {"passes": self._passes_before, "windows": {} if self._in_turns else windows}

    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Path:
        """As Accelerate's, and of the last step. The servers' state goes to a folder within."""
        run, passes = self._needed_run(), self.step
        run.optimizer.synchronize()
        # Gradients that are being accumulated are not saved, so their passes will be run again.
        self.step = self._passes_before
        try:
            with without_optimizers(self):
                folder = Path(super().save_state(output_dir, *args, **kwargs))
        finally:
            self.step = passes
        places = {
            index: c.next_step for index, c in enumerate(self._loader_positions) if c.next_step
        }
        folder.mkdir(parents=True, exist_ok=True)
        places = {} if self._in_turns else self._places | places
        torch.save(places, folder / PLACES_FILE.format(self.process_index))
        if self.is_main_process:
            write_stamp(folder / _OPTIMIZER_FILE, run)
        run.save(folder / STATE).wait()
        return folder

    def load_state(self, input_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        """As Accelerate's. It rewinds the job, and reading `epoch` then rewinds the loaders."""
        run = self._needed_run()
        folder = Path(input_dir).expanduser() if input_dir is not None else self._newest()
        stamp = agreed_stamp(folder / _OPTIMIZER_FILE)
        if stamp is None and not (folder / STATE).is_dir():  # Accelerate's own checkpoint.
            counted: list[bool] = []
            with run.optimizer.register_load_state_dict_pre_hook(
                lambda _, saved: counted.extend("step" in e for e in saved["state"].values()),
                prepend=True,
            ):
                super().load_state(folder, *args, **kwargs)
            run.replay = None
            # Adam has no state only before its first step, and SGD without momentum never has.
            uncounted = not all(counted) if counted else isinstance(run.optimizer, SGD)
            self._rewind(max(run.applied_steps, uncounted), {})
            self._uncounted = uncounted
            return
        check_saved(folder / STATE, stamp or "")
        run.optimizer.synchronize()
        with without_optimizers(self), self.register_load_state_pre_hook(self._load_models):
            super().load_state(folder, *args, **kwargs)
        run.load(folder / STATE)
        # A rank that is new takes the first one's places.
        files = (folder / PLACES_FILE.format(rank) for rank in (self.process_index, 0))
        file = next(filter(Path.is_file, files), None)
        places = torch.load(file, weights_only=True) if file else {}
        self._rewind(run.resume_state.step if run.resume_state else 0, places)

    def _rewind(self, completed: int, places: dict[int, Any]) -> None:
        self._completed, self._passes_before = completed, self.step
        self._places, self._asked, self._uncounted = places, False, False
        self._resumed = bool(completed or self._needed_run().replay)
        for index, loader_position in enumerate(self._loader_positions):
            loader_position.rewind(
                places[index]["epoch"] if index in places else None if completed else 0
            )

    def _load_models(self, models: list[nn.Module], folder: str) -> None:
        """Accelerate would read whole files, only for the masters to replace most of them."""
        path = Path(folder, "model.safetensors")
        if models == models_of(self) and len(models) == 1 and path.is_file():
            load_untrained(models[0], path, saved_names(Path(folder, STATE)))
            models.clear()

    def _newest(self) -> Path:
        series = Path(self.project_dir or "") / "checkpoints"
        if self.project_configuration.automatic_checkpoint_naming:
            for folder in numbered_folders(series, "checkpoint_"):
                if saved_stamp(folder / STATE) is not None:
                    return folder
        raise CheckpointError(f"load_state() needs a folder, or a whole checkpoint in {series}")
