"""The command line of `farstep run`, checked before the script has spent any time."""

import argparse
import os
import re
import shutil
import sysconfig
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import UsageError
from .._frameworks.command import flag_of
from .._frameworks.run import split_options
from .._settings import (
    count,
    number,
    parse_average,
    parse_folder,
    parse_gradients,
    parse_job,
    parse_loss_scale,
    parse_moments,
    parse_replicas,
    parse_servers,
    parse_size,
    parse_spares,
    parse_transport,
)

_DESCRIPTION = """\
Runs a Python script, unchanged, so that its Hugging Face Trainer, Accelerator or Lightning Trainer
trains through Farstep, also in the processes that it starts. All words after the script are the
script's. SCRIPT may be a command of this environment, such as llamafactory-cli or axolotl.

Under a launcher, write `torchrun --nproc-per-node 8 -m farstep.run train.py`, or the same with
`accelerate launch`. Tokens and TLS are set by $FARSTEP_TOKEN_FILE and the like."""


def _path(text: str) -> str:
    """Absolute, since the script may change its folder."""
    return str(Path(os.fsdecode(parse_folder(text, "it"))).absolute())


def _switch(text: str) -> bool | str:
    choices: dict[str, bool | str] = {"auto": "auto", "yes": True, "no": False}
    if text not in choices:
        raise UsageError(f"it must be auto, yes or no, not {text!r}")
    return choices[text]


def _size(text: str) -> str:
    parse_size("it", text)
    return text


def _count(text: str, least: int = 1) -> int:
    return count("it", int(text), least)


def _seconds(text: str) -> float:
    return number("it", float(text), above_zero=True)


def _transport(text: str) -> str:
    parse_transport(text, remote=False)
    return text


def _gradients(text: str) -> str:
    parse_gradients(text)
    return text


def _moments(text: str) -> str:
    parse_moments(text)
    return text


def _place(text: str) -> str:
    split_options({"accumulate_on": text})
    return text


def _loss_scale(text: str) -> Any:
    return text if text == "dynamic" else parse_loss_scale(float(text))


# By the integrations' name for each: its value in the help, how to read that, and its meaning.
_OPTIONS: dict[str, tuple[str, Callable[[str], Any], str]] = {
    "servers": ("HOST:PORT,...", parse_servers, "by default $FARSTEP_SERVERS, or an embedded one"),
    "job": ("NAME", parse_job, "a named job stays on the servers when the script ends"),
    "resume": ("auto|yes|no", _switch, "go on with the live job; with auto, if there is one"),
    "accumulate_on": ("PLACE", _place, "where micro-batches are summed, such as host or servers"),
    "device_memory": ("SIZE", _size, "stream the weights through this much of the GPU: 20GiB"),
    "gradient_memory": ("SIZE", _size, "the most that gradients hold while they wait to leave"),
    "delay_after": ("STEPS", partial(_count, least=0), "after so many, let the weights lag a step"),
    "init_from": ("PATH", _path, "fill the model from a safetensors file or a Hugging Face folder"),
    "checkpoint": ("FOLDER", _path, "for the job's own periodic saves, beside the framework's"),
    "spill": ("FOLDER", _path, "for the state that does not fit in an embedded server's memory"),
    "loss_scale": ("NUMBER|dynamic", _loss_scale, "by default dynamic with fp16, and else none"),
    "max_skips": ("N", _count, "fail after this many skipped steps in a row"),
    "transport": ("auto|grpc|shm|ucx", _transport, "what carries gradients and weights"),
    "delta": ("auto|yes|no", _switch, "pull only the weights' change"),
    "gradients": ("exact|int8|int4", _gradients, "push fewer bytes, rounded without bias"),
    "moments": ("fp32|bf16|int8", _moments, "how the servers store the optimizer's moments"),
    "average": (
        "DECAY",
        lambda text: parse_average(float(text)),
        "keep a moving average, for `farstep checkpoint export --average`",
    ),
    "publish_every": ("STEPS", _count, "give readers the weights this often; needs --job"),
    "replicas": (
        "1|2",
        lambda text: parse_replicas(int(text)),
        "with 2, training goes on when a server fails; by default $FARSTEP_JOB_REPLICAS, or 1",
    ),
    "spares": ("HOST:PORT,...", parse_spares, "replace failed servers; by default $FARSTEP_SPARES"),
    "failover": ("SECONDS", _seconds, "with replicas, give up on a server after this much silence"),
    "timeout": ("SECONDS", _seconds, "the longest that a wait may last without progress"),
    "timeline": ("FILE", _path, "write what each rank does when, for Perfetto"),
}
# Those that are on unless a flag such as --no-overlap is given.
_ON = {
    "overlap": "transfer only in the step, so that the script can read its gradients",
    "gather": "with --device-memory, have each rank pull whole layers by itself",
    "pin_memory": "do not pin the host memory that transfers pass through",
}


