"""What the Trainer's `optim=` names, without the library that Transformers would import for it."""

import importlib
import importlib.util
import re
from dataclasses import replace
from typing import Any

from .._errors import UsageError
from .._optim.rules import Adagrad, AdamW, Lion
from .libraries import LEAST_QUANTIZED, SERVED, torchao_recipe
from .recipe import Planned, Recipe

# Transformers makes these itself. Only its older versions have Apex's.
_STOCK = ("adamw_torch", "adamw_torch_fused", "adamw_apex_fused", "sgd", "adagrad")
_BITSANDBYTES = re.compile(r"(?:paged_)?(adamw|lion)_(?:bnb_)?(8|32)bit")
_TORCHAO = re.compile(r"adamw_torch_([48]bit)")


def _name(args: Any) -> str:
    return str(getattr(args.optim, "value", args.optim))


def class_and_arguments(args: Any, stock: Any) -> tuple[Any, dict[str, Any]]:
    """As `get_optimizer_cls_and_kwargs`. `stock()` gives Transformers' own answer."""
    name = _name(args)
    if name in _STOCK:
        kind, arguments = stock()
        if name == "adagrad":  # PyTorch's would fill its sums at once, on the trainer.
            return Planned, {**arguments, "recipe": Recipe(Adagrad)}
        return kind, arguments
    # For these, Transformers reads nothing from optim_args that is part of the formula.
    arguments = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2)}
    if parts := _BITSANDBYTES.fullmatch(name):
        recipe = Recipe(AdamW if parts[1] == "adamw" else Lion)
        if parts[2] == "8":
            recipe = replace(
                recipe,
                moments="int8",
                replaces="bitsandbytes' 8-bit",
                keeps_fp32=lambda param: param.numel() < LEAST_QUANTIZED,
                keeps_embeddings=True,
            )
    elif parts := _TORCHAO.fullmatch(name):
        recipe = torchao_recipe(True, parts[1], 256)
    else:
        raise UsageError(
            f"{SERVED}, and optim={name!r} has another formula or is for other devices; choose "
            "adamw_torch, adamw_8bit, lion_32bit, lion_8bit, sgd or adagrad"
        )
    if recipe.kind is AdamW:
        arguments |= {"eps": args.adam_epsilon, "weight_decay": 0.01}
    return Planned, {**arguments, "recipe": recipe}


def allow_saved_state(args: Any) -> None:
    """torch.load reads torchao's moments, in a checkpoint of its own, only after this import."""
    if _TORCHAO.fullmatch(_name(args)) and importlib.util.find_spec("torchao"):
        importlib.import_module("torchao.optim")
