"""Libraries that treat any optimizer as if its state were here, and so need special answers."""

import traceback

from .._errors import UsageError

# The modules that call step(), and what to use with each.
_LOOPS = {
    "transformers.trainer": "farstep.transformers.Trainer",
    "lightning.pytorch.core.optimizer": "farstep.lightning.FarstepStrategy",
    "pytorch_lightning.core.optimizer": "farstep.lightning.FarstepStrategy",
    "accelerate.optimizer": "farstep.accelerate.Accelerator",
}


def _stack() -> set[tuple[str, str]]:
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return {(frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame in frames}


def in_distributed_checkpoint() -> bool:
    """It loads only the entries that it finds, and gets those of PyTorch's optimizers by a step."""
    return any(module == "torch.distributed.checkpoint.state_dict" for module, _ in _stack())


def in_accelerate_wrapper() -> bool:
    """It takes the state dict only to move it to the GPU and load it again."""
    return ("accelerate.optimizer", "__init__") in _stack()


def check_first_step(scale_unread: bool, resumed_unnoticed: bool) -> None:
    """A framework knows neither of a loss scale nor that the job has a past."""
    modules = {module for module, _ in _stack()}
    loop = next((module for module in _LOOPS if module in modules), None)
    if loop and scale_unread:
        raise UsageError(
            "the optimizer has a loss_scale=, but the framework has not scaled the loss by it; "
            f"leave it out, or give a torch.optim optimizer to {_LOOPS[loop]}"
        )
    # With Accelerate alone, the loop and its position are the user's.
    if loop and resumed_unnoticed and not loop.startswith("accelerate"):
        raise UsageError(
            "the job was resumed, but the framework's step, scheduler and data have not been; "
            f"resume from a checkpoint, or give a torch.optim optimizer to {_LOOPS[loop]}"
        )
