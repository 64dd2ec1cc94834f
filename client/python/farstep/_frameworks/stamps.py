"""What a framework's checkpoint holds in place of the optimizer's state dict.

That is the stamp of the step, which ties it to the job's half of the checkpoint, the description
for an export, and a state that PyTorch's optimizers refuse with a message of ours.
"""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from .._errors import CheckpointError
from .description import describe
from .run import Run
from .saved import read_if_present, read_on_first_rank

# Within a checkpoint of the Trainer's or Accelerate's, the folder with the job's state.
STATE = "farstep"
# In one of Accelerate's, where a rank's loaders stand.
PLACES_FILE = "data_places_{}.pt"
# Stored checkpoints have these keys.
STAMP = f"the state is in the folder {STATE}/, which Farstep's own Trainer or Accelerator loads"
LIGHTNING_STAMP = "the state is in the folder beside this file, which FarstepStrategy loads"
DESCRIPTION = "farstep description"

_REFUSAL = (
    b"Farstep wrote this checkpoint, and the state is in the folder that it keeps beside the "
    b"other files. To resume without Farstep, run `farstep checkpoint export CHECKPOINT OUT "
    b"--optimizer`, and resume from OUT"
)


def stand_in_state(run: Run) -> dict[str, Any]:
    """Plain data, so that whoever wants only the weights can still load a file that has it.

    Adam quotes a step that is no number in its error, and that is the only place where it quotes
    anything. It gets that far if the groups have the right sizes. A str would be mangled on the
    way, and bytes are not.
    """
    return {
        "state": {0: {"step": _REFUSAL}},
        "param_groups": [{"params": [0] * len(g["params"])} for g in run.optimizer.param_groups],
        DESCRIPTION: describe(run.model, run.optimizer).encode(),
    }


def write_stamp(path: Path, run: Run) -> None:
    """In place of the optimizer's file, without which the Trainer would start afresh in silence."""
    torch.save({STAMP: run.stamp, **stand_in_state(run)}, path)


def read_stand_in(path: Path) -> dict[str, Any]:
    """What `write_stamp` has written. Empty if the file is missing, or has an optimizer's state."""

    def read_small(file: Path) -> bytes | None:
        is_small = file.stat().st_size <= 1 << 16 or _is_without_tensors(file)
        return file.read_bytes() if is_small else None

    if (data := read_if_present(path, read_small)) is None:
        return {}
    try:
        saved: dict[str, Any] = torch.load(io.BytesIO(data), weights_only=True)
        return saved if saved.get(STAMP) is not None else {}
    except Exception as error:  # A file that is cut short may raise anything.
        raise CheckpointError(f"{path} is damaged: {error}") from None


def _is_without_tensors(file: Path) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return not any("/data/" in name for name in archive.namelist())
    except zipfile.BadZipFile:
        return False


def read_stamp(path: Path) -> str | None:
    return read_stand_in(path).get(STAMP)


def agreed_stamp(path: Path) -> str | None:
    """Collective."""
    return read_on_first_rank(lambda: read_stamp(path))


def state_beside(file: Path, stamp: str) -> Path:
    """The folder with the job's half of a checkpoint of Lightning's."""
    return file.with_name(f"{file.name}.farstep") / (stamp.replace(" ", "-") or "start")
