"""What a training does about those before it: it closes them, and goes on from their masters."""

import weakref
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _native
from .._errors import Error
from .._job.bootstrap import is_first_rank
from .._optim.optimizer import Optimizer
from .._tensors.param_registry import listed
from .._tensors.shards import is_dtensor
from .cast import is_rounded

if TYPE_CHECKING:
    from .run import Run

runs: "weakref.WeakSet[Run]" = weakref.WeakSet()


def rivals_of(optimizer: torch.optim.Optimizer) -> list["Run"]:
    """Two runs cannot both take a tensor's gradients."""
    wanted = {id(param) for _, param, _ in listed(optimizer.param_groups)}
    return [run for run in runs if any(id(param) in wanted for param in run.parameters())]


def read_masters(earlier: list["Run"], model: nn.Module) -> dict[int, Tensor]:
    """Collective. For the weights that those runs have rounded, by id(), and on the CPU.

    Each rank gets its shards. Only the first gets whole tensors, since it broadcasts them.
    """
    rounded = [param for param in model.parameters() if is_rounded(param)]
    wanted = [param for param in rounded if is_first_rank() or is_dtensor(param)]
    masters: dict[int, Tensor] = {}
    for run in earlier if wanted else ():
        with suppress(Error):  # The job is closed or lost, which leaves the weights.
            masters |= _masters_of(run.optimizer, wanted)
    if dist.is_initialized() and any(map(is_dtensor, rounded)):
        dist.barrier()  # The first rank must not close the job while others read.
    return masters


def _masters_of(optimizer: Optimizer, params: list[nn.Parameter]) -> dict[int, Tensor]:
    optimizer.synchronize()
    session = optimizer._open_session()
    handle = session.handle
    tensors = [tensor for param in params if (tensor := session.registry.find(param))]
    masters = {t: torch.empty(t.local_shape, dtype=torch.float32, device="cpu") for t in tensors}
    with handle.guard():
        session.check_whole()
        handle.job.settle()
        pieces = [(tensor.whole, master) for tensor, master in masters.items()]
        read = partial(handle.job.read, _native.State.MASTER)
        handle.finish(handle.fetch(read, pieces, torch.float32))
    return {id(tensor.param): master for tensor, master in masters.items()}


def unrounded(weight: Tensor, master: Tensor | None) -> Tensor:
    """In fp32: the master, except where the weight has been edited since it was rounded from it."""
    if master is None or master.shape != weight.shape:
        return weight.float()
    weight = weight.cpu()
    return torch.where(master.to(weight.dtype) == weight, master, weight)
