"""Keeps DeepSpeed from starting under `farstep run`, and hands its config to Farstep's Trainer."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .._deepspeed.file import Source
from .._frameworks import command

_SWITCH = "ACCELERATE_USE_DEEPSPEED"


class _HiddenText(str):
    """As `args.deepspeed` it is false, so that no library turns to DeepSpeed. Unlike None, it
    carries the config into arguments that are made from these, as TRL makes its own.
    """

    def __bool__(self) -> bool:
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self[:],)  # So that training_args.bin loads without Farstep.


class _HiddenDict(dict[str, Any]):
    """As `_HiddenText`."""

    def __bool__(self) -> bool:
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def set_launchers_aside() -> None:
    """With the switch on, even an Accelerator that only tells the rank would start DeepSpeed."""
    if os.environ.get(_SWITCH, "").lower() == "true":
        del os.environ[_SWITCH]
        command.amend(deepspeed=_launchers_config())


@contextmanager
def kept_out(args: Any) -> Iterator[None]:
    """For the time in which TrainingArguments would start DeepSpeed."""
    set_launchers_aside()
    given, args.deepspeed = args.deepspeed, None
    yield
    if isinstance(given, Mapping) and len(given):
        args.deepspeed, args.farstep_deepspeed = _HiddenDict(given), dict(given)
    elif isinstance(given, str | os.PathLike) and (text := os.fspath(given)[:]) != "":
        args.deepspeed, args.farstep_deepspeed = _HiddenText(text), text
    elif not getattr(args, "farstep_deepspeed", None):
        args.farstep_deepspeed = given or command.settings().get("deepspeed")


def _launchers_config() -> Source:
    """What `accelerate launch` has put into the environment."""

    def setting(name: str, default: str = "none") -> str:
        return os.environ.get(f"ACCELERATE_{name}", default)

    if (file := setting("DEEPSPEED_CONFIG_FILE")) != "none":
        return file
    zero: dict[str, Any] = {"stage": setting("DEEPSPEED_ZERO_STAGE", "2")}
    for block in ("offload_optimizer", "offload_param"):
        given = {
            key: setting(f"DEEPSPEED_{block}_{key}".upper()) for key in ("device", "nvme_path")
        }
        zero[block] = {key: value for key, value in given.items() if value != "none"}
    return {
        "zero_optimization": {key: value for key, value in zero.items() if value},
        "gradient_accumulation_steps": setting("GRADIENT_ACCUMULATION_STEPS", "auto"),
        "gradient_clipping": setting("GRADIENT_CLIPPING", "auto"),
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
    }
