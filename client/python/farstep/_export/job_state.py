"""The job's half of a checkpoint: masters, average, moments, counters and the groups' options."""

import base64
import json
import subprocess
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._errors import CheckpointError
from .._job.rank_state import RankState
from .._loading.sources import Source
from .._tensors.state_kind import array_keys
from .reading import lazy, read_into

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_WEIGHTS = ("master", "average")  # These come first, and are always fp32.


class Chunk(NamedTuple):
    path: Path
    offset: int  # In that file.
    bytes: int
    begin: int  # Its first element.
    size: int


@dataclass
class SavedTensor:
    name: str
    dtype: torch.dtype  # On the trainers.
    shape: tuple[int, ...]
    step: int
    rule: _native.Rule
    moments: str  # As in `moments=`.
    has_average: bool
    chunks: list[Chunk] = field(default_factory=list)

    @property
    def arrays(self) -> tuple[str, ...]:
        """PyTorch's keys, in the stored order."""
        return array_keys(self.rule, self.has_average)

    @property
    def moment_names(self) -> list[str]:
        return [name for name in self.arrays if name not in _WEIGHTS]

    def array(self, name: str) -> Source:
        if name == "average" and self.step == 0:  # The first step starts it from the masters.
            name = "master"
        return lazy(self.name, torch.float32, self.shape, partial(self._read, name))

    def _read(self, name: str) -> Tensor:
        values, row = torch.empty(self.shape, dtype=torch.float32), self.arrays.index(name)
        for chunk in self.chunks:
            part = values.view(-1)[chunk.begin : chunk.begin + chunk.size]
            if name in _WEIGHTS or self.moments == "fp32":
                read_into(part, chunk.path, chunk.offset + 4 * row * chunk.size)
            else:
                part.copy_(self._decode(chunk)[row])
        return values

    def _decode(self, chunk: Chunk) -> Tensor:
        stored = torch.empty(chunk.bytes, dtype=torch.uint8)
        read_into(stored, chunk.path, chunk.offset)
        kind = self.rule, _native.Moments[self.moments.upper()], self.has_average
        decoded = bytearray(_native.decode_state(stored.numpy().tobytes(), chunk.size, *kind))
        return torch.frombuffer(decoded, dtype=torch.float32).view(-1, chunk.size)


class JobState:
    """`command` is the `farstep` program, which first checks every byte of the folder."""

    def __init__(self, folder: Path, command: str) -> None:
        verify = [command, "checkpoint", "verify", str(folder.absolute())]
        if subprocess.run(verify, stdout=subprocess.DEVNULL, check=False).returncode:
            raise CheckpointError(f"{folder} cannot be exported; use an earlier checkpoint")
        # Zeros and empty lists are left out of it.
        manifest = json.loads((folder / "manifest.json").read_bytes())
        progress = manifest["progress"]
        self.step = int(progress.get("step", 0))
        self.loss_scale = float(progress["loss_scale"])
        self.clean_steps = int(progress.get("clean_steps", 0))
        tensors = [
            SavedTensor(
                tensor["name"],
                DTYPES[tensor["dtype"].removeprefix("DTYPE_").lower()],
                tuple(map(int, tensor.get("shape", ()))),
                int(step),
                _native.Rule[tensor.get("rule", "RULE_ADAM").removeprefix("RULE_")],
                tensor.get("moments", "MOMENTS_FP32").removeprefix("MOMENTS_").lower(),
                tensor.get("average", False),
            )
            for tensor, step in zip(
                manifest.get("tensors", ()), progress.get("tensor_steps", ()), strict=True
            )
        ]
        for shard in manifest.get("shards", ()):
            ranges = shard.get("ranges", ())
            offsets = [int(chunk["offset"]) for chunk in ranges] + [int(shard["bytes"])]
            for chunk, (offset, end) in zip(ranges, pairwise(offsets), strict=True):
                begin, size = int(chunk.get("begin", 0)), int(chunk["size"])
                place = Chunk(folder / shard["file"], offset, end - offset, begin, size)
                tensors[chunk.get("tensor", 0)].chunks.append(place)
        self.tensors = {tensor.name: tensor for tensor in tensors}
        # The saver's has the rate for the next step, since a scheduler has stepped by then.
        state = manifest.get("saver_state") or manifest.get("rank_states", [""])[0]
        self.rank_state = RankState.decode(base64.b64decode(state))
