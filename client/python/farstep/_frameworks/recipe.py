"""Which of Farstep's optimizers is to take the place of a script's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._deepspeed.optimizer import OptimizerBlock
from .._errors import UsageError
from .._optim import rules
from .._optim.optimizer import Optimizer

SIGN_OF_ZERO = (
    "Farstep's Lion takes the sign of 0 to be 0, where DeepSpeed's moves a weight that has never "
    "had a gradient by the whole rate at every step."
)


@dataclass(frozen=True)
class Recipe:
    kind: type[Optimizer]
    moments: str = "fp32"
    average: float | None = None
    replaces: str = ""  # The other library's format of moments, for the log.
    # The tensors that have fp32 moments in spite of that format.
    keeps_fp32: Callable[[Tensor], bool] | None = None
    keeps_embeddings: bool = False
    difference: str = ""  # Of the formulas, for the log.
    # Puts a group's options in PyTorch's terms, in place, or refuses them.
    fit_group: Callable[[dict[str, Any]], None] = lambda _: None
    # Does the same for a tensor's saved state.
    fit_state: Callable[[dict[str, Any]], dict[str, Any]] = dict

    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        """`moments` and `average`, of which an integration's own come first."""
        average = self.average if given.get("average") is None else given["average"]
        return {"moments": given.get("moments", self.moments), "average": average}


class Planned(torch.optim.Optimizer):
    """Has groups for schedulers to work on, but no state, and needs no library to be installed."""

    def __init__(self, params: ParamsT, *, recipe: Recipe, **defaults: Any) -> None:
        super().__init__(params, defaults)
        self.recipe = recipe

    def step(self, closure: Any = None) -> NoReturn:
        raise UsageError(
            "this optimizer steps only on Farstep's servers, once its framework has prepared it"
        )


def optimizer_of(block: OptimizerBlock, params: ParamsT) -> torch.optim.Optimizer:
    """That of a DeepSpeed config. PyTorch has no Lion, and its Adagrad takes memory at once."""
    if block.name in ("Adam", "SGD"):
        made: torch.optim.Optimizer = getattr(torch.optim, block.name)(params, **block.arguments)
        return made
    recipe = Recipe(getattr(rules, block.name), difference=SIGN_OF_ZERO * (block.name == "Lion"))
    return Planned(params, recipe=recipe, **block.arguments)
