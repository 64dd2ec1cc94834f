"""Refuses to have a host's ranks load more copies of a model than its memory holds."""

from torch import nn

from .. import _native
from .._errors import OutOfMemoryError


def check_room(
    model: nn.Module, copies: int, size: int | None, embedded: bool, early_weights: bool = False
) -> None:
    """`copies` are yet to be loaded on this host, each of `size` bytes or else of the model's."""
    real = [tensor for tensor in (*model.parameters(), *model.buffers()) if not tensor.is_meta]
    size = size or sum(tensor.nbytes for tensor in real)
    trained = sum(param.numel() for param in model.parameters() if param.requires_grad)
    state = (_native.SERVER_BYTES + 2 * early_weights) * trained if embedded else 0
    needed, free = copies * size + state, _native.available_memory()
    if needed <= free:
        return
    reasons = [f"{copies} more ranks x {size / 1e9:.1f} GB of model"] * (copies > 0)
    reasons += [f"{state / 1e9:.1f} GB for the embedded server"] * embedded
    raise OutOfMemoryError(
        f"this host needs {needed / 1e9:.1f} GB ({' and '.join(reasons)}), but has "
        f"{free / 1e9:.1f} GB free; build the model on the meta device and pass init_from=, load "
        f"it in 16 bits, or start fewer ranks{', and pass servers=' * embedded}"
    )
