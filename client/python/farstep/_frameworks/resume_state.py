"""A framework's state at one step, which travels with that step as the optimizer's `user_state`.

The bytes are a first line that names the format, a line of JSON, and the output of `torch.save`.
"""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._compat.tensors import tree_leaves
from .._job.packing import pack, unpack

_HEADING = b"farstep point 1\n"
# It goes to every server with every step.
MAX_PART_BYTES = 1 << 20


@dataclass(frozen=True)
class Part:
    """Something of the trainer's that changes as training goes on."""

    get: Callable[[], Any]
    put: Callable[[Any], object]


@dataclass(frozen=True)
class ResumeState:
    framework: str
    stamp: str  # Unlike that of any other step, of this run or of one that was rewound.
    step: int  # As the framework counts, skipped ones too, with this one included.
    rank: int
    body: bytes

    @classmethod
    def decode(cls, data: bytes) -> "ResumeState | None":
        if not data.startswith(_HEADING):
            return None
        _, line, body = data.split(b"\n", 2)
        return cls(**json.loads(line), body=body)

    def encode(self) -> bytes:
        line = json.dumps({key: value for key, value in vars(self).items() if key != "body"})
        return b"".join((_HEADING, line.encode(), b"\n", self.body))

    @property
    def parts(self) -> dict[str, Any]:
        parts: dict[str, Any] = unpack(self.body)
        return parts


def why_unfit(value: object) -> str:
    """Empty if a resume state can hold it."""
    size = sum(leaf.nbytes for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
    try:
        size = size if size > MAX_PART_BYTES else len(data := pack(value))
        if size <= MAX_PART_BYTES:
            unpack(data)
    except Exception:  # Pickling may raise anything.
        return "torch.load(weights_only=True) cannot read it"
    return f"it has {size:,} bytes, over {MAX_PART_BYTES:,}" if size > MAX_PART_BYTES else ""


def random_state(device: torch.device) -> dict[str, Any]:
    version, words, gauss = random.getstate()
    kind, keys, *rest = np.random.get_state()
    return {
        "python": (version, torch.tensor(words, device="cpu"), gauss),
        "numpy": (kind, torch.from_numpy(np.asarray(keys, np.int64)), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def set_random_state(device: torch.device, state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    kind, keys, *rest = state["numpy"]
    np.random.set_state((kind, keys.numpy().astype(np.uint32), *rest))
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], device)
