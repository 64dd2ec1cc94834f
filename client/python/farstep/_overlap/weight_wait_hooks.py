"""The places in a model where weights are read without a PyTorch function that could wait."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import OptimizedModule

from .._gates import Hook

Wait = Callable[[list[Tensor]], None]


def roots_of(model: nn.Module) -> Iterator[nn.Module]:
    """The modules that the training loop calls."""
    if isinstance(model, nn.ModuleList | nn.ModuleDict):
        for child in model.children():
            yield from roots_of(child)
    else:
        yield model


def fsdp_groups(module: Any) -> list[Any]:
    """The sets of parameters that FSDP2 gathers together for one of its modules."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group for group in groups if group]


class WeightWaitHooks:
    """Calls `wait` where weights may go to an extension, and `admit` before compiled code."""

    def __init__(self, model: nn.Module, wait: Wait, admit: Wait, undo: ExitStack) -> None:
        self._model, self._admit, self._undo = model, admit, undo
        self._wrappers: set[nn.Module] = set()
        self._installed: set[Callable[..., Any]] = set()
        self.refresh()
        for module in _outermost(model):
            # PyTorch's own modules are left without hooks, which would turn off their fused paths.
            if _is_compiled(module) or type(module).__module__.startswith("torch.nn."):
                continue
            if own := list(module.parameters(recurse=False)):
                undo.enter_context(
                    module.register_forward_pre_hook(_wait_hook(wait, own), prepend=True)
                )
        # Not imported means not used.
        if fsdp := sys.modules.get("torch.distributed.fsdp"):
            for module in model.modules():
                if isinstance(module, fsdp.FSDPModule):
                    self._hook_all_gathers(module, wait)

    def refresh(self) -> bool:
        """Hooks the modules that have been compiled since the last call. Returns whether any has.

        A compiled graph takes all its weights at once, and checks their classes first.
        """
        before = len(self._wrappers) + len(self._installed)
        for module in filter(_is_compiled, _outermost(self._model)):
            hook = _wait_hook(self._admit, module.parameters())
            if module._compiled_call_impl is not None:
                self._call_first(module, "_compiled_call_impl", hook)
            elif isinstance(module, torch.jit.ScriptModule):
                self._call_first(module, "_call_impl", hook)
            elif module not in self._wrappers:
                self._wrappers.add(module)
                self._undo.enter_context(module.register_forward_pre_hook(hook))
        return len(self._wrappers) + len(self._installed) > before

    def _hook_all_gathers(self, module: Any, wait: Wait) -> None:
        """FSDP2 gathers before any hook of ours runs, and prefetches for later modules."""
        for group in fsdp_groups(module):
            shards = [param.sharded_param for param in group.fsdp_params]
            self._call_first(group, "unshard", _wait_hook(wait, shards))

    def _call_first(self, owner: Any, name: str, hook: Hook) -> None:
        original = getattr(owner, name)
        if original in self._installed:
            return

        def hooked(*args: Any, **kwargs: Any) -> Any:
            hook(owner)
            return original(*args, **kwargs)

        def restore() -> None:
            if vars(owner).get(name) is hooked:
                vars(owner)[name] = original

        vars(owner)[name] = hooked
        self._installed.add(hooked)
        self._undo.callback(restore)


def _wait_hook(wait: Wait, params: Iterable[Tensor]) -> Hook:
    listed = list(params)
    return Hook(lambda _: wait(listed))


def _is_compiled(module: nn.Module) -> bool:
    wrapped = isinstance(module, torch.jit.ScriptModule | OptimizedModule)
    return wrapped or module._compiled_call_impl is not None


def _outermost(module: nn.Module) -> Iterator[nn.Module]:
    """All modules but those inside a compiled one."""
    yield module
    if not _is_compiled(module):
        for child in module.children():
            yield from _outermost(child)
