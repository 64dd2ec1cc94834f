"""Writes a published version into a model's own tensors."""

from collections.abc import Collection, Mapping
from itertools import chain
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .. import _native
from .._errors import LeaseLostError, UsageError
from .._export.hugging_face import prefix_within
from .._tensors.shards import is_dtensor
from .lease import Destinations, Lease, Part, batches, buffers_of, checkpoint_names, lease_newest

Model: TypeAlias = nn.Module | Mapping[str, Tensor]

_TRIES = 4


def update(
    native: _native.Reader, destinations: Destinations, model: Model, average: bool, prefix: str
) -> int:
    tensors = _named_tensors(model)
    for tries in range(1, _TRIES + 1):
        lease = lease_newest(native, prefix)
        try:
            _write(native, destinations, lease, _places(lease.parts, tensors), average)
            break
        except LeaseLostError as error:
            if tries == _TRIES:
                advice = (
                    f"That happened {_TRIES} times in a row, so the model may hold parts of "
                    "several steps; call update() again, and have the job publish less often"
                )
                error.args = (f"{error}. {advice}",)
                raise
        finally:
            native.release(lease.number)
    return lease.step


def _named_tensors(model: Model) -> dict[str, Tensor]:
    """A tied tensor is there under each of its names."""
    if isinstance(model, nn.Module):
        parameters = model.named_parameters(remove_duplicate=False)
        model = dict(chain(parameters, model.named_buffers(remove_duplicate=False)))
    elif not isinstance(model, Mapping) or not all(
        isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in model.items()
    ):
        raise UsageError(
            f"update() takes a module, or a dict of tensors by name, not a {type(model).__name__}"
        )
    return dict(zip(checkpoint_names(model), model.values(), strict=True))


def _places(parts: dict[str, Part], tensors: dict[str, Tensor]) -> dict[Part, Tensor]:
    if not parts.keys() <= tensors.keys():
        tensors = _named_as(parts, tensors)
    owners: dict[object, str] = {}
    for name, part in parts.items():
        if name not in tensors:
            raise UsageError(f"the model has no place for tensor {name!r}; {_advice(name)}")
        tensor = tensors[name]
        _check(part, tensor)
        address = tensor.data_ptr() if _is_plain(tensor) else 0
        if (other := owners.setdefault((tensor.device, address or id(tensor)), name)) != name:
            raise UsageError(
                f"tensors {other!r} and {name!r} are tied in the model, but the job trains them "
                "apart; untie them"
            )
    return {part: tensors[name] for name, part in parts.items()}


def _named_as(names: Collection[str], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """One side may have a wrapper that the other lacks, such as a LightningModule."""
    if theirs := prefix_within(names, tensors):
        return {theirs + name: tensor for name, tensor in tensors.items()}
    first = next(iter(names))
    starts = (name.removesuffix(first) for name in tensors if name.endswith(f".{first}"))
    ours = [start for start in starts if all(start + name in tensors for name in names)]
    if len(ours) > 1:
        raise UsageError(
            f"the job's tensors fit both {ours[0]!r} and {ours[1]!r} in the model; pass update() "
            "the part that should get them"
        )
    return {name: tensors[ours[0] + name] for name in names} if ours else tensors


def _advice(name: str) -> str:
    if " " in name:
        return (
            "give the optimizer model.named_parameters(), with names that are unique across "
            "pipeline stages, or give update() a dict with the job's names"
        )
    return (
        "build it as the trainers do, with any PEFT adapters, or choose a part of the job with "
        "prefix="
    )


def _check(part: Part, tensor: Tensor) -> None:
    if is_dtensor(tensor):
        fault = (
            "is a DTensor, whose ranks could each get another step; take snapshot(shard=, "
            "shard_dim=) on every rank, and compare the snapshots' ids"
        )
    elif is_lazy(tensor) or tensor.is_meta:
        fault = "is lazy or on the meta device; give it memory first"
    elif not tensor.is_floating_point() or tensor.itemsize < 2 or tensor.layout != torch.strided:
        fault = (
            f"is {tensor.dtype} with layout {tensor.layout}; quantize the tensors of snapshot() "
            "yourself"
        )
    elif tensor.shape != part.shape:
        fault = f"has shape {list(tensor.shape)}, but the job's has {list(part.shape)}"
    else:
        return
    raise UsageError(f"the model's tensor {part.name!r} {fault}")


def _is_plain(tensor: Tensor) -> bool:
    """A subclass may keep its values elsewhere than at `data_ptr()`."""
    return type(tensor) in (Tensor, nn.Parameter)


def _write(
    native: _native.Reader,
    destinations: Destinations,
    lease: Lease,
    places: dict[Part, Tensor],
    average: bool,
) -> None:
    destination = {part: destinations.of(native, tensor.device) for part, tensor in places.items()}
    direct = {
        part: tensor
        for part, tensor in places.items()
        if _is_plain(tensor) and tensor.is_contiguous()
        if tensor.dtype is part.dtype and tensor.device == destination[part]
    }
    # Before the first write, so that it holds after a failure too.
    torch.autograd.graph.increment_version(list(places.values()))
    torch.clear_autocast_cache()
    native.read(lease.number, average, True, buffers_of(list(direct), list(direct.values())))
    with torch.inference_mode():
        for batch in batches(part for part in places if part not in direct):
            # Deltas apply to these too, if they come out as the last version was. fp32 has none.
            copies = [part.empty(destination[part]) for part in batch]
            for part, copy in zip(batch, copies, strict=True):
                if part.dtype is not torch.float32:
                    copy.copy_(places[part])
            native.read(lease.number, average, True, buffers_of(batch, copies))
            for part, copy in zip(batch, copies, strict=True):
                places[part].copy_(copy)
            del copies, copy
