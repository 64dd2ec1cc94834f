"""torch.distributed's store and process groups."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .features import require


def default_store() -> dist.Store:
    require("several ranks")
    return dist.distributed_c10d._get_default_store()


def set_backend(group: dist.ProcessGroup, device: torch.device, kind: Any, backend: Any) -> None:
    """For a group that was made by hand. `kind` is a ProcessGroup.BackendType."""
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, backend)


def set_nccl_timeout(options: Any, timeout: timedelta) -> None:
    require("NCCL")
    options._timeout = timeout


def all_gather_into(group: dist.ProcessGroup, whole: Tensor, own: Tensor) -> dist.Work:
    """As `all_gather_into_tensor`, which cannot report an error of a group made by hand."""
    return group._allgather_base(whole, own)


def broadcast_in_buckets(group: dist.ProcessGroup, tensors: list[Tensor], nbytes: int) -> None:
    """From the group's first rank, about `nbytes` at a time."""
    dist._broadcast_coalesced(group, tensors, nbytes, 0)
