"""PyTorch's state dict: groups that list parameters by number, and a state for each number."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._compat import callers
from .._errors import UsageError
from .._job import state_io
from .._job.array_writer import filled
from .._job.momentum import has_buffer
from .._job.rank_state import with_own_moments
from .._job.session import Session
from .._native import Rule
from .._tensors.managed_param import ManagedParam
from .._tensors.param_registry import Groups, listed
from .._tensors.shards import held_part
from .._tensors.state_kind import ARRAYS, Kinds, StateKind


def _numbers(groups: Groups, saved_groups: Groups) -> dict[int, Any]:
    """Each parameter's key in the saved state, by id()."""
    return {
        id(param): key
        for group, saved in zip(groups, saved_groups, strict=True)
        for param, key in zip(group["params"], saved["params"], strict=True)
    }


def pack_state(session: Session, groups: Groups, kinds: Kinds, saved: dict[str, Any]) -> None:
    """Fills in a state dict that has its groups.

    As in PyTorch, only Adagrad's tensors have state before their first step.
    """
    session.handle.job.settle()
    keys = _numbers(groups, saved["param_groups"])
    places = {id(param): index for _, param, index in listed(groups)}
    steps = session.handle.job.progress().tensor_steps
    template = callers.in_distributed_checkpoint()
    shown = [
        t
        for t in session.registry.tensors
        if (steps[t.id] or template or t.kind.rule is Rule.ADAGRAD) and id(t.param) in keys
    ]
    saved["state"] = {}
    for tensor, state in zip(shown, state_io.read(session, shown, whole=False), strict=True):
        state_io.show_edits(session, tensor, state)
        place = places[id(tensor.param)]
        if not state["step"]:
            _complete(state, tensor, kinds.of(tensor.param, place))
        # Zeros do as well as no buffer, unless there is dampening.
        elif not has_buffer(tensor, state["step"]) and (
            not template or groups[place].get("dampening")
        ):
            state.pop("momentum_buffer", None)
        saved["state"][keys[id(tensor.param)]] = _entry(state, tensor, template)
    saved["farstep"] = state_io.read_counters(session)


def _complete(state: state_io.TensorState, tensor: ManagedParam, wanted: StateKind) -> None:
    """With several ranks, the job learns of a scheduler's momentum only at the first step."""
    for key in wanted.arrays:
        if key not in state:
            start = state["master"] if key == "average" else filled(tensor, wanted.initial(key))
            state[key] = start.clone(memory_format=torch.contiguous_format)


def _entry(state: state_io.TensorState, tensor: ManagedParam, template: bool) -> dict[str, Any]:
    step, shard = state["step"], tensor.shard
    entry: dict[str, Any] = {}
    if tensor.kind.rule not in (Rule.SGD, Rule.MOMENTUM_SGD):
        # PyTorch counts in fp32, which is exact only so far.
        dtype = torch.float32 if step < 2**24 else torch.float64
        entry["step"] = torch.tensor(step, dtype=dtype, device="cpu")
    entry |= {k: shard.wrap(v) if shard else v for k, v in state.items() if k in ARRAYS}
    # It shows whether another optimizer has had the state since; see `state_io.check_state`.
    renamed = template and not tensor.kind.counts_steps
    entry[state_io.CHECKPOINT_STEP if renamed else "master_step"] = step
    return entry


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
        edited = entry is None or entry.keys() & {"step", *ARRAYS}
        if edited and tensor.group is not None:
            raise UsageError(
                f"opt.state was changed for tensor {tensor.name!r}, but the state is on the "
                "servers; change or remove its entry in opt.state_dict(), and load that"
            )


def check_groups(
    groups: Groups,
    defaults: Mapping[str, Any],
    saved: Mapping[str, Any],
    check_options: Callable[[Mapping[str, Any]], object],
) -> Groups:
    """Returns the saved groups, completed from `defaults`."""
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
        check_options({**group, "lr": 0.0} if spent else group)
    _check_order(groups, saved_groups)
    state_io.check_counters(saved.get("farstep", {}))
    return list(map(with_own_moments, saved_groups, groups))


def entries_of(groups: Groups, saved: Mapping[str, Any]) -> dict[int, Any]:
    """Each parameter's saved state, by id(), if it has any. The groups have been checked."""
    keys = _numbers(groups, saved["param_groups"]).items()
    return {param: entry for param, key in keys if (entry := saved["state"].get(key))}


def with_buffers(entries: Mapping[int, Any]) -> set[int]:
    return {
        param
        for param, entry in entries.items()
        if isinstance(entry, Mapping) and entry.get("momentum_buffer") is not None
    }


def check_entries(
    groups: Groups, kinds: Kinds, entries: Mapping[int, Any], ours: bool
) -> dict[int, state_io.TensorState]:
    states = {}
    for name, param, index in listed(groups):
        if id(param) in entries:
            kind = kinds.of(param, index)
            state = state_io.check_state(name, param, kind, entries[id(param)], ours)
            # torch.optim.Adagrad has an entry for every frozen parameter, which needs no servers.
            idle = "sum" in state and not (
                state["step"] or param.requires_grad or "master" in state
            )
            if not (idle and bool((held_part(state["sum"]) == kind.initial_sum).all())):
                states[id(param)] = state
    return states
