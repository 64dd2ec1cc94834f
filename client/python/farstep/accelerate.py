"""Accelerate, with the optimizer on Farstep's servers. docs/frameworks.md is the manual."""

import re
from pathlib import Path
from typing import Any

from accelerate.utils import FullyShardedDataParallelPlugin, parse_flag_from_env
from torch import nn

from ._adoption.accelerator import STATE, Adopting, agreed_stamp, write_stamp
from ._adoption.cursor import Cursor
from ._adoption.run import Run, check_saved, split_options
from ._adoption.untrained import load_untrained, trained_names
from ._errors import CheckpointError, UsageError

__all__ = ["Accelerator"]

_OPTIMIZER_FILE = "optimizer.bin"


class Accelerator(Adopting):
    """accelerate.Accelerator, which also takes Farstep's options, such as `servers` and `job`.

    `prepare` puts the state of a torch.optim.AdamW or Adam on the servers. After a resume, go on
    from `epoch`, or with data of your own from `completed_steps`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = split_options(kwargs)
        if not kwargs.get("fsdp_plugin") and parse_flag_from_env("ACCELERATE_USE_FSDP"):
            kwargs["fsdp_plugin"] = FullyShardedDataParallelPlugin()
        super().__init__(*args, **kwargs)
        self.shard_on_cpu(kwargs.get("fsdp_plugin"))
        self.set_up("Accelerate", options, self._step)
        self._cursors: list[Cursor] = []
        self._completed = self._passes_before = 0
        self._places: dict[int, Any] = {}  # Where each loader is to start, by its index.
        self._asked = False

    @property
    def completed_steps(self) -> int:
        """Calls of `optimizer.step()` that were due, skipped ones included."""
        self._asked = True
        return self._completed

    @property
    def epoch(self) -> int:
        """The epoch at which the loop starts: 0, unless a job or a checkpoint was resumed."""
        self._asked = True
        return int(next((place["epoch"] for place in self._places.values()), 0))

    def prepare(self, *args: Any, device_placement: list[bool] | None = None) -> Any:
        before = self.run
        prepared = super().prepare(*args, device_placement=device_placement)
        self._cursors += map(Cursor, self._dataloaders[len(self._cursors) :])
        if self.run and not before and (point := self.run.replay):
            position = point.parts["position"]
            self._completed, self._asked = point.step - 1, False
            self._places = position["windows"]
            self.step = self._passes_before = position["passes"]
        self._send_loaders()
        return prepared

    def free_memory(self, *objects: Any) -> Any:
        self._cursors, self._places, self._completed, self._passes_before = [], {}, 0, 0
        return super().free_memory(*objects)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        rest = super().skip_first_batches(dataloader, num_batches)
        for loader, cursor in zip(self._dataloaders, self._cursors, strict=False):
            if loader is dataloader:
                cursor.due = None
                cursor.follow(rest, num_batches)
        return rest

    def _send_loaders(self) -> None:
        for index, cursor in enumerate(self._cursors):
            if index in self._places:
                cursor.due = self._places[index]

    def _step(self, run: Run) -> None:
        if run.replay and not self._asked:
            raise UsageError(
                f"the job was resumed at step {run.replay.step}, but the loop has not asked where "
                "to start; write `for epoch in range(accelerator.epoch, epochs)`, or start from "
                "accelerator.completed_steps"
            )
        for index, scheduler in enumerate(self._schedulers):
            run.track_stateful(f"scheduler {index}", scheduler)
        for index, custom in enumerate(self._custom_objects):
            run.track_stateful(f"registered object {index}", custom)
        run.step(self._completed + 1, self._position)
        self._completed, self._passes_before, self._places = self._completed + 1, self.step, {}
        for cursor in self._cursors:
            cursor.window = cursor.due = None

    def _position(self) -> dict[str, Any]:
        running = {index: cursor for index, cursor in enumerate(self._cursors) if cursor.after}
        return {
            "passes": self._passes_before,
            "windows": {index: cursor.window for index, cursor in running.items() if cursor.window},
            "after": {index: cursor.after for index, cursor in running.items()},
        }

    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Path:
        """As Accelerate's. The servers' state goes straight to a folder within."""
        run, optimizers = self._needed_run(), self._optimizers
        run.optimizer.synchronize()
        self._optimizers = []
        try:
            folder = Path(super().save_state(output_dir, *args, **kwargs))
        finally:
            self._optimizers = optimizers
        if self.is_main_process:
            write_stamp(folder / _OPTIMIZER_FILE, run.stamp)
        run.save(folder / STATE).wait()
        return folder

    def load_state(self, input_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        """As Accelerate's. It rewinds the job, and has the prepared loaders go on from there."""
        run, optimizers = self._needed_run(), self._optimizers
        folder = Path(input_dir).expanduser() if input_dir is not None else self._newest()
        stamp = agreed_stamp(folder / _OPTIMIZER_FILE)
        if stamp is None and not (folder / STATE).is_dir():  # Accelerate's own checkpoint.
            super().load_state(folder, *args, **kwargs)
            run.replay, self._places = None, {}
            self._completed = run.applied_steps
            return
        check_saved(folder / STATE, stamp or "")
        run.optimizer.synchronize()
        self._optimizers = []
        hook = self.register_load_state_pre_hook(self._load_models)
        try:
            super().load_state(folder, *args, **kwargs)
        finally:
            self._optimizers = optimizers
            hook.remove()
        run.load(folder / STATE)
        point = run.point
        self._completed, self._passes_before = point.step if point else 0, self.step
        self._places = point.parts["position"].get("after", {}) if point else {}
        self._send_loaders()

    def _load_models(self, models: list[nn.Module], folder: str) -> None:
        """Accelerate would read whole files, only for the masters to replace most of them."""
        path = Path(folder, "model.safetensors")
        if models == self._models and len(models) == 1 and path.is_file():
            load_untrained(models[0], path, trained_names(models[0]))
            models.clear()

    def _newest(self) -> Path:
        series = Path(self.project_dir or "") / "checkpoints"
        whole = [path.parents[1] for path in series.glob(f"checkpoint_*/{STATE}/manifest.json")]
        if not self.project_configuration.automatic_checkpoint_naming or not whole:
            raise CheckpointError(f"load_state() needs a folder, or a whole checkpoint in {series}")
        return max(whole, key=lambda path: [int(n) for n in re.findall(r"\d+", path.name)])
