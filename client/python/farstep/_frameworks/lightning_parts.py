"""The plug-ins and the launcher of the Lightning strategy."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._compat.lightning import ScriptLauncher, run_closure
from .._compat.lightning_packages import FIRST, find, is_callback
from .._errors import UsageError
from .cast import Cast
from .lightning_average import averagers_among
from .run import Run

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule
    from lightning.pytorch.plugins import Precision, TorchCheckpointIO
else:
    Precision = find(FIRST, "plugins:Precision")
    TorchCheckpointIO = find(FIRST, "plugins:TorchCheckpointIO")

DTYPES = {
    "32-true": None,
    **dict.fromkeys(("bf16-mixed", "bf16-true"), torch.bfloat16),
    **dict.fromkeys(("16-mixed", "16-true"), torch.float16),
}


def choose_cast(precision: str, callbacks: list[Any], served: object) -> Cast:
    """`served` is the callback whose average the servers keep, or None."""
    if precision.endswith("-true"):
        return Cast(DTYPES[precision], "everything")
    # An average passes through the weights at each validation, and would stall in 16 bits.
    averages = averagers_among(callbacks) and not served
    return Cast(DTYPES[precision], "nothing" if averages else "autocast")


def refuse_rate_finder(callbacks: list[Any], job: str, step: int) -> None:
    """For a live job that has been resumed."""
    if any(is_callback(callback, "LearningRateFinder") for callback in callbacks):
        raise UsageError(
            f"the rate finder would start from job {job!r}, which is at step {step}; skip the "
            "finder when resuming, or if it was the finder that was cut off, remove the job with "
            "`farstep job rm`"
        )


class Root(nn.Module):
    """In DDP's place. Lightning sends `training_step` through its forward, where hooks see it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class ServedPrecision(Precision):
    """Computes as the user's choice does, and leaves scaling and clipping to the servers."""

    def __init__(self, chosen: Precision, run: Run, take_step: Callable[[], None]) -> None:
        self.chosen, self._run, self._take_step = chosen, run, take_step
        self.precision, self.scaler = chosen.precision, run.scaler

    def forward_context(self) -> AbstractContextManager[Any]:
        return self.chosen.forward_context()

    def convert_input(self, data: Any) -> Any:
        return self.chosen.convert_input(data)

    def pre_backward(self, tensor: Tensor, module: Any) -> Tensor:
        self._run.before_backward()
        return super().pre_backward(self._run.optimizer.scale(tensor), module)

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Any, model: "LightningModule", closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        result = run_closure(self, model, optimizer, closure)
        self._take_step()
        return result

    def clip_grad_by_norm(self, optimizer: Any, clip_val: float) -> None:
        self._run.limit_next_norm(clip_val)

    def clip_grad_by_value(self, optimizer: Any, clip_val: float) -> None:
        raise UsageError('the servers clip by the norm; use gradient_clip_algorithm="norm"')


class LeanCheckpointIO(TorchCheckpointIO):
    """Lightning's own holds a whole file in memory, both to write it and to read it."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if "://" in str(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        draft = Path(f"{path}.part")
        draft.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)

    def load_checkpoint(  # type: ignore[override]
        self, path: str | Path, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if not Path(path).is_file():
            return super().load_checkpoint(path, weights_only=weights_only)
        safely = weights_only is not False
        checkpoint: dict[str, Any] = torch.load(path, "cpu", weights_only=safely, mmap=True)
        return checkpoint


class CheckingLauncher(ScriptLauncher):  # type: ignore[misc]
    """Each process that it starts runs the script again, and so loads another model."""

    def launch(self, function: Any, *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        if not self.cluster_environment.creates_processes_externally and not self.procs:
            trainer.strategy.check_host_memory(self.num_processes - 1, trainer.state.fn == "fit")
        return super().launch(function, *args, trainer=trainer, **kwargs)
