"""Python's own internals: objects' classes, frames and locks."""

import subprocess
import sys
from collections.abc import Callable
from types import FrameType, GeneratorType
from typing import Any

# 0 gives the caller's own frame, and 1 that of its caller.
frame_at: Callable[[int], FrameType] = sys._getframe


def set_class(instance: object, kind: type) -> None:
    """Works even if the object hides its class behind a property, as Accelerate's loaders do."""
    vars(object)["__class__"].__set__(instance, kind)


def subclass_like(model: type, bases: tuple[type, ...], members: dict[str, Any]) -> type[Any]:
    """A new class with the names of `model`, which libraries write into logs and model cards."""
    names = {name: getattr(model, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(model.__name__, bases, names | members)


def interpreter_flags() -> list[str]:
    """Those that this Python was started with, such as -O or torchrun's -u."""
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [*flags, "-u"] if getattr(sys.__stdout__, "write_through", False) else flags


def is_on_stack(wanted: FrameType | None) -> bool:
    """On that of this thread."""
    frame: FrameType | None = sys._getframe()
    while frame and frame is not wanted:
        frame = frame.f_back
    return frame is not None


def owner_of_generator(generator: object, suffix: str) -> object:
    """The `self` of an unfinished generator whose method's name has that suffix, or else None."""
    if not isinstance(generator, GeneratorType) or generator.gi_frame is None:
        return None
    matches = generator.gi_code.co_name.endswith(suffix)
    return generator.gi_frame.f_locals.get("self") if matches else None


def ownership_test(lock: Any) -> Callable[[], bool]:
    """Returns a function that says whether its caller's thread holds the RLock."""
    test: Callable[[], bool] = lock._is_owned
    return test
