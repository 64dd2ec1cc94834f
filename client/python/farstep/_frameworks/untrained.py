"""What a checkpoint of the job lacks: buffers, and the parameters that it does not train."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from .._compat.modules import plain_name
from .._errors import warn
from .._job.bootstrap import is_first_rank
from .._loading.pretrained import fill_locally
from .._loading.sources import open_sources
from .._loading.transformers import as_in_memory
from .._tensors.shards import is_dtensor
from .._tensors.streamed_param import Streamed


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    named = model.state_dict(keep_vars=True).items()
    return {plain_name(name): value for name, value in named if isinstance(value, Tensor)}


def gather(tensors: dict[str, Any]) -> dict[str, Tensor]:
    """Collective. Whole and on the CPU for the first rank, and empty for the others."""
    leading = is_first_rank()
    values: dict[int, Tensor] = {}
    for key, tensor in {id(tensor): tensor for tensor in tensors.values()}.items():
        streamed = isinstance(tensor, Streamed)  # A view would keep its layer on the device.
        whole = tensor.full_tensor() if is_dtensor(tensor) else tensor
        if leading:
            values[key] = whole.detach().to("cpu", copy=streamed).contiguous()
    return {name: values[id(tensor)] for name, tensor in tensors.items() if leading}


def save_untrained(model: nn.Module, path: Path, trained: set[str]) -> None:
    """Collective. The first rank writes."""
    untrained = {id(t): (name, t) for name, t in tensors_of(model).items() if name not in trained}
    values = gather(dict(untrained.values()))
    if is_first_rank():
        save_file(values, path)


def load_untrained(model: nn.Module, path: Path, saved: set[str]) -> None:
    """Reads from safetensors, piece by piece, all but the `saved`, which the job will provide."""
    targets = tensors_of(model)
    sources = as_in_memory(model, open_sources(path), targets, whole=True)
    sources = {plain_name(name): source for name, source in sources.items()}
    aliases: dict[int, list[str]] = defaultdict(list)
    for name, target in targets.items():
        aliases[id(target)].append(name)
    kind = next((type(t) for t in targets.values() if isinstance(t, Streamed)), Streamed)
    with torch.no_grad(), kind.loading():
        for names in aliases.values():
            if saved.intersection(names):
                continue
            name = next((name for name in names if name in sources), "")
            if name and sources[name].shape == targets[name].shape:
                for _ in fill_locally(name, targets[name], sources[name]):
                    pass
            else:
                warn(f"{path} has no tensor {names[0]!r} of its shape, so that stays as it is")
