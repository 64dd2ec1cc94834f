"""Keeps Lightning's loop with the job: it resumes within an epoch, and a skip holds schedulers."""

import warnings
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from typing import Any

from .._compat.lightning import has_own_state, logged_steps, set_logged_steps, training_loaders
from .._compat.lightning_packages import find, package_of
from .._errors import warn
from .order import Order, order_of, set_order
from .resume_state import random_state, set_random_state
from .run import Run


class Loop:
    """Lightning has no hooks for either, so three methods of its epoch loop are wrapped."""

    def __init__(self, trainer: Any, run: Run, undo: ExitStack, served: object) -> None:
        """`served` is a callback whose state the job has in any case, or None."""
        self._trainer, self._run = trainer, run
        self._epochs, self._batches = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self.order: Order | None = None  # Of this epoch.
        self._before_batch: dict[str, Any] = {}
        self._resumed: dict[str, Any] | None = None  # What is left to do once the epoch starts.
        for name in ("reset", "on_run_start", "update_lr_schedulers"):
            wrapper = partial(getattr(self, f"_{name}"), getattr(self._batches, name))
            setattr(self._batches, name, wrapper)
            undo.callback(delattr, self._batches, name)

        for index, config in enumerate(trainer.lr_scheduler_configs):
            run.track_stateful(f"scheduler {index}", config.scheduler)
        if trainer.datamodule is not None:
            run.track_stateful("state of the data module", trainer.datamodule)
        for callback in trainer.callbacks:
            run.track_stateful(f"state of {callback.state_key}", callback)
        is_overridden = find(package_of(type(trainer)), "utilities.model_helpers:is_overridden")
        for owner in (trainer.lightning_module, *trainer.callbacks):
            lacking = owner is not served and is_overridden("on_save_checkpoint", owner)
            if run.optimizer._settings.job and lacking:
                warn(
                    f"a resume of the live job will lack what {type(owner).__name__} keeps with "
                    "on_save_checkpoint; pass ckpt_path= to bring that back"
                )

    def note_batch(self) -> None:
        """At its start, when it has been counted as ready."""
        loops = {"epochs": self._epochs.epoch_progress.state_dict(), "batches": self._progress()}
        self._before_batch = {**loops, "order": self.order}

    def position(self) -> dict[str, Any]:
        return self._before_batch

    def start_before(self, position: dict[str, Any]) -> None:
        """Has the loop begin the saved epoch anew, and go straight to the saved batch."""
        epochs, batches = deepcopy(position["epochs"]), deepcopy(position["batches"])
        for span in ("total", "current"):
            epochs[span] = dict.fromkeys(epochs[span], epochs[span]["processed"])
            batches["batch_progress"][span]["ready"] -= 1
        batches["batch_progress"]["is_last_batch"] = False
        self._epochs.epoch_progress.load_state_dict(epochs)
        self._put_progress(batches)
        self._resumed = {"order": position["order"], "batches": batches}

    def for_checkpoint(self) -> dict[str, Any]:
        """This rank's."""
        own = order_of(self._loaders(), shared=False)
        return {"order": self.order, "own": own, "random": random_state(self._run.device)}

    def start_after(self, saved: dict[str, Any]) -> None:
        """Lightning restores its counters from the checkpoint, but would repeat the batches."""
        self._resumed = saved

    def _loaders(self) -> list[Any]:
        return training_loaders(self._trainer) or []

    def _progress(self) -> dict[str, Any]:
        trackers = self._trackers().items()
        progress = {name: tracker.state_dict() for name, tracker in trackers}
        return progress | {"stepped": logged_steps(self._batches)}

    def _put_progress(self, progress: dict[str, Any]) -> None:
        for name, tracker in self._trackers().items():
            tracker.load_state_dict(progress[name])
        set_logged_steps(self._batches, progress["stepped"])

    def _trackers(self) -> dict[str, Any]:
        loop = self._batches
        return {
            "batch_progress": loop.batch_progress,
            "schedulers": loop.scheduler_progress,
            "automatic": loop.automatic_optimization.optim_progress,
            "manual": loop.manual_optimization.optim_step_progress,
        }

    def _reset(self, reset: Any) -> None:
        with warnings.catch_warnings():
            if self._resumed:
                warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended")
            reset()

    def _on_run_start(self, on_run_start: Any, fetcher: Any) -> None:
        loaders, (resumed, self._resumed) = self._loaders(), (self._resumed, None)
        if self._trainer.current_epoch > 0:
            self.order = order_of(loaders)
        on_run_start(fetcher)
        if resumed is None:
            return
        if "batches" in resumed:
            self._put_progress(resumed["batches"])
        taken = self._batches.batch_progress.current.ready
        # A loader without a length tells of its end only through the last batch.
        ended = self._batches.batch_progress.is_last_batch
        between_epochs = ended or not 0 < taken < self._trainer.num_training_batches
        if "random" in resumed and between_epochs:
            set_random_state(self._run.device, resumed["random"])
            set_order(loaders, resumed["own"])
            if not taken:
                self._restart(fetcher, order_of(loaders), 0)
            return
        # A loader with a state of its own has had that from the checkpoint.
        if "batches" in resumed or not all(map(has_own_state, loaders)):
            self._restart(fetcher, resumed["order"], taken)
        if "random" in resumed:
            set_random_state(self._run.device, resumed["random"])

    def _restart(self, fetcher: Any, order: Order, taken: int) -> None:
        self.order = order
        set_order(self._loaders(), order)
        iter(fetcher)
        for _ in range(taken):
            next(fetcher)

    def _update_lr_schedulers(self, update: Any, interval: str, **options: Any) -> None:
        if interval != "step" or not self._run.skipped:
            update(interval, **options)
