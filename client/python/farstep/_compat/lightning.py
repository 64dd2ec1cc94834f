"""Lightning's strategy, loops and plug-ins, in either of its packages."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch import nn

from .lightning_packages import FIRST, find

# The launcher that runs the script again for each further rank.
ScriptLauncher: Any = find(FIRST, "strategies.launchers:_SubprocessScriptLauncher")


def set_accelerator(strategy: Any, accelerator: object) -> None:
    strategy._accelerator = accelerator


def given_accelerator(strategy: Any) -> Any:
    return strategy._accelerator


def ddp_arguments(strategy: Any) -> dict[str, Any]:
    """Those that a DDPStrategy was made with."""
    return {
        "accelerator": strategy._accelerator,
        "parallel_devices": strategy.parallel_devices,
        "cluster_environment": strategy.cluster_environment,
        "checkpoint_io": strategy._checkpoint_io,
        "precision_plugin": strategy._precision_plugin,
        "ddp_comm_hook": strategy._ddp_comm_hook,
        "process_group_backend": strategy._process_group_backend,
        "timeout": strategy._timeout,
        "start_method": strategy._start_method,
        **strategy._ddp_kwargs,
    }


def keep_samplers(trainer: Any) -> None:
    """As `use_distributed_sampler=False`, for a Trainer that has been made already."""
    trainer._accelerator_connector.use_distributed_sampler = False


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
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def logged_steps(epoch_loop: Any) -> int:
    """The step under which loggers record."""
    steps: int = epoch_loop._batches_that_stepped
    return steps


def set_logged_steps(epoch_loop: Any, steps: int) -> None:
    epoch_loop._batches_that_stepped = steps


def averaged_model(callback: Any) -> Any:
    """That of a WeightAveraging or a StochasticWeightAveraging."""
    return callback._average_model


def forget_averaged_model(callback: Any) -> None:
    """A WeightAveraging is then as it is before its first `fit`."""
    callback._average_model = None
