"""`farstep checkpoint import`: its arguments, the writing, and what it tells the user."""

import argparse
import math
import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from tqdm import tqdm

from .. import _native
from .._errors import CheckpointError, Error
from .._job.rank_state import RankState
from . import folders, sharded, universal
from .contents import Contents, setting

_UNFINISHED = re.compile(r"farstep-[0-9a-f]{16}\..*")
_OPTIONS = ("lr", "betas", "eps", "weight_decay")


def _read(folder: Path) -> tuple[Contents, _native.Progress, list[str]]:
    try:
        contents = (universal if folders.is_universal(folder) else sharded).read(folder)
        if not contents.entries:
            raise ValueError("no tensor is trained")
        progress = contents.progress()
        return contents, progress, list(_report(contents, progress))
    # The files may hold anything, in any place.
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"'{folder}' is not laid out as DeepSpeed's checkpoints are ({error!r}); load it with "
            "a current DeepSpeed, and save it again"
        ) from None


def _check_free(out: Path) -> None:
    """What a killed import has left does not count, and goes once this one is whole."""
    if out.exists() and not (
        out.is_dir() and all(_UNFINISHED.fullmatch(path.name) for path in out.iterdir())
    ):
        raise CheckpointError(f"'{out}' exists and is not an empty folder; give a new one")


def _write(contents: Contents, progress: _native.Progress, out: Path) -> None:
    entries = contents.entries
    tensors = [(entry.name, entry.shape, contents.dtype_of(entry.name)) for entry in entries]
    total = sum(math.prod(entry.shape) for entry in entries)
    made = [folder for folder in (out, *out.parents) if not folder.exists()]
    with tqdm(desc="writing", total=total, unit_scale=True, leave=False, disable=None) as bar:

        def read(tensor: int, begin: int, size: int) -> bytes:
            chunk = np.empty((3, size), np.float32)
            for values, row in zip(entries[tensor].state, chunk, strict=True):
                values.read(begin, row)
            bar.update(size)
            return chunk.tobytes()

        groups = [
            {"names": names} | {key: group.get(key) for key in (*_OPTIONS, "initial_lr")}
            for group, names in contents.groups
        ]
        state = RankState(by_name=groups).encode()
        try:
            _native.write_checkpoint(os.fsencode(out), [*tensors], progress, state, read)
        except BaseException:
            for folder in made:
                with suppress(OSError):
                    folder.rmdir()
            raise


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more


def _report(contents: Contents, progress: _native.Progress) -> Iterator[str]:
    count = sum(math.prod(entry.shape) for entry in contents.entries)
    yield (
        f"step {progress.step:,}, loss scale {progress.loss_scale:g}, {count:,} parameters in "
        f"{len(contents.entries):,} tensors: {_some([entry.name for entry in contents.entries])}"
    )
    if left_out := contents.left_out():
        yield f"Not carried, as frozen or buffers; load them into the model: {_some(left_out)}"
    yield "Not carried: the scheduler" + ("" if contents.groups else ", and the groups' options")
    for index, (group, names) in enumerate(contents.groups):
        options = ", ".join(
            f"{key}={group[key]}"
            for key in _OPTIONS
            if isinstance(group.get(key), int | float | tuple | list)
        )
        yield f"Its group {index} had {options}: {_some(names)}"
    if not all(group.get("bias_correction", True) for group, _ in contents.groups):
        yield "DeepSpeed ran without bias correction, which Farstep always applies"
    kind = setting(contents.model, "optimizer", "type") or ""
    decoupled = setting(contents.model, "optimizer", "params", "adam_w_mode")
    if kind.lower() == "adam" and decoupled is False:
        yield "Its weight decay was added to the gradient, so use farstep.Adam, not AdamW"


def convert(source: Path, out: Path) -> list[str]:
    """Returns a report. After a failure, `out` is as it was."""
    _check_free(out)
    folder = folders.find_tag(source)
    contents, progress, report = _read(folder)
    # The new checksums would vouch for whatever had gone wrong before.
    for storage in tqdm(contents.storages, desc="checking", leave=False, disable=None):
        storage.verify()
    _write(contents, progress, out)
    return [f"Imported '{folder}' ({contents.kind}) to '{out}'", *report]


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="farstep checkpoint import",
        description="Converts a ZeRO 1, 2 or 3 or universal checkpoint of DeepSpeed's, with its "
        "moments, for opt.load(OUT). It needs no server and runs no code from the files.",
    )
    parser.add_argument(
        "source",
        metavar="SOURCE",
        type=Path,
        help="the folder with the file 'latest', a tag's folder, or a Trainer's checkpoint-N",
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="a folder that is new or empty")
    given = parser.parse_args(arguments)
    # So that the unfinished files are removed, as after Ctrl-C.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        print("\n".join(convert(given.source, given.out)))
    except (Error, OSError) as error:
        print(f"farstep: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("farstep: the import was interrupted", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0
