"""Gives a model that was built on the meta device its memory, and the buffers that no file has."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .._compat.modules import (
    buffer_table,
    convert_tensors,
    drop_weak_references,
    is_persistent,
    parameter_table,
)
from .._errors import UsageError
from .._tensors.shards import is_dtensor
from .peft import unborn_adapters
from .transformers import initializers


def check_attributes(model: nn.Module) -> None:
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            # One with a history is computed from the parameters at each forward pass.
            if isinstance(value, Tensor) and value.is_meta and value.grad_fn is None:
                raise UsageError(
                    f"init_from cannot fill {_join(prefix, name)!r}, which is on the meta device "
                    "but is neither a parameter nor a buffer; register it, or give it a device"
                )


def rebuild_buffers(model: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Returns non-persistent buffers with their values, and changes nothing."""
    rebuilt = []
    known = dict(initializers(model))
    for prefix, module in model.named_modules():
        buffers = {
            name: buffer
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
            # Those of a Hugging Face model always, because to_empty() leaves them as garbage.
            if not is_persistent(module, name) and (buffer.is_meta or module in known)
        }
        if not buffers:
            continue
        initialize = known.get(module) or getattr(module, "reset_parameters", lambda: None)
        # What is the same from two different starts has been written.
        first, second = (_initialized(module, buffers, initialize, fill) for fill in (0, 1))
        for name, buffer in buffers.items():
            if not first[name].is_meta and torch.equal(first[name], second[name]):
                rebuilt.append((buffer, first[name]))
            elif buffer.is_meta:
                raise UsageError(
                    f"init_from cannot fill buffer {_join(prefix, name)!r}: files do not hold "
                    f"non-persistent buffers, and {type(module).__name__} does not rebuild it; "
                    "set it in the module's reset_parameters(), or create it on a real device"
                )
    return rebuilt


def _initialized(
    module: nn.Module, buffers: dict[str, Tensor], initialize: Callable[[], object], fill: int
) -> dict[str, Tensor]:
    with _stand_ins(module), torch.no_grad(), torch.device("cpu"), torch.random.fork_rng([]):
        for name, buffer in buffers.items():
            buffer_table(module)[name] = torch.full(buffer.shape, fill, dtype=buffer.dtype)
        initialize()
        return {name: module.get_buffer(name) for name in buffers}


@contextmanager
def _stand_ins(root: nn.Module) -> Iterator[None]:
    """Meanwhile all tensors are on the meta device, so setting them up costs and harms nothing."""
    before = [
        (module, dict(parameter_table(module)), dict(buffer_table(module)))
        for module in root.modules()
    ]
    try:
        for module, parameters, buffers in before:
            for name, p in parameters.items():
                stand_in = None if p is None else nn.Parameter(_meta(p), False)
                parameter_table(module)[name] = stand_in
            for name, buffer in buffers.items():
                buffer_table(module)[name] = None if buffer is None else _meta(buffer)
        yield
    finally:
        for module, parameters, buffers in before:
            parameter_table(module).update(parameters)
            buffer_table(module).update(buffers)


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def materialize(model: nn.Module, device: torch.device | None, parameters: bool = True) -> None:
    """Unlike `to_empty`, keeps each tensor's identity, and so its ties and its place in groups."""
    tensors = [*(model.parameters() if parameters else ()), *model.buffers()]
    if not any(tensor.is_meta for tensor in tensors):
        return
    mesh = next((getattr(t, "device_mesh", None) for t in tensors if is_dtensor(t)), None)
    if device is None:
        usual = "cuda" if torch.cuda.is_available() else "cpu"
        device = torch.device(usual if mesh is None else mesh.device_type)
    for module in model.modules():
        drop_weak_references(module)  # A tensor with a weak reference cannot be swapped.
    for tensor in tensors:
        if tensor.is_meta or (tensor.is_cpu and device.type != "cpu"):
            make = torch.empty_like if tensor.is_meta else Tensor.to
            replace_data(tensor, make(tensor.detach(), device=device))
    convert_tensors(model, lambda tensor: tensor)  # FSDP2 and RNNs then find their tensors again.


def initialize_adapters(model: nn.Module) -> None:
    """Gives those on the meta device memory on the CPU, and the values that PEFT would have."""
    for layer, adapter, kind, params in list(unborn_adapters(model)):
        for param in params:
            replace_data(param, torch.empty_like(param, device="cpu"))
        layer.reset_lora_parameters(adapter, kind)


def replace_data(tensor: Tensor, value: Tensor) -> None:
    """As assigning to `.data`, which cannot pass to or from the meta device."""
    if isinstance(tensor, nn.Parameter):
        value = nn.Parameter(value, tensor.requires_grad)
    value.__dict__ = {**vars(tensor), **vars(value)}
    torch.utils.swap_tensors(tensor, value)


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
