"""Looks into the job's half of a framework's checkpoint, before anything is loaded."""

import base64
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from .._errors import CheckpointError
from .._job.bootstrap import world
from .._job.rank_state import RankState
from .resume_state import ResumeState

_T = TypeVar("_T")


def read_on_first_rank(read: Callable[[], _T]) -> _T:
    """Collective. Every rank gets the value, or the error, of the one whose files count."""
    return world().broadcast("read a checkpoint", read)


def read_if_present(path: Path, read: Callable[[Path], _T]) -> _T | None:
    """What cannot be read may well be whole, so it is neither missing nor damaged."""
    try:
        return read(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise CheckpointError(
            f"{path} cannot be read: {error.strerror}; make it readable, or name another checkpoint"
        ) from error


def is_unreadable(error: CheckpointError) -> bool:
    """Whether `read_if_present` has raised it."""
    return isinstance(error.__cause__, OSError)


def numbered_folders(parent: Path, prefix: str) -> list[Path]:
    """With the highest number first. A glob would hide that `parent` cannot be read."""
    paths = read_if_present(parent, lambda folder: list(folder.iterdir())) or []
    numbered = (p for p in paths if p.name.startswith(prefix) and p.name[len(prefix) :].isdecimal())
    return sorted(numbered, key=lambda path: int(path.name[len(prefix) :]), reverse=True)


def _from_manifest(folder: Path, pick: Callable[[Any], _T]) -> _T | None:
    path = folder / "manifest.json"
    data = read_if_present(path, Path.read_bytes)
    try:
        return None if data is None else pick(json.loads(data))
    except (ValueError, AttributeError, TypeError, KeyError) as error:
        raise CheckpointError(f"{path} is damaged: {error}") from None


def saved_stamp(folder: Path) -> str | None:
    """Of a checkpoint of Farstep's. Empty if no framework made it, and None if it is not whole."""

    def pick(manifest: Any) -> str:
        states = manifest.get("rank_states") or [""]
        resume_state = ResumeState.decode(RankState.decode(base64.b64decode(states[0])).user_state)
        return resume_state.stamp if resume_state else ""

    return _from_manifest(folder, pick)


def saved_names(folder: Path) -> set[str]:
    """Collective. The tensors whose masters it has."""

    def pick(manifest: Any) -> set[str]:
        return {tensor["name"] for tensor in manifest.get("tensors", ())}

    return read_on_first_rank(partial(_from_manifest, folder, pick)) or set()


def check_saved(folder: Path, stamp: str) -> None:
    """Collective. `stamp` is what `Run.stamp` was when the framework's own files were written."""
    found = read_on_first_rank(partial(saved_stamp, folder))
    if found is None:
        raise CheckpointError(
            f"the optimizer's state in {folder} is missing, or its save never finished; resume "
            "from an earlier checkpoint"
        )
    if found != stamp:
        raise CheckpointError(
            f"this checkpoint mixes two points in time: the optimizer's state in {folder} is of "
            f"{found or 'no step'}, and the rest is of {stamp or 'no step'}; resume from another"
        )
