"""The optimizers of PyTorch and of other libraries whose formula is one of the servers'.

Each is known by its exact class, since a subclass may step otherwise. None is imported here.
"""

import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._errors import UsageError
from .._optim.rules import SGD, Adagrad, Adam, AdamW, Lion
from .recipe import SIGN_OF_ZERO, Planned, Recipe

SERVED = "Farstep's servers run Adam, AdamW, SGD, Adagrad and Lion"
# bitsandbytes and torchao do not quantize the moments of a smaller tensor.
LEAST_QUANTIZED = 4096

_TORCH: dict[type, Recipe] = {
    # A load into an AdamW decouples the decay of every group, where Adam's may differ.
    torch.optim.Adam: Recipe(Adam),
    torch.optim.AdamW: Recipe(AdamW),
    torch.optim.SGD: Recipe(SGD),
    torch.optim.Adagrad: Recipe(Adagrad),
}


def recipe_of(optimizer: Any) -> Recipe:
    """Refuses an optimizer with another formula. It changes nothing."""
    kind = type(optimizer)
    if isinstance(optimizer, Planned):
        return optimizer.recipe
    library = _LIBRARIES.get(kind.__module__.partition(".")[0], _like_deepspeeds)
    recipe = _TORCH.get(kind) or library(optimizer, kind.__name__)
    if recipe is None:
        raise UsageError(
            f"{SERVED}, and {kind.__module__}.{kind.__name__} is not known to have one of their "
            "formulas; use torch.optim's class of such a name, or farstep.Lion"
        )
    for group in (optimizer.defaults, *optimizer.param_groups):
        recipe.fit_group(dict(group))
    return recipe


def _refuse(option: str, reason: str) -> NoReturn:
    raise UsageError(f"Farstep's servers do not {reason}; remove {option}")


def _like_deepspeeds(optimizer: Any, name: str) -> Recipe | None:
    """Apex and Transformer Engine have a FusedAdam too."""
    if name in ("DeepSpeedCPUAdam", "FusedAdam"):
        decoupled = getattr(optimizer, "adam_w_mode", True)
        return Recipe(AdamW if decoupled else Adam, fit_group=_check_bias_correction)
    if name in ("DeepSpeedCPULion", "FusedLion"):
        fit_state = partial(_renamed, {"exp_avg_sq": None})  # It is never used.
        return Recipe(Lion, difference=SIGN_OF_ZERO, fit_state=fit_state)
    if name == "DeepSpeedCPUAdagrad":
        fit_state = partial(_renamed, {"exp_avg_sq": "sum"})
        return Recipe(Adagrad, fit_group=partial(_drop, "amsgrad"), fit_state=fit_state)
    return None


def _check_bias_correction(group: dict[str, Any]) -> None:
    if not group.get("bias_correction", True):
        raise UsageError("Farstep's servers always correct the bias; remove bias_correction")


def _drop(key: str, group: dict[str, Any]) -> None:
    group.pop(key, None)


def _renamed(names: dict[str, str | None], state: dict[str, Any]) -> dict[str, Any]:
    return {new: value for key, value in state.items() if (new := names.get(key, key))}


def _lion_pytorch(optimizer: Any, name: str) -> Recipe | None:
    if getattr(optimizer, "decoupled_wd", False):
        _refuse(
            "decoupled_weight_decay=True, and divide weight_decay by lr yourself",
            "divide the decay by the first rate",
        )
    return Recipe(Lion) if name == "Lion" else None


def _timm(_: Any, name: str) -> Recipe | None:
    def check(group: dict[str, Any]) -> None:
        if group.get("caution"):
            _refuse("caution=True", "mask the update by the gradient's sign")
        if group.get("corrected_weight_decay"):
            _refuse("corrected_weight_decay=True", "scale the decay by the rate's square")

    return Recipe(Lion, fit_group=check) if name == "Lion" else None


def _torchao(optimizer: Any, name: str) -> Recipe | None:
    if not (parts := re.fullmatch(r"Adam(W?)(8bit|4bit|Fp8)", name)):
        return None
    return torchao_recipe(bool(parts[1]), parts[2], optimizer.block_size)


def torchao_recipe(decoupled: bool, width: str, block: int) -> Recipe:
    return Recipe(
        AdamW if decoupled else Adam,
        "int8",
        replaces=f"torchao's {width.lower().replace('bit', '-bit')}",
        keeps_fp32=lambda param: param.numel() < LEAST_QUANTIZED or param.numel() % block != 0,
    )


def _bitsandbytes(optimizer: Any, name: str) -> Recipe | None:
    if not (parts := re.fullmatch(r"(?:Paged)?(AdamW?|Lion|SGD|Adagrad)(?:8bit|32bit)?", name)):
        return None
    # Its Adam decays as its AdamW does, apart from the gradient.
    kind = {"Lion": Lion, "SGD": SGD, "Adagrad": Adagrad}.get(parts[1], AdamW)
    settings = vars(optimizer.args)
    if settings.get("percentile_clipping", 100) < 100:
        _refuse("percentile_clipping", "clip by the history of each tensor's norm")
    if settings.get("max_unorm") or settings.get("skip_zeros"):
        _refuse("max_unorm and skip_zeros", "limit a tensor's update, or pass over zeros")
    bits, least = _overridden_bits(optimizer), settings["min_8bit_size"]

    def keeps_fp32(param: Tensor) -> bool:
        return bits.get(id(param), settings["optim_bits"]) != 8 or param.numel() < least

    fit_group = partial(_fit_bitsandbytes, kind)
    if 8 not in (settings["optim_bits"], *bits.values()):
        return Recipe(kind, fit_group=fit_group)
    return Recipe(kind, "int8", None, "bitsandbytes' 8-bit", keeps_fp32, fit_group=fit_group)


def _overridden_bits(optimizer: Any) -> dict[int, int]:
    """What its GlobalOptimManager has been told, by the id() of the parameter."""
    manager, bits = optimizer.mng, {}
    by_module = {
        id(getattr(module, name)): config
        for module, name, config in manager.module_weight_config_triple
    }
    for index, group in enumerate(optimizer.param_groups):
        for place, param in enumerate(group["params"]):
            own = by_module.get(id(param)) or manager.pid2config.get(id(param), {})
            config = {**manager.index2config.get((index, place), {}), **own}
            if other := next((key for key in config if key != "optim_bits"), None):
                _refuse(
                    f"the override of {other} from GlobalOptimManager, and use a group for it",
                    "take options for single tensors",
                )
            if config:
                bits[id(param)] = config["optim_bits"]
    return bits


def _fit_bitsandbytes(kind: type, group: dict[str, Any]) -> None:
    if kind is SGD and "betas" in group:
        if "max_momentum" in group:
            _refuse("bitsandbytes' SGD for torch.optim's", "see a momentum that cycles in betas")
        # It takes dampening and nesterov, and applies neither.
        group["momentum"] = group.pop("betas")[0]
    if kind is Lion and group.get("weight_decay"):
        version = sys.modules["bitsandbytes"].__version__
        if tuple(map(int, version.split(".")[:2])) < (0, 50):
            raise UsageError(
                f"the Lion of bitsandbytes {version} adds its decay to the gradient, which "
                "Farstep's servers do not; install bitsandbytes 0.50 or later, or use farstep.Lion"
            )


_LIBRARIES: dict[str, Callable[[Any, str], Recipe | None]] = {
    "bitsandbytes": _bitsandbytes,
    "lion_pytorch": _lion_pytorch,
    "timm": _timm,
    "torchao": _torchao,
}
