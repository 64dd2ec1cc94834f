"""Lightning's callbacks that average the weights, and the one whose work the servers can do."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.lightning import averaged_model, forget_averaged_model
from .._compat.lightning_packages import find, is_callback, package_of
from .moving_averages import point_to_average
from .resume_state import Part
from .run import Run


def averagers_among(callbacks: list[Any]) -> list[Any]:
    names = ("WeightAveraging", "StochasticWeightAveraging")
    return [each for each in callbacks if any(is_callback(each, name) for name in names)]


def servable_among(callbacks: list[Any], options: dict[str, Any], has_average: bool) -> Any:
    """The callback that asks for the same average as `average=`, or None.

    `has_average` is false if the callback has loaded one that the servers will not.
    """
    averagers = averagers_among(callbacks)
    if not averagers:
        return None
    callback = averagers[0]
    if len(averagers) > 1 or not _is_plain_ema(callback):
        reason = "its schedule or its formula is not the servers'"
    elif not math.isclose(decay := _decay_of(callback), options.get("average") or -1):
        reason = f"the strategy has no average={decay:.12g}"
    elif not has_average:
        reason = "the checkpoint's average is not the servers'"
    elif options.get("device_memory") or options.get("init_from"):
        reason = "it does not go with device_memory= or init_from="
    elif any(is_callback(each, "LearningRateFinder") for each in callbacks):
        reason = "the rate finder rewinds it"
    else:
        return callback
    point_to_average(type(callback).__name__, reason)
    return None


def _is_plain_ema(callback: Any) -> bool:
    return (
        type(callback) is find(package_of(type(callback)), "callbacks:EMAWeightAveraging")
        and callback.update_every_n_steps == 1
        and not callback.update_starting_at_step
        and callback.update_starting_at_epoch is None
    )


def _decay_of(callback: Any) -> float:
    one = torch.ones((), dtype=torch.float64)
    return float(averaged_model(callback).avg_fn(one, 0 * one, 1))


def widen_averages(callbacks: list[Any], module: nn.Module) -> None:
    """They were copied from the module while an earlier training's cast was still on it."""
    for callback in averagers_among(callbacks):
        average = averaged_model(callback)
        for own, param in zip(average.parameters(), module.parameters(), strict=False):
            if own.itemsize < param.itemsize:
                own.data = own.data.to(param.dtype)


class ServedAverage:
    """Has an EMAWeightAveraging keep only the buffers and frozen tensors, until training ends."""

    def __init__(self, callback: Any, module: nn.Module, run: Run, undo: ExitStack) -> None:
        self._callback, self._module, self._run = callback, module, run
        self._copy = averaged_model(callback)
        self._validating, self._hooks = undo.enter_context(ExitStack()), ExitStack()
        undo.callback(self._abandon)
        for own, _ in self._pairs(served=True):
            own.data = own.data.new_empty(0)
        self._wrap(self._copy, update_parameters=self._update)
        self._wrap(
            callback,
            on_validation_epoch_start=lambda *_: self._validating.enter_context(self._lent()),
            on_validation_epoch_end=lambda *_: self._validating.close(),
            on_save_checkpoint=self._save,
            on_train_end=self._hand_back,
        )
        run.track("average of the buffers", Part(self._buffers, self._put_buffers))

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """The callback's average starts from the weights after the first step, not before it."""
        optimizer = self._run.optimizer
        decay = optimizer.average
        optimizer.average = decay if self._copy.n_averaged else 0.0
        try:
            yield
        finally:
            optimizer.average = decay

    def _wrap(self, owner: object, **methods: Any) -> None:
        for name, method in methods.items():
            setattr(owner, name, method)
            self._hooks.callback(delattr, owner, name)

    def _pairs(self, served: bool) -> list[tuple[Tensor, Tensor]]:
        """Each tensor of the copy with the module's."""
        registry = self._run.optimizer._open_session().registry
        own, current = ([*m.parameters(), *m.buffers()] for m in (self._copy.module, self._module))
        pairs = zip(own, current, strict=False)
        return [pair for pair in pairs if (registry.find(pair[1]) is not None) == served]

    @torch.no_grad()
    def _update(self, _: nn.Module) -> None:
        count = self._copy.n_averaged
        for own, current in self._pairs(served=False):
            value = current.detach().to(own.device)
            blends = count and (self._copy.use_buffers or isinstance(current, nn.Parameter))
            own.copy_(self._copy.avg_fn(own, value, count) if blends else value)
        count += 1

    @contextmanager
    def _lent(self) -> Iterator[None]:
        with self._run.optimizer.averaged_weights(), ExitStack() as restore:
            for own, current in self._pairs(served=False):
                restore.callback(current.data.copy_, current.data.to("cpu", copy=True))
                current.data.copy_(own.data)
                if not isinstance(current, nn.Parameter):  # A forward pass may broadcast it.
                    restore.callback(own.data.copy_, current.data)
            yield

    def _save(self, _: Any, module: nn.Module, checkpoint: dict[str, Any]) -> None:
        with self._lent():
            state = module.state_dict().items()
            average = {k: v.to("cpu", copy=True) if isinstance(v, Tensor) else v for k, v in state}
        checkpoint["current_model_state"] = checkpoint["state_dict"]
        checkpoint["state_dict"] = average
        checkpoint["averaging_state"] = {"n_averaged": self._copy.n_averaged}

    def _hand_back(self, trainer: Any, module: nn.Module) -> None:
        """From here on the callback is Lightning's own again, and it gives the module its copy."""
        with self._run.optimizer.averaged_weights():
            for own, current in self._pairs(served=True):
                own.data = current.detach().to(own.device, copy=True)
        self._hooks.close()
        self._callback.on_train_end(trainer, module)

    def _abandon(self) -> None:
        """After a failure the copy has no weights to give."""
        if "on_train_end" in vars(self._callback):
            self._hooks.close()
            forget_averaged_model(self._callback)

    def _buffers(self) -> dict[str, Tensor]:
        return dict(self._copy.named_buffers())

    def _put_buffers(self, saved: dict[str, Tensor]) -> None:
        for name, buffer in self._copy.named_buffers():
            buffer.copy_(saved[name])
