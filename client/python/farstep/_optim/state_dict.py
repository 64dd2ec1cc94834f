"""PyTorch's state dict: groups that list parameters by number, and a state for each number."""

from collections.abc import Mapping
from typing import Any

import torch

from .._compat import callers
from .._errors import UsageError
from .._job import state_io
from .._job.session import Session
from .._settings import group_options
from .._tensors.param_registry import Groups, listed


def _numbers(groups: Groups, saved_groups: Groups) -> dict[int, Any]:
    """Each parameter's key in the saved state, by id()."""
    return {
        id(param): key
        for group, saved in zip(groups, saved_groups, strict=True)
        for param, key in zip(group["params"], saved["params"], strict=True)
    }


def pack_state(session: Session, groups: Groups, saved: dict[str, Any]) -> None:
    """Fills in a state dict that has its groups. As in PyTorch, only stepped tensors have state."""
    session.handle.job.settle()
    keys = _numbers(groups, saved["param_groups"])
    steps = session.handle.job.progress().tensor_steps
    template = callers.in_distributed_checkpoint()
    shown = [
        t for t in session.registry.tensors if (steps[t.id] or template) and id(t.param) in keys
    ]
    saved["state"] = {}
    for tensor, state in zip(shown, state_io.read(session, shown, whole=False), strict=True):
        state_io.show_edits(session, tensor, state["master"])
        if tensor.shard:
            state.update({key: tensor.shard.wrap(state[key]) for key in state_io.FIELDS})
        state["master_step"] = state["step"]
        # PyTorch counts in fp32, which is exact only so far.
        dtype = torch.float32 if state["step"] < 2**24 else torch.float64
        state["step"] = torch.tensor(state["step"], dtype=dtype, device="cpu")
        saved["state"][keys[id(tensor.param)]] = state
    saved["farstep"] = state_io.read_counters(session)


def _check_order(groups: Groups, saved_groups: Groups) -> None:
    """State is matched by position, as in PyTorch, but here a mix-up would also swap weights."""
    own, saved = (
        [n for g in gs for n in g.get("param_names", ())] for gs in (groups, saved_groups)
    )
    if own != saved and sorted(own) == sorted(saved):
        mine, theirs = next(pair for pair in zip(own, saved, strict=True) if pair[0] != pair[1])
        raise UsageError(
            f"the saved state has {theirs!r} where the optimizer has {mine!r}; list the parameters "
            "in the order in which they were saved"
        )


def check_untouched(state: Mapping[torch.Tensor, Any], session: Session) -> None:
    """`Optimizer.state` has only an empty entry for each parameter, where wrappers keep notes."""
    tensors = session.registry.tensors
    if len(state) >= len(tensors) and not any(state.values()):
        return
    for tensor in tensors:
        entry = state.get(tensor.param)
        edited = entry is None or entry.keys() & {"step", *state_io.FIELDS}
        if edited and tensor.group is not None:
            raise UsageError(
                f"opt.state was changed for tensor {tensor.name!r}, but the state is on the "
                "servers; change or remove its entry in opt.state_dict(), and load that"
            )


def check_fit(
    groups: Groups, defaults: Mapping[str, Any], saved: Mapping[str, Any]
) -> tuple[Groups, dict[int, state_io.TensorState]]:
    """Returns the saved groups, completed from `defaults`, and each parameter's state by id()."""
    if not isinstance(saved.get("state"), Mapping) or "param_groups" not in saved:
        raise UsageError(
            f'an optimizer\'s state dict has "state" and "param_groups", not {list(saved)[:8]}'
        )
    saved_groups = [{**defaults, **group} for group in saved["param_groups"]]
    sizes, saved_sizes = ([len(g.get("params", ())) for g in gs] for gs in (groups, saved_groups))
    if sizes != saved_sizes:
        raise UsageError(
            f"the saved groups have {saved_sizes} parameters, but the optimizer's have {sizes}"
        )
    for group in saved_groups:
        # A schedule may end below zero. That is an error only if a step follows.
        spent = isinstance(group["lr"], float | torch.Tensor) and group["lr"] < 0
        group_options({**group, "lr": 0.0} if spent else group)
    _check_order(groups, saved_groups)
    state_io.check_counters(saved.get("farstep", {}))
    keys = _numbers(groups, saved_groups)
    states = {
        id(param): state_io.check_state(name, param, entry)
        for name, param, _ in listed(groups)
        if (entry := saved["state"].get(keys[id(param)]))
    }
    return saved_groups, states
