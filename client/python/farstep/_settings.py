"""Checks the optimizer's arguments, and puts them in the form that the client takes."""

import math
import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from torch.distributed import ProcessGroup

from . import _native
from ._errors import UsageError

# Where micro-batches add up, and those places where a rank keeps an fp32 sum of its partition.
Place: TypeAlias = Literal["host", "gpu", "servers", "trainer"]
SUMMED_PLACES = ("host", "gpu")


class GroupOptions(NamedTuple):
    """A group's options for one step, as the client takes them. A rule reads only its own."""

    lr: float = 0.0
    beta1: float = 0.0
    beta2: float = 0.0
    eps: float = 0.0
    weight_decay: float = 0.0
    decoupled: bool = False
    maximize: bool = False
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False
    lr_decay: float = 0.0
    average_decay: float = 0.0


@dataclass(frozen=True)
class LossScale:
    """A dynamic loss scale.

    It is multiplied by `factor` after `window` clean steps in a row. An overflow divides it by
    `factor`, down to `minimum`, once there have been `hysteresis` overflows since it last grew.

    Notes:

    `minimum` may be below 1. An overflow at the minimum raises NonFiniteError.
    """

    initial: float = 65536.0
    window: int = 2000
    hysteresis: int = 1
    minimum: float = 1.0
    factor: float = 2.0


@dataclass(frozen=True)
class Checkpoints:
    """A series of checkpoints, saved in the background `every` steps. The newest `keep` stay.

    Notes:

    An unnamed job writes directly in the folder, which no other job may use at the same time. It
    prunes an earlier run's checkpoints only if it loads one of them.

    With `every=None`, only `opt.save()` adds to it. A named job's series is in `folder`/NAME.

    One job owns a series. A second job of the same name, on other servers, is refused while the
    first one runs. Otherwise it takes the series over, and the first job's saves to it fail. With
    `resume=False`, existing checkpoints of that name are an error.

    If all checkpoints are damaged, even `resume="auto"` raises an error. One that cannot be opened,
    or that a newer Farstep wrote, raises CheckpointError and is not renamed. Mend the cause, or
    move that checkpoint away.

    Suppose that you restored a job on new servers and saved a later checkpoint. If the old servers
    return with their older copy, Farstep refuses to resume from it. Remove that copy with
    `farstep job rm`.
    """

    folder: str | os.PathLike[str]
    every: int | None = 1000
    keep: int = 2


@dataclass(frozen=True)
class Spill:
    """A folder on a local disk, for the state that an embedded server cannot fit in `memory`.

    `memory` is bytes, or a size such as "64GiB". By default it is half of what is available.
    """

    folder: str | os.PathLike[str]
    memory: int | str | None = None


