"""Turns the optimizer that a script has made into Farstep's, in place.

Schedulers, wrappers and the script itself already refer to that object.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._compat.interpreter import set_class
from .._compat.modules import plain_name
from .._compat.optimizers import hooks_among, mark_for_schedulers
from .._errors import UsageError
from .._optim.rules import Adam, AdamW
from .._tensors.shards import is_dtensor


def parameter_names(model: nn.Module) -> dict[int, str]:
    """By id(), and the same whether or not the model is compiled or checkpointed."""
    return {id(param): plain_name(name) for name, param in model.named_parameters()}


def is_decoupled(optimizer: Optimizer) -> bool:
    """Whether it is AdamW and not Adam. Any other optimizer is refused."""
    kind = type(optimizer)
    if isinstance(optimizer, Adam):
        raise UsageError(
            "this integration makes Farstep's optimizer itself, once the model is cast and placed; "
            "use torch.optim.AdamW there, and give servers= and the like to the integration"
        )
    if kind in (torch.optim.Adam, torch.optim.AdamW):
        return bool(optimizer.defaults["decoupled_weight_decay"])
    if kind.__name__ in ("DeepSpeedCPUAdam", "FusedAdam"):
        groups = (optimizer.defaults, *optimizer.param_groups)
        if not all(group.get("bias_correction", True) for group in groups):
            raise UsageError("Farstep's servers always correct the bias; remove bias_correction")
        return bool(getattr(optimizer, "adam_w_mode", True))
    raise UsageError(
        f"Farstep's servers run Adam and AdamW, not {kind.__module__}.{kind.__name__}; use "
        "torch.optim.AdamW"
    )


def convert_optimizer(optimizer: Optimizer, model: nn.Module, options: dict[str, Any]) -> Adam:
    """Collective. After an exception the optimizer is PyTorch's still."""
    # A load into an AdamW decouples the decay of every group, where Adam's may differ.
    kind: Any = (
        AdamW if is_decoupled(optimizer) and type(optimizer) is not torch.optim.Adam else Adam
    )
    names = parameter_names(model)
    for index, group in enumerate(optimizer.param_groups):
        _name(group, index, names)
        group.pop("capturable", None)
    earlier = optimizer.state_dict() if optimizer.state else None
    defaults = {key: optimizer.defaults[key] for key in ("lr", "betas", "eps", "weight_decay")}

    old_class: Any = type(optimizer)
    old = dict(vars(optimizer))
    set_class(optimizer, kind)
    assert isinstance(optimizer, Adam)
    try:
        kind.__init__(optimizer, old["param_groups"], **defaults, **options)
    except BaseException:
        set_class(optimizer, old_class)
        optimizer.__dict__ = old
        raise
    # For groups that are added later.
    optimizer.defaults.update({k: v for k, v in old["defaults"].items() if k != "capturable"})
    vars(optimizer).update(hooks_among(old))
    if "step" in old:
        vars(optimizer)["step"] = _step_for_schedulers(optimizer)
    vars(optimizer)["add_param_group"] = partial(_add_group, weakref.ref(optimizer), model)
    optimizer.register_load_state_dict_pre_hook(_keep_masters)
    if earlier:
        optimizer.load_state_dict(earlier)
    return optimizer


def _name(group: dict[str, Any], index: int, names: dict[int, str]) -> None:
    group["param_names"] = [
        names.get(id(param), f"group {index}, parameter {place}")
        for place, param in enumerate(group["params"])
    ]


def _add_group(reference: Any, model: nn.Module, param_group: dict[str, Any]) -> None:
    """PyTorch wants names in all groups or in none, and the script knows of none."""
    optimizer, given = reference(), param_group["params"]
    entries = [given] if isinstance(given, torch.Tensor) else given
    param_group["params"] = [each[1] if isinstance(each, tuple) else each for each in entries]
    _name(param_group, len(optimizer.param_groups), parameter_names(model))
    type(optimizer).add_param_group(optimizer, param_group)


def _step_for_schedulers(optimizer: Adam) -> Callable[..., Any]:
    """A scheduler has bound the old class's step() to the object, and looks for its marks."""
    reference = weakref.ref(optimizer)

    def step(*args: Any, **kwargs: Any) -> Any:
        alive: Any = reference()
        return type(alive).step(alive, *args, **kwargs)

    mark_for_schedulers(optimizer, step)
    return step


def _keep_masters(optimizer: Any, saved: dict[str, Any]) -> dict[str, Any] | None:
    """PyTorch's state has no masters, and the weights that would replace them are now rounded."""
    if "state" not in saved or "param_groups" not in saved:
        return None
    keys = (key for group in saved["param_groups"] for key in group["params"])
    params = (param for group in optimizer.param_groups for param in group["params"])
    state = dict(saved["state"])
    for key, param in zip(keys, params, strict=False):
        if state.get(key) and "master" not in state[key] and not is_dtensor(param):
            state[key] = {**state[key], "master": optimizer.read_state(param)["master"]}
    return {**saved, "state": state}
