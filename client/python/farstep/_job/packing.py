"""Turns values into bytes that may cross a network or lie in a file, and back."""

import builtins
import io
import json
from typing import Any

import torch

from .. import _errors

# The exceptions that can be made from a message alone.
_KINDS: dict[str, type[Exception]] = {
    name: kind
    for name, kind in (vars(builtins) | vars(_errors)).items()
    if isinstance(kind, type)
    and issubclass(kind, Exception)
    and not issubclass(kind, UnicodeError)
    and name != "ExceptionGroup"
}


def pack(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def unpack(data: bytes) -> Any:
    # These bytes have been on servers and in files, so they may not name code.
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def pack_error(error: Exception) -> str:
    """Keeps the message, and the nearest class that is Farstep's or built in."""
    kind = next(kind for kind in type(error).__mro__ if _KINDS.get(kind.__name__) is kind)
    detail = (error.reason, error.ranks) if isinstance(error, _errors.Error) else (None, ())
    return json.dumps([kind.__name__, str(error), *detail])


def unpack_error(text: str) -> Exception:
    kind, message, reason, ranks = json.loads(text)
    error = _KINDS[kind](message)
    if isinstance(error, _errors.Error):
        error.reason, error.ranks = reason, tuple(ranks)
    return error
