"""PyTorch's modules: the tables of their tensors, and what wrappers add to those tensors' names."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import batchnorm
from torch.utils.hooks import RemovableHandle

# A module's own, by name. A change to one changes the module, with no checks and no hooks.
parameter_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffer_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """Whether the state dict has the buffer."""
    return buffer not in module._non_persistent_buffers_set


def convert_tensors(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """As `model.to()` does, after which FSDP2 and RNNs look for their tensors again."""
    model._apply(convert)


def drop_weak_references(module: nn.Module) -> None:
    """Those that an RNN keeps to its weights, until the next `convert_tensors`."""
    if isinstance(module, nn.RNNBase):
        module._flat_weight_refs = []


def add_state_dict_hook(module: nn.Module, hook: Callable[..., None]) -> RemovableHandle:
    """Unlike `register_state_dict_post_hook`, it sets no attribute on the hook."""
    handle: RemovableHandle = module._register_state_dict_hook(hook)
    return handle


def is_batch_or_instance_norm(module: nn.Module) -> bool:
    return isinstance(module, batchnorm._NormBase)


def uncompiled_name(name: str) -> str:
    """A tensor's name without what torch.compile's wrapper adds."""
    return name.replace("_orig_mod.", "")


def plain_name(name: str) -> str:
    """A tensor's name, the same whether or not the model is compiled or checkpointed."""
    return uncompiled_name(name).replace("_checkpoint_wrapped_module.", "")
