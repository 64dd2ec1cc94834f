"""Puts a tensor's state, as another library's optimizer has saved it, in PyTorch's terms."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

# Within which bitsandbytes hides its tensors from FSDP.
_WRAPPED = "__bnb_optimizer_quant_state__"
_BLOCK = 256  # Elements that share one of its scales.


def translate_state(entry: Mapping[str, Any], moments: tuple[str, ...]) -> dict[str, Any]:
    """`moments` are the names of the rule's, in PyTorch's order. Another rule's state stays so."""
    entry = {**entry, **entry.get(_WRAPPED, {})}
    if "state1" in entry:
        return _from_bitsandbytes(entry, moments)
    return {key: _dequantized(value) for key, value in entry.items()}


def _from_bitsandbytes(entry: Mapping[str, Any], moments: tuple[str, ...]) -> dict[str, Any]:
    numbers = [number for number in (1, 2) if f"state{number}" in entry]
    names = moments if len(moments) == len(numbers) else [f"state{each}" for each in numbers]
    state = {"step": entry["step"]}
    for number, name in zip(numbers, names, strict=True):
        values = entry[f"state{number}"]
        if not values.is_floating_point():
            scales = entry[f"absmax{number}"]
            # Its older releases had larger blocks.
            block = _BLOCK if len(scales) == -(-values.numel() // _BLOCK) else 2048
            scales = scales.repeat_interleave(block)[: values.numel()].view(values.shape)
            values = entry[f"qmap{number}"][values.int()] * scales
        state[name] = values
    return state


def _dequantized(value: Any) -> Any:
    is_torchaos = isinstance(value, Tensor) and type(value).__module__.startswith("torchao.")
    return value.dequantize() if is_torchaos else value
