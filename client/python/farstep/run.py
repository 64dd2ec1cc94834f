"""`farstep run`, and `python -m farstep.run` under a launcher. See docs/frameworks.md.

It reaches every process that inherits $FARSTEP_RUN and $PYTHONPATH. A Trainer waits until each
checkpoint is whole, unless you pass `--background-saves`. `--job` serves one training. A script
that passes options to Farstep itself must agree with the flags.
"""

import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ._compat.interpreter import interpreter_flags
from ._frameworks import command
from ._run.arguments import parse

__all__ = ["main"]

_STARTUP = Path(__file__).resolve().parent / "_run" / "startup"


def main(argv: Sequence[str]) -> int:
    """Replaces this process with the script's, so it returns only the status of a failure."""
    options, background_saves, words = parse(argv)
    if sys.flags.ignore_environment or sys.flags.no_site or os.pathsep in str(_STARTUP):
        print(
            f"farstep run: Python must find {_STARTUP} through PYTHONPATH; leave out its flags -E, "
            f"-I and -S, and install Farstep at a path without {os.pathsep!r}",
            file=sys.stderr,
        )
        return 2
    if outer := command.settings():  # This command answers for the one that has started it.
        Path(outer["marker"]).unlink(missing_ok=True)
        options = outer["options"] | options
        background_saves |= outer["background_saves"]
    descriptor, marker = tempfile.mkstemp(prefix="farstep-run-")
    os.close(descriptor)
    command.amend(
        options=options, background_saves=background_saves, marker=marker, pid=os.getpid()
    )
    earlier = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), earlier]))
    # A fresh Python, since a script may set variables that PyTorch reads when it is imported.
    program = "__import__('_farstep_run').main()"
    return os.execv(sys.executable, [sys.executable, *interpreter_flags(), "-c", program, *words])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
