"""Takes over from `farstep checkpoint export`, which has checked the arguments."""

import argparse
import fcntl
import os
import shutil
import signal
import sys
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .._errors import CheckpointError, Error
from .checkpoint import Checkpoint
from .job_state import DTYPES
from .model import write_weights
from .resumable import write_resumable

# The name under which the command's own exports leave a file, if they are killed.
_UNFINISHED = "model.safetensors.unfinished"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _draft_in(out: Path) -> Iterator[Path]:
    """A folder whose entries move to `out` once they are whole. A failure leaves nothing."""
    draft = out / _UNFINISHED
    with ExitStack() as stack:
        for folder in reversed([each for each in (out, *out.parents) if not each.exists()]):
            folder.mkdir()
            stack.callback(_remove_if_empty, folder)
        stack.callback(os.close, lock := os.open(out, os.O_RDONLY | os.O_DIRECTORY))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(f"another export is writing to {out}") from None
        except OSError:  # The file system has no locks.
            pass
        if set(out.iterdir()) - {draft}:
            raise CheckpointError(f"{out} is not empty")
        shutil.rmtree(draft) if draft.is_dir() else draft.unlink(missing_ok=True)
        draft.mkdir()
        stack.callback(shutil.rmtree, draft, ignore_errors=True)
        yield draft
        for path in draft.rglob("*"):
            _sync(path)
        # The weights come last, since no framework goes on without them.
        for path in sorted(draft.iterdir(), key=lambda path: "model" in path.name):
            path.rename(out / path.name)
        _sync(out)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _export(given: argparse.Namespace) -> list[str]:
    out = given.out.resolve()
    with _draft_in(out) as draft:
        saved = Checkpoint(given.checkpoint.resolve(), given.command)
        if not saved.trained or (saved.nameless and not saved.framework):
            raise CheckpointError(
                f"the tensors of {saved.path} have no names of the model's; give the optimizer "
                "model.named_parameters(), with names that are unique across pipeline stages"
            )
        if given.optimizer:
            first, *notes = write_resumable(saved, draft)
        else:
            dtype = DTYPES.get(given.dtype)
            first, *notes = write_weights(saved, draft, dtype, given.base, given.new, given.average)
    if saved.nameless:
        notes.append(f"The weights of {saved.nameless} are not the model's, and are left out.")
    averaged = "the average at " if given.average else ""
    return [f"wrote {averaged}step {saved.job.step} to '{out}': {first}", *notes]


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("command")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--dtype")
    parser.add_argument("--base", type=Path)
    parser.add_argument("--new", action="append", default=[])
    parser.add_argument("--average", action="store_true")
    parser.add_argument("--optimizer", action="store_true")
    # So that the unfinished files are removed, as after Ctrl-C.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is ")
            print("\n".join(_export(parser.parse_args(arguments))))
    except (Error, OSError, zipfile.BadZipFile) as error:
        # The readers of safetensors also serve that argument of the optimizer.
        print(f"farstep: {str(error).removeprefix('init_from: ')}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("farstep: the export was interrupted", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0
