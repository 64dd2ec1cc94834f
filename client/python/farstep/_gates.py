"""The hook that Farstep puts on modules. Pickled models name it, so it cannot move."""

from collections.abc import Callable

import torch
from torch import nn


class Hook:
    """A module hook that compiled code skips, and that does nothing in a copy of the module."""

    def __init__(self, action: Callable[[nn.Module], object] | None = None) -> None:
        self._action = action and torch.compiler.disable(action)

    def __call__(self, module: nn.Module, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._action:
            self._action(module)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Hook, ()
