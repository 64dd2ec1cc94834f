"""Parameters that are not the optimizer's, whose gradients DDP would have averaged."""

import weakref
from contextlib import ExitStack
from functools import partial

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._errors import UsageError
from .._optim.rules import Adam
from .._tensors.param_registry import listed
from .._tensors.shards import is_dtensor
from .weight_caster import has_replicas


def unmanaged_params(model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    own = {id(param) for _, param, _ in listed(optimizer.param_groups)}
    return {name: param for name, param in model.named_parameters() if id(param) not in own}


def refuse_other_optimizers(model: nn.Module, undo: ExitStack) -> None:
    """For a model that DDP would have wrapped, and whose optimizer has not been seen."""
    if not has_replicas():
        return
    reference = weakref.ref(model)

    def check(optimizer: Optimizer, *_: object) -> None:
        if (alive := reference()) is None or isinstance(optimizer, Adam):
            return
        replicated = {id(param) for param in alive.parameters() if not is_dtensor(param)}
        if any(id(p) in replicated for group in optimizer.param_groups for p in group["params"]):
            raise UsageError(
                f"this {type(optimizer).__name__} has not been prepared, so nothing averages its "
                "gradients over the ranks; pass it to accelerator.prepare()"
            )

    undo.enter_context(register_optimizer_step_pre_hook(check))


def refuse_gradients(model: nn.Module, optimizer: Optimizer, undo: ExitStack) -> None:
    """With several ranks, whatever else used those gradients would drive the replicas apart."""
    if not has_replicas():
        return
    reference = weakref.ref(optimizer)
    joined: set[str] = set()

    def check(name: str, param: Tensor) -> None:
        groups = getattr(reference(), "param_groups", ())
        if name not in joined and not any(
            param is own for group in groups for own in group["params"]
        ):
            raise UsageError(
                f"tensor {name!r} has a gradient but is not in the optimizer, so nothing averages "
                "that over the ranks; add it to the optimizer, or call requires_grad_(False)"
            )
        joined.add(name)

    for name, param in unmanaged_params(model, optimizer).items():
        if param.is_floating_point() and not is_dtensor(param):
            # A frozen one may be unfrozen later, but takes no hook meanwhile.
            trainable, hook = param.requires_grad, partial(check, name)
            undo.enter_context(param.requires_grad_().register_post_accumulate_grad_hook(hook))
            param.requires_grad_(trainable)
