"""What loading a base model's files into a PEFT model takes: its keys, and its new adapters."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def base_of(model: Any) -> nn.Module | None:
    """The model that the adapters were added to, if there are any."""
    if not hasattr(model, "peft_config"):
        return None
    base: nn.Module = model.get_base_model() if hasattr(model, "get_base_model") else model
    return base


def base_key(name: str) -> str:
    return _WRAPPERS.sub("", name.removeprefix("base_model.model."))


def unborn_adapters(model: Any) -> Iterator[tuple[Any, str, Any, list[Tensor]]]:
    """LoRA layers on the meta device, whose first values do not depend on the base's weights."""
    configs = model.peft_config if base_of(model) else {}
    for adapter, config in configs.items():
        kind = getattr(config, "init_lora_weights", None)
        if kind not in (True, "gaussian") or getattr(config, "use_dora", False):
            continue
        pattern = re.compile(rf"lora_(embedding_)?[AB]\.{re.escape(adapter)}(\.|$)")
        for layer in (each for each in model.modules() if hasattr(each, "reset_lora_parameters")):
            own = [param for name, param in layer.named_parameters() if pattern.match(name)]
            if own and all(param.is_meta and type(param) is nn.Parameter for param in own):
                yield layer, adapter, kind, own


def new_adapters(model: nn.Module) -> list[Tensor]:
    """Those that have values, or that `meta.initialize_adapters` can give some."""
    named = model.named_parameters() if base_of(model) else ()
    ready = [param for name, param in named if ".lora_" in name and not param.is_meta]
    return [*ready, *(param for *_, params in unborn_adapters(model) for param in params)]
