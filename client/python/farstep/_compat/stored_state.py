"""The private names in files that PyTorch writes."""

import pickle
from enum import EnumMeta
from typing import Any

import torch

_RECORDS = "torch.distributed.checkpoint.metadata"
_PLAIN = {
    "pathlib.PosixPath",
    "pathlib._local.PosixPath",
    "torch.Size",
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.serialization._get_layout",
}


class MetadataUnpickler(pickle.Unpickler):
    """For torch.distributed.checkpoint's .metadata. It admits only what holds data."""

    def find_class(self, module: str, name: str) -> Any:
        if module in ("builtins", "__builtin__") and name == "getattr":
            return _member
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or f"{module}.{name}" in _PLAIN:
            return super().find_class(module, name)
        if module == _RECORDS and name.isidentifier():
            kind = super().find_class(module, name)
            if isinstance(kind, type) and kind.__module__ == module:
                return kind
        raise pickle.UnpicklingError(f"it names {module}.{name}")


def _member(kind: Any, name: str) -> Any:
    """Some versions of Python pickle the member of an enum as a call of getattr."""
    if not isinstance(kind, EnumMeta):
        raise pickle.UnpicklingError(f"it takes the attribute {name!r} of {kind!r}")
    return kind[name]


def scaler_state(scale: float, clean_steps: int, window: int, factor: float) -> dict[str, Any]:
    """The state dict of a torch.amp.GradScaler."""
    return {
        "scale": scale,
        "growth_factor": factor,
        "backoff_factor": 1 / factor,
        "growth_interval": window,
        "_growth_tracker": clean_steps,
    }
