"""Which of a model's weights become 16 bits wide."""

import re
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from .._compat.fsdp import fsdp_groups, gathered_dtypes, shards_of
from .._compat.modules import is_batch_or_instance_norm
from .._compat.transformers import fp32_patterns
from .._errors import warn
from .._tensors.managed_param import DTYPES

# Marks a parameter that the stock framework would have left in fp32, and holds its dtype now. A
# weak reference would not do, since PyTorch cannot swap a tensor that has one.
_ROUNDED = "_farstep_rounded_to"


@dataclass(frozen=True)
class Cast:
    """`dtype` is that of the computation, or None for the weights' own. `kind` is one of:

    "autocast": The stock framework casts nothing. Farstep does, where that only saves memory.
    "nothing": Autocast too, but the script needs its weights as wide as they are.
    "parameters": There is no autocast, so the computation needs the cast.
    "everything": The same, with the buffers and without exceptions.
    """

    dtype: torch.dtype | None
    kind: Literal["autocast", "nothing", "parameters", "everything"] = "autocast"

    @property
    def is_needed(self) -> bool:
        """By the computation, since there is no autocast."""
        return self.kind in ("parameters", "everything")

    def plan(self, model: nn.Module) -> dict[int, torch.dtype]:
        """The dtype that each parameter is to have, by id(). One that is missing keeps its own."""
        dtypes = {id(param): torch.float32 for param in model.parameters() if is_rounded(param)}
        if self.dtype:
            taken = self._with_whole_groups(model, set(map(id, self._taken(model))))
            castable = {id(param) for param in model.parameters() if param.dtype in DTYPES}
            dtypes.update(dict.fromkeys(taken & castable, self.dtype))
        return dtypes

    def note(self, model: nn.Module, were_fp32: set[int]) -> None:
        """Follows the cast. `were_fp32` is what `fp32_parameters` returned before it."""
        is_ours = self.kind == "autocast" or self.dtype is None
        for param in model.parameters():
            if is_ours and id(param) in were_fp32 and param.dtype is not torch.float32:
                vars(param)[_ROUNDED] = param.dtype
            else:
                vars(param).pop(_ROUNDED, None)

    def _taken(self, model: nn.Module) -> list[nn.Parameter]:
        params = list(model.parameters())
        if self.kind == "everything":
            return params
        wide = _staying_wide(model, self.dtype)
        taken = [param for param in params if id(param) not in wide]
        if self.kind == "parameters":
            return taken
        # Several dtypes are somebody's choice, such as fp32 norms beside quantized weights.
        chosen = {_scripts_dtype(p) for p in taken if p.dtype in DTYPES or p.itemsize == 1}
        averaged = any(isinstance(module, AveragedModel) for module in model.modules())
        return [] if self.kind == "nothing" or averaged or len(chosen) > 1 else taken

    def _with_whole_groups(self, model: nn.Module, taken: set[int]) -> set[int]:
        """FSDP2 needs one dtype for the trainable shards of each group."""
        forced: set[int] = set()
        for group in fsdp_groups(model):
            shards, policies = shards_of(group), gathered_dtypes(group)
            trainable = {id(shard) for shard in shards if shard.requires_grad}
            if policies == {self.dtype}:  # They compute in 16 bits in any case.
                taken |= trainable
            elif self.is_needed:
                forced |= trainable - taken
            elif any(policies):  # The script has chosen others.
                taken -= set(map(id, shards))
            elif not trainable <= taken:
                taken -= trainable
        if lost := forced & _listed_as_fp32(model, self.dtype):
            name = next(name for name, param in model.named_parameters() if id(param) in lost)
            warn(
                f"the model asks to keep tensor {name!r} in fp32, but it is sharded together with "
                f"others, and so becomes {self.dtype}; to keep it, do not shard the model"
            )
        return taken | forced


def is_rounded(param: Tensor) -> bool:
    """Whether it has 16 bits only because an earlier training has cast it."""
    return _ROUNDED in vars(param) and vars(param)[_ROUNDED] is param.dtype


def fp32_parameters(model: nn.Module) -> set[int]:
    """By id(), with those that only Farstep has rounded."""
    return {id(param) for param in model.parameters() if _scripts_dtype(param) is torch.float32}


def _scripts_dtype(param: Tensor) -> torch.dtype:
    return torch.float32 if is_rounded(param) else param.dtype


def _staying_wide(model: nn.Module, dtype: torch.dtype | None) -> set[int]:
    """Parameters that meet fp32 statistics, or that a Hugging Face model says would overflow."""
    norms = filter(is_batch_or_instance_norm, model.modules())
    return {id(param) for norm in norms for param in norm.parameters()} | _listed_as_fp32(
        model, dtype
    )


def _listed_as_fp32(model: nn.Module, dtype: torch.dtype | None) -> set[int]:
    wide: set[int] = set()
    for module in model.modules():
        if globs := fp32_patterns(module, dtype):  # As `from_pretrained` matches them.
            pattern = re.compile("|".join(glob.replace("*", ".*") for glob in globs))
            wide.update(id(p) for name, p in module.named_parameters() if pattern.search(name))
    return wide
