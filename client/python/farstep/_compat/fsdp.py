"""FSDP2's groups: the sets of parameters that it gathers together."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .features import require

# The method of a group that reads its shards.
GATHER = "unshard"


def fsdp_groups(model: nn.Module) -> Iterator[Any]:
    """Those of all the model's modules."""
    # Not imported means not used.
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in model.modules():
        if fsdp and isinstance(module, fsdp.FSDPModule):
            require("FSDP2")
            state = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            yield from filter(None, groups)


def shards_of(group: Any) -> list[Tensor]:
    return [param.sharded_param for param in group.fsdp_params]


def gathered_dtypes(group: Any) -> set[torch.dtype | None]:
    """In which the group's parameters compute. None stands for a shard's own."""
    return {param.mp_policy.param_dtype for param in group.fsdp_params}


def refresh_dtypes(model: nn.Module) -> None:
    """FSDP2 notes the dtypes at its first forward pass, which an evaluation may have run."""
    for group in fsdp_groups(model):
        group._init_mp_dtypes()
