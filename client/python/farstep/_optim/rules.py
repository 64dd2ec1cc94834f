"""The optimizers: each has the arguments of its rule, and says what a group's options mean."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._errors import UsageError
from .._native import Rule
from .._settings import GroupOptions, fraction, number
from .optimizer import Optimizer

_Init = TypeVar("_Init", bound=Callable[..., None])


def _passing_options_on(init: _Init) -> _Init:
    """Shows Optimizer's arguments in place of `**options`, to help() and to argument parsers."""
    own, base = (inspect.signature(each) for each in (init, Optimizer.__init__))
    shared = [each for each in base.parameters.values() if each.kind is each.KEYWORD_ONLY]
    named = [each for each in own.parameters.values() if each.kind is not each.VAR_KEYWORD]
    vars(init)["__signature__"] = own.replace(parameters=[*named, *shared])
    return init


def _betas(group: Mapping[str, Any]) -> tuple[float, float]:
    try:
        beta1, beta2 = group["betas"]
    except (TypeError, ValueError):
        raise UsageError(f"betas must be two numbers, not {group['betas']!r}") from None
    return number("betas[0]", beta1, below=1), number("betas[1]", beta2, below=1)


class Adam(Optimizer):
    """torch.optim.Adam. See `Optimizer` for `options`."""

    @_passing_options_on
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults, **options)

    @staticmethod
    def _rule_of(group: Mapping[str, Any]) -> Rule:
        return Rule.AMSGRAD if group.get("amsgrad") else Rule.ADAM

    @staticmethod
    def _options_of(group: Mapping[str, Any]) -> GroupOptions:
        beta1, beta2 = _betas(group)
        eps, decoupled = number("eps", group["eps"]), bool(group["decoupled_weight_decay"])
        return GroupOptions(beta1=beta1, beta2=beta2, eps=eps, decoupled=decoupled)


class AdamW(Adam):
    """torch.optim.AdamW. It also takes `Adam`'s keywords."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        # As in PyTorch, where groups saved by Adam take on AdamW's decay.
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True


class SGD(Optimizer):
    """torch.optim.SGD. Only a group with momentum gets buffers.

    Notes:

    A group that has had momentum before the first step keeps its buffers, so its momentum may fall
    to 0 and return. Any other cannot be given momentum after that step.
    """

    @_passing_options_on
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        checked = self._options_of(defaults)
        if nesterov and (not checked.momentum or checked.dampening):
            raise UsageError("Nesterov momentum requires a momentum and zero dampening")
        super().__init__(params, defaults, **options)

    @staticmethod
    def _rule_of(group: Mapping[str, Any]) -> Rule:
        return Rule.MOMENTUM_SGD if number("momentum", group["momentum"]) else Rule.SGD

    @staticmethod
    def _options_of(group: Mapping[str, Any]) -> GroupOptions:
        momentum = number("momentum", group["momentum"])
        return GroupOptions(
            momentum=momentum,
            dampening=fraction("dampening", group["dampening"]),
            nesterov=bool(group["nesterov"] and momentum),
        )


class Adagrad(Optimizer):
    """torch.optim.Adagrad, for dense gradients."""

    @_passing_options_on
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "eps": eps,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults, **options)

    @staticmethod
    def _rule_of(group: Mapping[str, Any]) -> Rule:
        return Rule.ADAGRAD

    @staticmethod
    def _options_of(group: Mapping[str, Any]) -> GroupOptions:
        eps, lr_decay = (number(name, group[name]) for name in ("eps", "lr_decay"))
        return GroupOptions(eps=eps, lr_decay=lr_decay)


class Lion(Optimizer):
    """Steps by the sign of one moment, with decoupled weight decay.

    Notes:

    With g the gradient, a step is:

        w = w * (1 - lr * weight_decay) - lr * sign(betas[0] * exp_avg + (1 - betas[0]) * g)
        exp_avg = betas[1] * exp_avg + (1 - betas[1]) * g
    """

    @_passing_options_on
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults, **options)

    @staticmethod
    def _rule_of(group: Mapping[str, Any]) -> Rule:
        return Rule.LION

    @staticmethod
    def _options_of(group: Mapping[str, Any]) -> GroupOptions:
        beta1, beta2 = _betas(group)
        return GroupOptions(beta1=beta1, beta2=beta2, decoupled=True)