@dataclass(frozen=True)
class Settings:
    """What is fixed for the life of a job."""

    servers: list[str]  # Empty for an embedded server.
    job: str  # Empty for one that ends with its trainers.
    resume: _native.Resume
    checkpoints: _native.Checkpoints
    credentials: _native.Credentials
    loss_scale: LossScale | float
    max_skips: int
    timeout: float
    process_group: ProcessGroup | None
    replica_group: ProcessGroup | None
    pin_memory: bool
    transport: _native.Transport
    deltas: _native.Deltas
    gradients: _native.Gradients
    timeline: Path | None
    spill: tuple[bytes, int] | None  # An embedded server's folder, and its memory.
    early_weights: bool = False
    publish_every: int = 0
    replicas: int = 1
    spares: Sequence[str] = ()
    failover: float = 3.0

    def __post_init__(self) -> None:
        if self.publish_every:
            self.check_readable("publish_every=")
        if self.resume is not _native.Resume.NO and not self.job:
            raise UsageError("resume= needs the name of a job; pass job=")
        if self.transport is _native.Transport.UCX and not self.servers:
            raise UsageError(
                'an embedded server offers no transport="ucx"; start `farstep serve --ucx`, and '
                "pass servers= or set FARSTEP_SERVERS"
            )
        if self.spill and self.servers:
            raise UsageError(
                "spill= is for an embedded server; start the servers with `farstep serve "
                "--spill-dir`, and leave it out"
            )
        if self.job and not self.servers:
            raise UsageError(
                "a named job outlives its trainers, which an embedded server does not; start "
                "`farstep serve`, and pass servers= or set FARSTEP_SERVERS"
            )
        if self.replicas > 1 and not self.servers:
            raise UsageError(
                "replicas=2 keeps the state on two servers, and an embedded server is only one; "
                "start at least two with `farstep serve`, and pass servers= or set FARSTEP_SERVERS"
            )
        if self.spares and self.replicas == 1:
            raise UsageError("spares= is for a job with replicas; pass replicas=2, or leave it out")

    def check_readable(self, feature: str) -> None:
        if not self.servers:
            raise UsageError(
                f"{feature} is for readers, which cannot reach an embedded server; start `farstep "
                "serve`, and pass servers= and job="
            )
        if not self.job:
            raise UsageError(f"{feature} is for readers, which find a job by its name; pass job=")

    @property
    def dynamic(self) -> bool:
        return isinstance(self.loss_scale, LossScale)

    @property
    def initial_scale(self) -> float:
        scale = self.loss_scale
        return scale.initial if isinstance(scale, LossScale) else scale

    def job_options(self, rank: int, ranks: int) -> _native.JobOptions:
        options = _native.JobOptions()
        options.servers, options.name, options.resume = self.servers, self.job, self.resume
        if self.servers:  # An embedded server has none.
            options.credentials = self.credentials
        options.max_skips, options.timeout = self.max_skips, self.timeout
        options.rank, options.ranks = rank, ranks
        options.checkpoints = self.checkpoints
        native, scale = options.loss_scale, self.loss_scale
        native.initial = self.initial_scale
        if isinstance(scale, LossScale):
            native.dynamic, native.minimum, native.factor = True, scale.minimum, scale.factor
            native.window, native.hysteresis = scale.window, scale.hysteresis
        options.pin_memory, options.early_weights = self.pin_memory, self.early_weights
        options.transport, options.deltas = self.transport, self.deltas
        options.gradients, options.publish_every = self.gradients, self.publish_every
        options.replicas, options.spares = self.replicas, list(self.spares)
        options.failover = self.failover
        return options


def number(name: str, value: Any, *, above_zero: bool = False, below: float = math.inf) -> float:
    """Returns a number, or a tensor of one element, that is not negative."""
    try:
        result = math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        result = math.nan
    if not 0 <= result < below or (above_zero and result == 0):
        least = "above 0" if above_zero else "at least 0"
        most = "finite" if below == math.inf else f"below {below:g}"
        raise UsageError(f"{name} must be a number that is {least} and {most}, not {value!r}")
    return result


def fraction(name: str, value: Any) -> float:
    result = number(name, value)
    if result > 1:
        raise UsageError(f"{name} must be a number from 0 to 1, not {value!r}")
    return result


