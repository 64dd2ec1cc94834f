"""The places in a model where weights are read without a PyTorch function that could wait."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from .._compat import fsdp
from .._compat.compiler import compiled_entry, is_compiled
from .._gates import Hook

Wait = Callable[[list[Tensor]], None]


def roots_of(model: nn.Module) -> Iterator[nn.Module]:
    """The modules that the training loop calls."""
    if isinstance(model, nn.ModuleList | nn.ModuleDict):
        for child in model.children():
            yield from roots_of(child)
    else:
        yield model


class WeightWaitHooks:
    """Calls `wait` where weights may go to an extension, and `admit` before compiled code."""

    def __init__(self, model: nn.Module, wait: Wait, admit: Wait, undo: ExitStack) -> None:
        self._model, self._admit, self._undo = model, admit, undo
        self._wrappers: set[nn.Module] = set()
        self._installed: set[Callable[..., Any]] = set()
        self.refresh()
        for module in _outermost(model):
            # PyTorch's own modules are left without hooks, which would turn off their fused paths.
            if is_compiled(module) or type(module).__module__.startswith("torch.nn."):
                continue
            if own := list(module.parameters(recurse=False)):
                undo.enter_context(
                    module.register_forward_pre_hook(_wait_hook(wait, own), prepend=True)
                )
        # FSDP2 gathers before any hook of ours runs, and prefetches for later modules.
        for group in fsdp.fsdp_groups(model):
            self._call_first(group, fsdp.GATHER, _wait_hook(wait, fsdp.shards_of(group)))

    def refresh(self) -> bool:
        """Hooks the modules that have been compiled since the last call. Returns whether any has.

        A compiled graph takes all its weights at once, and checks their classes first.
        """
        before = len(self._wrappers) + len(self._installed)
        for module in filter(is_compiled, _outermost(self._model)):
            hook = _wait_hook(self._admit, module.parameters())
            if entry := compiled_entry(module):
                self._call_first(module, entry, hook)
            elif module not in self._wrappers:
                self._wrappers.add(module)
                self._undo.enter_context(module.register_forward_pre_hook(hook))
        return len(self._wrappers) + len(self._installed) > before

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


def _outermost(module: nn.Module) -> Iterator[nn.Module]:
    """All modules but those inside a compiled one."""
    yield module
    if not is_compiled(module):
        for child in module.children():
            yield from _outermost(child)
