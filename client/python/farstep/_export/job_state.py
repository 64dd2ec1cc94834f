"""The job's half of a checkpoint: masters, moments, counters and the groups' options."""

import base64
import json
import subprocess
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._job.rank_state import RankState
from .._loading.sources import Source
from .reading import lazy, read_into

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_ARRAYS = ("master", "exp_avg", "exp_avg_sq")


@dataclass
class SavedTensor:
    name: str
    dtype: torch.dtype  # On the trainers.
    shape: tuple[int, ...]
    step: int
    # For each: its file, its offset in that, its first element, and its elements.
    chunks: list[tuple[Path, int, int, int]] = field(default_factory=list)

    def array(self, name: str) -> Source:
        return lazy(self.name, torch.float32, self.shape, partial(self._read, _ARRAYS.index(name)))

    def _read(self, row: int) -> Tensor:
        values = torch.empty(self.shape, dtype=torch.float32)
        for path, offset, begin, size in self.chunks:
            read_into(values.view(-1)[begin : begin + size], path, offset + 4 * row * size)
        return values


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
            )
            for tensor, step in zip(
                manifest.get("tensors", ()), progress.get("tensor_steps", ()), strict=True
            )
        ]
        for shard in manifest.get("shards", ()):
            for chunk in shard.get("ranges", ()):
                offset, begin, size = (int(chunk.get(k, 0)) for k in ("offset", "begin", "size"))
                place = (folder / shard["file"], offset, begin, size)
                tensors[chunk.get("tensor", 0)].chunks.append(place)
        self.tensors = {tensor.name: tensor for tensor in tensors}
        # The saver's has the rate for the next step, since a scheduler has stepped by then.
        state = manifest.get("saver_state") or manifest.get("rank_states", [""])[0]
        self.rank_state = RankState.decode(base64.b64decode(state))