def count(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__") or not least <= value < 2**53:
        raise UsageError(f"{name} must be an integer from {least} to 2**53, not {value!r}")
    return operator.index(value)


def parse_size(name: str, size: int | str) -> int:
    if not isinstance(size, str):
        return count(name, int(size) if isinstance(size, float) and size < 2**53 else size, 1)
    parts = re.fullmatch(r"(\d+\.?\d*) ?(?:([kmgt])(i?)b?|b?)", size.strip().lower())
    if not parts:
        raise UsageError(f'{name} must be bytes, or a size such as "20GiB", not {size!r}')
    unit = (1024 if parts[3] else 1000) ** ("bkmgt".index(parts[2] or "b"))
    return count(name, int(float(parts[1]) * unit), 1)


def _addresses(name: str, given: str | Sequence[str]) -> list[str]:
    listed = given.split(",") if isinstance(given, str) else given
    if not isinstance(listed, Sequence) or not all(isinstance(entry, str) for entry in listed):
        raise UsageError(f'{name} must be "HOST:PORT,HOST:PORT" or a list, not {given!r}')
    return [entry.strip() for entry in listed if entry.strip()]


def parse_servers(servers: str | Sequence[str] | None) -> list[str]:
    if servers is None:
        servers = os.environ.get("FARSTEP_SERVERS", "").strip()
        if not servers:
            return []
    if not (addresses := _addresses("servers", servers)):
        raise UsageError("servers is empty; leave it out to use an embedded server")
    return addresses


def parse_replicas(replicas: int | None) -> int:
    if replicas is None:
        text = os.environ.get("FARSTEP_JOB_REPLICAS", "").strip() or "1"
        if text not in ("1", "2"):
            raise UsageError(f"$FARSTEP_JOB_REPLICAS must be 1 or 2, not {text!r}")
        return int(text)
    if isinstance(replicas, bool) or not hasattr(replicas, "__index__") or replicas not in (1, 2):
        raise UsageError(f"replicas must be 1 or 2, not {replicas!r}")
    return operator.index(replicas)


def parse_spares(spares: str | Sequence[str] | None, replicas: int = 2) -> list[str]:
    """$FARSTEP_SPARES is only for the jobs that have a use for it."""
    if spares is None:
        spares = os.environ.get("FARSTEP_SPARES", "") if replicas > 1 else ""
    return _addresses("spares", spares)


def parse_failover(seconds: float) -> float:
    if isinstance(seconds, bool):
        raise UsageError(f"failover must be seconds, not {seconds}; replicas=2 turns it on")
    return number("failover", seconds, above_zero=True)


def parse_job(name: str | None) -> str:
    if name is not None and not (isinstance(name, str) and name and name.isprintable()):
        raise UsageError(f"job must be a name of printable characters, not {name!r}")
    return name or ""


def parse_resume(resume: bool | Literal["auto"]) -> _native.Resume:
    if resume not in (False, True, "auto"):
        raise UsageError(f'resume must be False, True or "auto", not {resume!r}')
    if resume == "auto":
        return _native.Resume.IF_PRESENT
    return _native.Resume.YES if resume else _native.Resume.NO


def parse_transport(transport: str, remote: bool) -> _native.Transport:
    """$FARSTEP_TRANSPORT settles "auto", unless the server is embedded."""
    source = "transport"
    if transport == "auto" and remote:
        source = "$FARSTEP_TRANSPORT"
        transport = os.environ.get("FARSTEP_TRANSPORT", "").strip() or "auto"
    if transport not in ("auto", "grpc", "shm", "ucx"):
        raise UsageError(f'{source} must be "auto", "grpc", "shm" or "ucx", not {transport!r}')
    return _native.Transport[transport.upper()]


def parse_early_weights(early_weights: bool) -> bool:
    if not isinstance(early_weights, bool):
        raise UsageError(f"early_weights must be True or False, not {early_weights!r}")
    return early_weights


def parse_publish_every(steps: int | None) -> int:
    """Returns zero for never."""
    if isinstance(steps, bool):
        raise UsageError(f"publish_every must be None or a number of steps, not {steps}")
    return 0 if steps is None else count("publish_every, unless it is None,", steps, 1)


def parse_delta(delta: bool | Literal["auto"]) -> _native.Deltas:
    if delta not in (False, True, "auto"):
        raise UsageError(f'delta must be False, True or "auto", not {delta!r}')
    if delta == "auto":
        return _native.Deltas.AUTO
    return _native.Deltas.ON if delta else _native.Deltas.OFF


def parse_gradients(gradients: object) -> _native.Gradients:
    if not isinstance(gradients, str) or gradients not in ("exact", "int8", "int4"):
        raise UsageError(f'gradients must be "exact", "int8" or "int4", not {gradients!r}')
    return _native.Gradients[gradients.upper()]


def parse_moments(moments: object) -> _native.Moments:
    if not isinstance(moments, str) or moments not in ("fp32", "bf16", "int8"):
        raise UsageError(f'moments must be "fp32", "bf16" or "int8", not {moments!r}')
    return _native.Moments[moments.upper()]


def parse_average(decay: object) -> float | None:
    if isinstance(decay, bool):
        raise UsageError(f"average must be None or a decay such as 0.999, not {decay}")
    return None if decay is None else fraction("average, unless it is None,", decay)


def check_accumulate_on(place: object, *others: str) -> None:
    *most, last = choices = (*others, *get_args(Place))
    if not isinstance(place, str) or place not in choices:
        names = ", ".join(f'"{choice}"' for choice in most)
        raise UsageError(f'accumulate_on must be {names} or "{last}", not {place!r}')


def parse_folder(folder: object, name: str = "a checkpoint's folder") -> bytes:
    path = os.fsencode(folder) if isinstance(folder, str | bytes | os.PathLike) else b""
    if not path or b"\0" in path:
        raise UsageError(f"{name} must be a path, not {folder!r}")
    if b"://" in path:
        raise UsageError(f"{name} must be mounted here; {folder!r} is a URL")
    return os.path.expanduser(path)  # noqa: PTH111


def parse_checkpoints(given: str | os.PathLike[str] | Checkpoints | None) -> _native.Checkpoints:
    if given is None:
        return _native.Checkpoints(b"", 0, 1)
    series = given if isinstance(given, Checkpoints) else Checkpoints(given)
    every = 0 if series.every is None else count("Checkpoints' every", series.every, 1)
    keep = count("Checkpoints' keep", series.keep, 1)
    return _native.Checkpoints(parse_folder(series.folder), every, keep)


def parse_spill(given: str | os.PathLike[str] | Spill | None) -> tuple[bytes, int] | None:
    if given is None:
        return None
    spill = given if isinstance(given, Spill) else Spill(given)
    # The trainer lives in the same memory, and has yet to take most of its share.
    memory = _native.available_memory() // 2 if spill.memory is None else spill.memory
    return parse_folder(spill.folder, "spill"), parse_size("Spill's memory", memory)


def parse_loss_scale(scale: float | Literal["dynamic"] | LossScale | None) -> LossScale | float:
    if scale is None:
        return 1.0
    if isinstance(scale, LossScale):
        return LossScale(
            initial=number("LossScale's initial", scale.initial, above_zero=True),
            window=count("LossScale's window", scale.window, 1),
            hysteresis=count("LossScale's hysteresis", scale.hysteresis, 1),
            minimum=number("LossScale's minimum", scale.minimum, above_zero=True),
            factor=number("LossScale's factor", scale.factor, above_zero=True),
        )
    if isinstance(scale, bool):
        raise UsageError(
            f'loss_scale must be None, a number, "dynamic" or a LossScale, not {scale}'
        )
    if scale == "dynamic":
        return LossScale()
    return number('loss_scale, unless it is "dynamic" or a LossScale,', scale, above_zero=True)


def parse_max_grad_norm(limit: float | None) -> float:
    """Returns zero for no clipping."""
    if limit is None or limit == math.inf:
        return 0.0
    return number("max_grad_norm, unless it is None,", limit, above_zero=True)


def group_options(
    group: Mapping[str, Any],
    options_of_rule: Callable[[Mapping[str, Any]], GroupOptions],
    average: object = None,
) -> GroupOptions:
    """Adds the options that all rules have to those of the group's own."""
    if group.get("differentiable"):
        raise UsageError(
            "differentiable=True is not supported: autograd cannot follow the step to the servers"
        )
    for option in ("max_grad_norm", "loss_scale"):
        if option in group:
            raise UsageError(f"{option} applies to all groups together; pass it to the optimizer")
    if isinstance(group.get("gradients"), str):  # Anything else under that key is the script's own.
        raise UsageError("gradients applies to all groups together; pass it to the optimizer")
    if average is not None and "average" in group:  # Otherwise that key is the script's own.
        raise UsageError("average applies to all groups together; take it out of the group")
    return options_of_rule(group)._replace(
        lr=number("lr", group["lr"]),
        weight_decay=number("weight_decay", group["weight_decay"]),
        maximize=bool(group["maximize"]),
        average_decay=parse_average(average) or 0.0,
    )
