"""What `farstep run` tells the integrations, and what they tell it. Without it, this does nothing.

Both pass through the environment, which the script's own processes inherit.
"""

import json
import os
import sys
import weakref
from pathlib import Path
from typing import Any

from .._errors import UsageError
from .._job.bootstrap import is_first_rank
from .._settings import parse_servers, parse_spares

# A JSON object: "options" for the integrations, "background_saves", "pid" of the script's first
# process, "marker", a file that exists until some process has taken something over, and perhaps
# "deepspeed", the config with which a launcher would have started DeepSpeed.
VARIABLE = "FARSTEP_RUN"
# A loop of the script's own leaves the optimizer, clipping or scheduler to DeepSpeed.
DEEPSPEED_REFUSED = (
    "the script's Accelerator is set up for DeepSpeed, whose config Farstep reads only for a "
    "Trainer; launch it without DeepSpeed"
)

_training: weakref.WeakSet[Any] = weakref.WeakSet()
_job_is_used = False


def settings() -> dict[str, Any]:
    found: dict[str, Any] = json.loads(os.environ.get(VARIABLE, "{}"))
    return found


def amend(**changes: Any) -> None:
    os.environ[VARIABLE] = json.dumps(settings() | changes)


def flag_of(option: str) -> str:
    return "--" + option.replace("_", "-")


def with_options(options: dict[str, Any]) -> dict[str, Any]:
    """Adds the command's options to the script's own, with which they must agree."""
    given = settings().get("options", {})
    lists: dict[str, Any] = {"servers": parse_servers, "spares": parse_spares}
    for name in given.keys() & options.keys():
        read = lists.get(name, lambda value: value)
        if options[name] is not None and read(options[name]) != read(given[name]):
            raise UsageError(
                f"the script passes {name}={options[name]!r}, but `farstep run` was given "
                f"{given[name]!r} for that; leave one of them out"
            )
    return {**options, **given}


def note_training(owner: object, options: dict[str, Any], shown: type | None = None) -> None:
    """`owner` is about to open a job. The user is told of its class, or else of `shown`."""
    global _job_is_used  # noqa: PLW0603
    given = settings()
    if not given or owner in _training:
        return
    kind = shown or type(owner)
    if job := given["options"].get("job"):
        if _job_is_used:
            raise UsageError(
                f"the script trains with a second {kind.__name__}, but job {job!r} holds the state "
                "of its first training; leave out --job"
            )
        _job_is_used = True
    _training.add(owner)
    Path(given["marker"]).unlink(missing_ok=True)
    if is_first_rank():
        place = ",".join(parse_servers(options.get("servers"))) or "an embedded server"
        name = f", as job {options['job']!r}" if options.get("job") else ""
        print(
            f"farstep run: took over {kind.__name__}; its optimizer's state is on {place}{name}",
            file=sys.stderr,
            flush=True,
        )
