"""Python's own internals: objects' classes, frames and locks."""

import sys
from collections.abc import Callable
from types import FrameType, GeneratorType
from typing import Any

# 0 gives the caller's own frame, and 1 that of its caller.
frame_at: Callable[[int], FrameType] = sys._getframe


def set_class(instance: object, kind: type) -> None:
    """Works even if the object hides its class behind a property, as Accelerate's loaders do."""
    vars(object)["__class__"].__set__(instance, kind)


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