class Command(NamedTuple):
    options: dict[str, Any]
    background_saves: bool
    words: list[str]  # Python's: a script or -m and a module, and then its arguments.


def parse(argv: Sequence[str]) -> Command:
    """Like argparse, it exits for --help and for a mistake."""
    parser = _parser()
    # The launcher `deepspeed` puts this first, and means it for the script.
    rank = [word for word in argv[:1] if re.fullmatch(r"--local[-_]rank=\d+", word)]
    own, words = _split(list(argv[len(rank) :]))
    given = vars(parser.parse_args(own))
    background_saves = given.pop("background_saves")
    options = {name: value for name, value in given.items() if value is not None}
    if words in ([], ["-m"]):
        parser.error("name a script, or -m and a module")
    if options.get("resume") and "job" not in options:
        parser.error("--resume needs the name of a job; pass --job")
    if "publish_every" in options and "job" not in options:
        parser.error("--publish-every needs the name of a job; pass --job")
    if "job" in options and not parse_servers(options.get("servers")):
        parser.error("--job needs servers; start `farstep serve`, and pass --servers")
    if options.get("replicas") == 2 and not parse_servers(options.get("servers")):
        parser.error("--replicas 2 needs servers; start two `farstep serve`, and pass --servers")
    if words[0] != "-m" and not _is_script(Path(words[0])):
        words[0] = _python_command(words[0]) or parser.error(
            f"{words[0]!r} is neither a file nor a command that is written in Python"
        )
    named = 2 if words[0] == "-m" else 1
    return Command(options, background_saves, [*words[:named], *rank, *words[named:]])


def _is_script(path: Path) -> bool:
    """A folder of configs, or a tool's checkout, often has the name of the tool's command."""
    return (path / "__main__.py" if path.is_dir() else path).exists()


def _split(argv: list[str]) -> tuple[list[str], list[str]]:
    """argparse would read on into the script's words."""
    with_value, end = set(map(flag_of, _OPTIONS)), 0
    while end < len(argv) and argv[end].startswith("-"):
        if argv[end] == "--":
            return argv[:end], argv[end + 1 :]
        if argv[end].startswith("-m"):
            module = argv[end][2:]
            return argv[:end], ["-m", *filter(None, [module]), *argv[end + 1 :]]
        end += 2 if argv[end] in with_value else 1
    return argv[:end], argv[end:]


def _python_command(name: str) -> str | None:
    found = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if found:
        with Path(found).open("rb") as file:
            start = file.read(1024)
        if start.startswith(b"#!") and b"python" in start:
            return found
    return None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="farstep run",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGUMENTS]",
        description=_DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    for name, (value, read, meaning) in _OPTIONS.items():
        parser.add_argument(flag_of(name), metavar=value, type=_explaining(read), help=meaning)
    for name, meaning in _ON.items():
        flag = flag_of(f"no_{name}")
        parser.add_argument(flag, dest=name, action="store_const", const=False, help=meaning)
    parser.add_argument(
        "--early-weights",
        action="store_const",
        const=True,
        help="have the servers send new weights before they write the state; takes more memory",
    )
    parser.add_argument(
        "--background-saves",
        action="store_true",
        help="let a Trainer go on while the servers' half of its checkpoint is written",
    )
    return parser


def _explaining(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse shows the text of no other kind of error."""

    def checked(text: str) -> Any:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked
