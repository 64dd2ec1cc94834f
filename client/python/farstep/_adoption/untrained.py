"""What a checkpoint of the job lacks: the model's buffers and frozen tensors."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor, nn

from .._errors import warn
from .._pretrained import fill_locally
from .._shards import is_dtensor
from .._sources import open_sources
from .._streaming.parameter import Streamed
from .._transformers import as_in_memory
from .takeover import plain_name


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    named = model.state_dict(keep_vars=True).items()
    return {plain_name(name): value for name, value in named if isinstance(value, Tensor)}


def trained_names(model: nn.Module) -> set[str]:
    """The keys of the state dict that the job's masters cover, with all names of tied ones."""
    return {name for name, tensor in _tensors(model).items() if tensor.requires_grad}


def save_untrained(model: nn.Module, path: Path) -> None:
    """Collective. The first rank writes."""
    leading = not dist.is_initialized() or dist.get_rank() == 0
    untrained = {id(t): (name, t) for name, t in _tensors(model).items() if not t.requires_grad}
    values: dict[str, Any] = dict(untrained.values())
    for name, tensor in values.items():
        streamed = isinstance(tensor, Streamed)  # A view would keep its layer on the device.
        whole = tensor.full_tensor() if is_dtensor(tensor) else tensor
        values[name] = whole.detach().to("cpu", copy=streamed).contiguous() if leading else None
    if leading:
        save_file(values, path)


def load_untrained(model: nn.Module, path: Path, saved: set[str]) -> None:
    """Reads from safetensors, piece by piece, all but the `saved`, which the job will provide."""
    targets = _tensors(model)
    sources = as_in_memory(model, open_sources(path), targets)
    sources = {plain_name(name): source for name, source in sources.items()}
    aliases: dict[int, list[str]] = defaultdict(list)
    for name, target in targets.items():
        aliases[id(target)].append(name)
    with torch.no_grad():
        for names in aliases.values():
            if saved.intersection(names):
                continue
            name = next((name for name in names if name in sources), "")
            if name and sources[name].shape == targets[name].shape:
                for _ in fill_locally(name, targets[name], sources[name]):
                    pass
            else:
                warn(f"{path} has no tensor {names[0]!r} of its shape, so that stays as it is")
