"""PyTorch's autograd engine: where a backward pass stands, its modes, and its saved tensors."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .features import bind

Pack: TypeAlias = Callable[[Tensor], Any]
Unpack: TypeAlias = Callable[[Any], Tensor]

# -1 outside a backward pass.
backward_pass_id: Callable[[], int] = bind("torch._C:_current_graph_task_id")
running_node: Callable[[], Node | None] = bind("torch._C:_current_autograd_node")
will_run: Callable[[Node], bool] = bind("torch._C:_will_engine_execute_node")
next_node_number: Callable[[], int] = bind("torch._C._autograd:_get_sequence_nr")

# Ctrl-C can leave PyTorch's own Python wrappers of these in force.
set_grad_enabled: Callable[[bool], None] = bind("torch._C:_set_grad_enabled")
inference_mode: Callable[[bool], AbstractContextManager[None]] = bind("torch._C:_InferenceMode")

# The argument says whether to count hooks while torch.compile is tracing.
innermost_saved_hooks: Callable[[bool], tuple[Pack, Unpack] | None] = bind(
    "torch._C._autograd:_top_saved_tensors_default_hooks"
)
push_saved_hooks: Callable[[Pack, Unpack], None] = bind(
    "torch._C._autograd:_push_saved_tensors_default_hooks"
)
pop_saved_hooks: Callable[[], None] = bind("torch._C._autograd:_pop_saved_tensors_default_hooks")


def in_backward() -> bool:
    return backward_pass_id() != -1


def drop_unfinished_passes() -> None:
    """A pass that has raised leaves nodes in its thread's queue, until the next one begins."""
    # Autograd may refuse to run in a forked child.
    with suppress(RuntimeError), torch.inference_mode(False), torch.enable_grad():
        torch.zeros((), device="cpu", requires_grad=True).backward()


def call_after_backward(callback: Callable[[], None]) -> None:
    """When the innermost backward pass that is under way ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
