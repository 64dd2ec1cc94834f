"""Turns the optimizer that a script has made into Farstep's, in place.

Schedulers, wrappers and the script itself already refer to that object.
"""

import inspect
import logging
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from .._compat.interpreter import set_class
from .._compat.modules import plain_name
from .._compat.optimizers import hooks_among, mark_for_schedulers
from .._job.bootstrap import is_first_rank
from .._optim.optimizer import Optimizer
from .._optim.rules import SGD, Adagrad, Adam, AdamW, Lion
from .._tensors.shards import is_dtensor
from .foreign_state import translate_state
from .libraries import recipe_of
from .own_optimizers import give_up_job
from .recipe import Recipe

_log = logging.getLogger("farstep")
_MOMENTS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((Adam, AdamW), ("exp_avg", "exp_avg_sq")),
    SGD: ("momentum_buffer",),
    Adagrad: ("sum",),
    Lion: ("exp_avg",),
}


def parameter_names(model: nn.Module) -> dict[int, str]:
    """By id(), and the same whether or not the model is compiled or checkpointed."""
    return {id(param): plain_name(name) for name, param in model.named_parameters()}


def accept(optimizer: torch.optim.Optimizer, options: dict[str, Any]) -> Recipe:
    """Refuses what the servers cannot run. Collective for one of Farstep's own."""
    if isinstance(optimizer, Optimizer):
        give_up_job(optimizer, options)
    return recipe_of(optimizer)


def convert_optimizer(
    optimizer: torch.optim.Optimizer, model: nn.Module, options: dict[str, Any]
) -> Optimizer:
    """Collective, after `accept`. After an exception the optimizer has its old class still."""
    recipe, names = recipe_of(optimizer), parameter_names(model)
    kind: Any = recipe.kind
    options = {**options, **recipe.options(options)}
    for index, group in enumerate(optimizer.param_groups):
        _name(group, index, names)
    for group in (optimizer.defaults, *optimizer.param_groups):
        recipe.fit_group(group)
        group.pop("capturable", None)
    earlier = optimizer.state_dict() if _has_stepped(optimizer) else None
    named = inspect.signature(kind).parameters.keys() - options.keys()
    defaults = {key: value for key, value in optimizer.defaults.items() if key in named}

    old_class: Any = type(optimizer)
    old = dict(vars(optimizer))
    set_class(optimizer, kind)
    assert isinstance(optimizer, Optimizer)
    if options["moments"] == recipe.moments:
        optimizer._keeps_fp32_moments = _exceptions(recipe, model)
    try:
        kind.__init__(optimizer, old["param_groups"], **defaults, **options)
    except BaseException:
        set_class(optimizer, old_class)
        optimizer.__dict__ = old
        raise
    optimizer.defaults.update(old["defaults"])  # For groups that are added later.
    vars(optimizer).update(hooks_among(old))
    if "step" in old:
        vars(optimizer)["step"] = _step_for_schedulers(optimizer)
    vars(optimizer)["add_param_group"] = partial(_add_group, weakref.ref(optimizer), model, recipe)
    optimizer.register_load_state_dict_pre_hook(partial(_fit_saved, recipe))
    if recipe.replaces and is_first_rank():
        _log.warning(
            'Farstep keeps moments="%s" in place of %s format, which rounds otherwise.',
            options["moments"],
            recipe.replaces,
        )
    if recipe.difference and is_first_rank():
        _log.warning(recipe.difference)
    if earlier:
        optimizer.load_state_dict(earlier)
    return optimizer


def _has_stepped(optimizer: torch.optim.Optimizer) -> bool:
    """PyTorch's Adagrad has state from the start, which must not replace a live job's."""
    return any(entry and entry.get("step", 1) > 0 for entry in optimizer.state.values())


def _exceptions(recipe: Recipe, model: nn.Module) -> Callable[[torch.Tensor], bool] | None:
    if not (keeps_fp32 := recipe.keeps_fp32) or not recipe.keeps_embeddings:
        return keeps_fp32
    tables = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    return lambda param: id(param) in tables or keeps_fp32(param)


def _name(group: dict[str, Any], index: int, names: dict[int, str]) -> None:
    group["param_names"] = [
        names.get(id(param), f"group {index}, parameter {place}")
        for place, param in enumerate(group["params"])
    ]


def _add_group(
    reference: Any, model: nn.Module, recipe: Recipe, param_group: dict[str, Any]
) -> None:
    """PyTorch wants names in all groups or in none, and the script knows of none."""
    optimizer, given = reference(), param_group["params"]
    entries = [given] if isinstance(given, torch.Tensor) else given
    param_group["params"] = [each[1] if isinstance(each, tuple) else each for each in entries]
    _name(param_group, len(optimizer.param_groups), parameter_names(model))
    recipe.fit_group(param_group)
    type(optimizer).add_param_group(optimizer, param_group)


def _step_for_schedulers(optimizer: Optimizer) -> Callable[..., Any]:
    """A scheduler has bound the old class's step() to the object, and looks for its marks."""
    reference = weakref.ref(optimizer)

    def step(*args: Any, **kwargs: Any) -> Any:
        alive: Any = reference()
        return type(alive).step(alive, *args, **kwargs)

    mark_for_schedulers(optimizer, step)
    return step


def _fit_saved(recipe: Recipe, optimizer: Any, saved: dict[str, Any]) -> dict[str, Any] | None:
    """Others' state has no masters, and the weights that would replace them are now rounded."""
    if "state" not in saved or "param_groups" not in saved:
        return None
    groups = [dict(group) for group in saved["param_groups"]]
    for group in groups:
        recipe.fit_group(group)
    keys = (key for group in groups for key in group["params"])
    params = (param for group in optimizer.param_groups for param in group["params"])
    state = dict(saved["state"])
    for key, param in zip(keys, params, strict=False):
        if state.get(key) and "master" not in state[key]:
            state[key] = translate_state(recipe.fit_state(state[key]), _MOMENTS[recipe.kind])
            # Adagrad has entries for frozen tensors too, which need no place on the servers.
            if not is_dtensor(param) and (param.requires_grad or state[key].get("step", 1)):
                state[key]["master"] = optimizer.read_state(param)["master"]
    return {**saved, "state": state, "param_groups": groups}
