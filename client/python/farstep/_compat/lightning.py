"""Lightning's strategy, loops and plug-ins. Importing this module imports and checks Lightning."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from lightning.fabric.utilities import types
from lightning.pytorch.strategies.launchers import subprocess_script
from torch import nn

from .features import require

require("FarstepStrategy")

# The launcher that runs the script again for each further rank.
ScriptLauncher = subprocess_script._SubprocessScriptLauncher


def launches_scripts(strategy: Any) -> bool:
    return bool(strategy._start_method == "popen")


def choose_backend(strategy: Any) -> str:
    """Settles the strategy's `process_group_backend`, and returns it."""
    backend: str = strategy._get_process_group_backend()
    strategy._process_group_backend = backend
    return backend


def group_timeout(strategy: Any) -> timedelta | None:
    timeout: timedelta | None = strategy._timeout
    return timeout


def apply_layer_sync(strategy: Any, module: nn.Module) -> None:
    """What `sync_batchnorm=True` asks for."""
    if strategy._layer_sync:
        strategy._layer_sync.apply(module)


def broadcasts_buffers(strategy: Any) -> bool:
    return strategy._ddp_kwargs.get("broadcast_buffers") is not False


def put_back(strategy: Any, precision: object, model: nn.Module) -> None:
    """Sets the strategy's plug-in and model, without the setters that a subclass may have."""
    vars(strategy).update(_precision_plugin=precision, _model=model)


def given_checkpoint_io(strategy: Any) -> Any:
    """None if there is none yet, where the strategy's property would make Lightning's own."""
    return strategy._checkpoint_io


def set_checkpoint_io(strategy: Any, io: object) -> None:
    strategy._checkpoint_io = io


def run_closure(
    precision: Any, model: nn.Module, optimizer: Any, closure: Callable[[], Any]
) -> Any:
    """Followed by the hooks and the clipping that precede an optimizer's step."""
    return precision._wrap_closure(model, optimizer, closure)


def training_loaders(trainer: Any) -> list[Any] | None:
    """None until Lightning has set them up."""
    combined = trainer.fit_loop._combined_loader
    return None if combined is None else list(combined.flattened)


def has_own_state(loader: object) -> bool:
    """Whether Lightning saves and restores the loader's position."""
    return isinstance(loader, types._Stateful)


def logged_steps(epoch_loop: Any) -> int:
    """The step under which loggers record."""
    steps: int = epoch_loop._batches_that_stepped
    return steps


def set_logged_steps(epoch_loop: Any, steps: int) -> None:
    epoch_loop._batches_that_stepped = steps


def averaged_model(callback: Any) -> nn.Module:
    """That of a WeightAveraging or a StochasticWeightAveraging."""
    model: nn.Module = callback._average_model
    return model
