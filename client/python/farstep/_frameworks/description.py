"""What only a running script knows, and `farstep checkpoint export` needs. Checkpoints hold it."""

import json
import logging
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import nn

from .._compat.modules import plain_name
from .._optim.rules import Adam
from .._settings import LossScale

_log = logging.getLogger("farstep")


@dataclass
class Description:
    """The defaults stand for what an older checkpoint does not say. It is stored as JSON."""

    # The names of each group's tensors, frozen ones too, in the optimizer's order.
    groups: list[list[str]] | None = None
    # For each further name of a tied parameter, its first.
    ties: dict[str, str] = field(default_factory=dict)
    # The window and the factor of a dynamic loss scale.
    scale_growth: tuple[int, float] | None = None
    # Of the names in the Hugging Face or PEFT model that has all trained tensors, if one has.
    prefix: str | None = None
    config: dict[str, Any] | None = None
    generation_config: dict[str, Any] | None = None
    adapters: dict[str, dict[str, Any]] = field(default_factory=dict)  # PEFT's configs.

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: str) -> "Description":
        """Ignores what a later version has added."""
        return cls(**{key: v for key, v in json.loads(text).items() if key in vars(cls())})


def describe(model: nn.Module, optimizer: Adam) -> Description:
    """Reads no tensor, so one rank may call it alone."""
    found = Description([list(group["param_names"]) for group in optimizer.param_groups])
    first: dict[int, str] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        if (own := plain_name(name)) != first.setdefault(id(param), own):
            found.ties[own] = first[id(param)]
    if isinstance(scale := optimizer._settings.loss_scale, LossScale):
        found.scale_growth = scale.window, scale.factor
    trained = {id(param) for param in model.parameters() if param.requires_grad}
    for name, module in model.named_modules():
        # A wrapper may pass attributes on, and so the class is asked.
        if hasattr(type(module), "save_pretrained") and trained <= {*map(id, module.parameters())}:
            found.prefix = plain_name(f"{name}.") if name else ""
            try:
                _add_configs(module, found)
            except (AttributeError, TypeError, ValueError) as error:
                _log.warning("Exporting this checkpoint will need --base: %r", error)
            break
    return found


def _add_configs(model: Any, found: Description) -> None:
    if adapters := getattr(model, "peft_config", None):
        configs = {name: c.to_dict() | {"inference_mode": True} for name, c in adapters.items()}
        found.adapters = json.loads(json.dumps(configs, default=sorted))
        return
    # A script's subclass, or FSDP2's, is not there for whoever loads the export.
    known = [kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers")]
    if known:
        is_base = known[0].__name__.endswith("PreTrainedModel")
        name = (type(model) if is_base else known[0]).__name__.removeprefix("FSDP")
        found.config = json.loads(model.config.to_json_string()) | {"architectures": [name]}
        if generation := getattr(model, "generation_config", None):
            found.generation_config = json.loads(generation.to_json_string())
