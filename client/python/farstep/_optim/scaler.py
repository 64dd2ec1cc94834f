"""torch.amp.GradScaler's interface to the loss scale that the servers keep."""

from typing import Any, TypeVar

from torch import Tensor

from .._compat.features import require
from .._compat.tensors import tree_map_only
from .._errors import UsageError
from .optimizer import Optimizer

_T = TypeVar("_T")


class GradScaler:
    """Stands in for torch.amp.GradScaler, which refuses fp16 gradients and decides rank by rank.

    Notes:

    The optimizer's `loss_scale=` sets the scale, and its checkpoints hold it. Unscaling, clipping
    and the decision to skip all happen within `step`, for the whole job at once.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise UsageError(
                'GradScaler takes an optimizer such as farstep.AdamW, with loss_scale="dynamic"'
            )
        require("GradScaler")
        self._optimizer = optimizer

    def is_enabled(self) -> bool:
        return self._optimizer._settings.loss_scale != 1

    def get_scale(self) -> float:
        return self._optimizer.loss_scale

    def scale(self, outputs: _T) -> _T:
        """Multiplies a loss, or each of several."""
        scaled: _T = tree_map_only(Tensor, self._optimizer.scale, outputs)
        return scaled

    def unscale_(self, optimizer: Optimizer) -> None:
        """Does nothing with `overlap`, where no gradient can be read, and is otherwise refused."""
        self._check(optimizer)
        if self.is_enabled() and not optimizer._open_session().schedule:
            raise UsageError(
                "the servers unscale the gradients, which would underflow here; to clip them, "
                "give the optimizer max_grad_norm=, and read opt.last_step.grad_norm"
            )

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Afterwards `optimizer.last_step.skipped` says whether any rank had an overflow."""
        self._check(optimizer)
        return optimizer.step(*args, **kwargs)

    def update(self, new_scale: float | None = None) -> None:
        """The step has already chosen the next scale."""
        if new_scale is not None:
            raise UsageError("the servers choose the scale; give the optimizer loss_scale=")

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.get_scale()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Does nothing: the scale comes back with the optimizer's state."""

    def _check(self, optimizer: Optimizer) -> None:
        if optimizer is not self._optimizer:
            raise UsageError("this scaler belongs to another optimizer; each has its own scale")
