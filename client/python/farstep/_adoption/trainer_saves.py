"""The Trainer's checkpoints, in which the job's state is a folder that is written later."""

import re
from collections.abc import Callable
from pathlib import Path

from transformers.trainer import OPTIMIZER_NAME, TRAINER_STATE_NAME

from .._checkpoints import PendingSave
from .._errors import CheckpointError
from .accelerator import STATE, read_stamp
from .run import saved_stamp


def _is_whole(folder: Path) -> bool:
    try:
        stamp = read_stamp(folder / OPTIMIZER_NAME)
        finished = stamp is None or stamp == saved_stamp(folder / STATE)
    except CheckpointError:
        return False
    has_optimizer = any(folder.glob("optimizer*")) or (folder / STATE / "manifest.json").is_file()
    return finished and has_optimizer and (folder / TRAINER_STATE_NAME).is_file()


def list_checkpoints(output_dir: Path) -> dict[Path, bool]:
    """Whether each is whole, with the highest step first."""
    names = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in output_dir.glob("*"))
    steps = sorted(((int(name[1]), name[0]) for name in names if name), reverse=True)
    return {output_dir / name: _is_whole(output_dir / name) for _, name in steps}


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
