"""The Trainer's checkpoints, in which the job's state is a folder that is written later."""

import logging
from collections.abc import Callable
from pathlib import Path

from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import TrainerState

from .._errors import CheckpointError
from .._job.checkpoints import PendingSave
from .saved import check_saved, is_unreadable, numbered_folders, read_on_first_rank, saved_stamp
from .stamps import STATE, agreed_stamp, read_stamp

_log = logging.getLogger("farstep")


def _is_whole(folder: Path) -> bool:
    try:
        stamp = read_stamp(folder / OPTIMIZER_NAME)
        finished = stamp is None or stamp == saved_stamp(folder / STATE)
    except CheckpointError as error:
        if is_unreadable(error):
            raise
        return False
    has_optimizer = any(folder.glob("optimizer*")) or (folder / STATE / "manifest.json").is_file()
    return finished and has_optimizer and (folder / TRAINER_STATE_NAME).is_file()


def list_checkpoints(output_dir: Path) -> dict[Path, bool]:
    """Whether each is whole, from the highest step down to the first that is."""
    found = {}
    for folder in numbered_folders(output_dir, "checkpoint-"):
        found[folder] = _is_whole(folder)
        if found[folder]:
            break
    return found


def newest_checkpoint(output_dir: Path, weights_alone: bool) -> Path:
    """`weights_alone` is the Trainer's `save_only_model`."""
    for folder, whole in list_checkpoints(output_dir).items():
        # Of one that DeepSpeed has written, the check says what to do.
        if whole or any(folder.glob("global_step*")):
            return folder
        if weights_alone and _has_only_the_model(folder):
            return folder
        _log.warning("%s is not whole, and is passed over.", folder)
    raise CheckpointError(f"there is no whole checkpoint in {output_dir}")


def _has_only_the_model(folder: Path) -> bool:
    state = [*folder.glob("optimizer*"), *folder.glob("global_step*"), *folder.glob(STATE)]
    return not state and (folder / TRAINER_STATE_NAME).is_file()


def check_checkpoint(folder: Path, weights_alone: bool) -> bool:
    """Collective. Before anything is loaded, and so before a live job is lost.

    Returns whether it has an optimizer's state, which it need not if `weights_alone`.
    """
    if weights_alone and read_on_first_rank(lambda: _has_only_the_model(folder)):
        return False
    stamp = agreed_stamp(folder / OPTIMIZER_NAME)
    if stamp is not None or read_on_first_rank((folder / STATE).is_dir):
        check_saved(folder / STATE, stamp or "")
    elif not read_on_first_rank(lambda: any(folder.glob("optimizer*"))):
        raise CheckpointError(
            f"{folder} has no optimizer's state. If it is DeepSpeed's, run `farstep checkpoint "
            f"import {folder} {folder / STATE}`; for the weights alone, use from_pretrained or "
            "save_only_model=True"
        )
    if not (folder / SCHEDULER_NAME).is_file() and (stamp or not (folder / STATE).is_dir()):
        raise CheckpointError(f"{folder} has no {SCHEDULER_NAME}; resume from another")
    step = TrainerState.load_from_json(str(folder / TRAINER_STATE_NAME)).global_step
    if stamp and not stamp.startswith(f"step {step} "):
        raise CheckpointError(
            f"{folder} mixes two points in time: {TRAINER_STATE_NAME} is of step {step}, and "
            f"the optimizer's state is of {stamp}; resume from another checkpoint"
        )
    return True


class Background:
    """Older checkpoints may go only once the newest is whole."""

    def __init__(self) -> None:
        self._pending: tuple[PendingSave, Callable[[], None]] | None = None

    def start(self, save: PendingSave, then: Callable[[], None]) -> None:
        self._pending = save, then

    def finish(self, wait: bool = True) -> None:
        if self._pending and (wait or self._pending[0].done()):
            (save, then), self._pending = self._pending, None
            save.wait()
            then()
