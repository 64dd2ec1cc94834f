"""Follows SGD's momentum buffers through steps that have no momentum.

PyTorch makes a buffer at a tensor's first step with momentum, as a copy of the gradient. The
servers do that at its very first step. After steps without momentum the buffer still holds zeros,
so one step without dampening has the same effect.
"""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from .._native import Rule
from .._settings import GroupOptions
from .._tensors.managed_param import ManagedParam
from .._tensors.param_registry import Groups

# A tensor's id, the index of its group, and the factor of its gradient.
Update: TypeAlias = tuple[int, int, float]


def has_buffer(tensor: ManagedParam, steps: int) -> bool:
    """Whether PyTorch would have made one by now."""
    return tensor.kind.rule is Rule.MOMENTUM_SGD and steps > tensor.bare_steps


def idle_buffers(tensors: Mapping[str, ManagedParam], groups: Groups) -> dict[str, int]:
    """The `bare_steps` of those that have some, or a buffer that their group does not show."""
    return {
        name: tensor.bare_steps
        for name, tensor in tensors.items()
        if tensor.bare_steps or tensor.group is None or not groups[tensor.group]["momentum"]
    }


def start_buffers(
    tensors: Sequence[ManagedParam],
    steps: Sequence[int],
    updates: list[Update],
    groups: list[GroupOptions],
) -> tuple[list[Update], list[GroupOptions]]:
    """Before a commit. Moves each tensor whose buffer starts late to a group without dampening."""
    late = set()
    for tensor in tensors:
        count = steps[tensor.id]
        if count > tensor.bare_steps:
            tensor.bare_steps = 0
        elif tensor.group is not None:
            options = groups[tensor.group]
            # This holds whether or not the tensor steps, so it can be committed with the step.
            tensor.bare_steps = count + (options.momentum == 0)
            if count and options.momentum and options.dampening:
                late.add(tensor.id)
    if not late:
        return updates, groups
    moved = [(id_, group + len(groups) * (id_ in late), factor) for id_, group, factor in updates]
    return moved, groups + [options._replace(dampening=0.0) for options in groups]
