"""Copies state between the servers and PyTorch's layout. All of it needs the handle's guard."""

import logging
import math
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _native
from .._compat.dtensor import local_tensor
from .._errors import UsageError
from .._settings import count, number
from .._tensors.managed_param import ManagedParam, Span
from .._tensors.shards import is_dtensor
from .._tensors.state_kind import ARRAYS, StateKind
from .array_writer import filled, write_array
from .momentum import has_buffer
from .rank_state import RankState
from .session import Session

# "step", and fp32 tensors under the keys of ARRAYS.
TensorState: TypeAlias = dict[str, Any]

# In place of "master_step", for rules without a count. torch.distributed.checkpoint drops the
# "farstep" entry that otherwise vouches for it.
CHECKPOINT_STEP = "checkpoint_step"

_log = logging.getLogger("farstep")
_SCALE_COUNTERS = ("clean_steps", "overflows")


def read(session: Session, tensors: list[ManagedParam], whole: bool) -> list[TensorState]:
    """Of a DTensor, reads this rank's shard or the `whole`. Edits of the weights are not shown."""
    handle = session.handle
    handle.job.settle()
    steps = handle.job.progress().tensor_steps
    states: list[TensorState] = [{"step": steps[tensor.id]} for tensor in tensors]
    for key, field in ARRAYS.items():
        pieces = []
        for tensor, state in zip(tensors, states, strict=True):
            if key in tensor.kind.arrays:
                shape = tensor.shape if whole else tensor.local_shape
                state[key] = torch.empty(shape, dtype=torch.float32, device="cpu")
                span = Span.of(tensor, 0, math.prod(shape)) if whole else tensor.whole
                pieces.append((span, state[key]))
        if pieces:
            handle.finish(handle.fetch(partial(handle.job.read, field), pieces, torch.float32))
    return states


def unstepped(param: Tensor, kind: StateKind) -> TensorState:
    """The state that a parameter would have if it joined the job now."""
    master = param.detach().to("cpu", torch.float32, copy=True)
    state: TensorState = {"step": 0}
    for key in kind.arrays:
        weights = key in ("master", "average")
        state[key] = master.clone() if weights else torch.full_like(master, kind.initial(key))
    return state


def show_edits(session: Session, tensor: ManagedParam, state: TensorState) -> None:
    """Makes the master what the next step will start from, without changing the servers."""
    weights = session.weights.editable(tensor)
    if weights is None or tensor.size == 0:
        return
    master = state["master"]
    if tensor.shard and master.shape == tensor.shape:
        master = master[tensor.shard.box]
    bits = torch.int32 if tensor.dtype is torch.float32 else torch.int16
    for span in tensor.whole.cut(16 * _native.CHUNK):
        weight = torch.empty(span.size, dtype=tensor.dtype, device="cpu")
        values = torch.empty(span.size, dtype=torch.float32, device="cpu")
        span.pack(weights, weight)
        span.pack(master, values)
        edited = values.to(tensor.dtype).view(bits) != weight.view(bits)
        if edited.any():
            span.unpack(torch.where(edited, weight.float(), values), master)
    if "average" in state and not state["step"]:
        state["average"].copy_(state["master"])


def read_counters(session: Session) -> dict[str, Any]:
    progress = session.handle.job.progress()
    scaling = ("loss_scale", *_SCALE_COUNTERS) if session.settings.dynamic else ()
    return {key: getattr(progress, key) for key in ("step", "skips_in_a_row", *scaling)}


def carry(
    session: Session, params: Mapping[str, Tensor]
) -> tuple[dict[int, TensorState], dict[str, Any]]:
    """Reads what was loaded into a job, for the parameters that now have its tensors' names."""
    steps = session.handle.job.progress().tensor_steps
    # Adagrad has state before its first step.
    written = session.handle.job.version() > 0
    loaded = [
        t
        for t in session.registry.tensors
        if (steps[t.id] or (written and "sum" in t.kind.arrays)) and t.name in params
    ]
    states = {}
    for tensor, state in zip(loaded, read(session, loaded, whole=True), strict=True):
        param = params[tensor.name]
        _check_array(tensor.name, param, "master", state["master"])
        if not has_buffer(tensor, state["step"]):
            state.pop("momentum_buffer", None)
        states[id(param)] = state
    return states, read_counters(session)


def check_counters(saved: Any) -> None:
    if not isinstance(saved, Mapping):
        raise UsageError(f'the state dict\'s "farstep" entry must be a dict, not {saved!r}')
    for key in ("step", "skips_in_a_row", *_SCALE_COUNTERS):
        count(f"the saved {key}", saved.get(key, 0), 0)
    scale = number("the saved loss_scale", saved.get("loss_scale", 1))
    if not 2**-100 <= scale <= 2**100:
        raise UsageError(f"the saved loss_scale must be between 2**-100 and 2**100, not {scale}")


def check_state(name: str, param: Tensor, kind: StateKind, saved: Any, ours: bool) -> TensorState:
    """Returns the entry of a state dict in the form that `write` takes.

    `ours` says that the dict has come straight from Farstep, and not by way of another optimizer.
    """
    if not isinstance(saved, Mapping):
        raise UsageError(f"the saved state of tensor {name!r} is not a dict")
    present = [key for key in ARRAYS if saved.get(key) is not None]
    # PyTorch ignores amsgrad's maximum in a group without amsgrad.
    foreign = set(present) - {*kind.arrays, "average", "max_exp_avg_sq"}
    if foreign:
        raise UsageError(
            f"the saved state of tensor {name!r} has {' and '.join(sorted(foreign))}, so it is not "
            f"that of {kind}; load it into the kind of optimizer that saved it"
        )
    if kind.rule is _native.Rule.AMSGRAD and "max_exp_avg_sq" not in present:
        raise UsageError(f"the saved state of tensor {name!r} lacks amsgrad's max_exp_avg_sq")
    step, current = _saved_step(name, kind, saved, ours)
    state: TensorState = {"step": step}
    for key in dict.fromkeys([*kind.arrays, *present]):
        # torch.optim keeps a master and an average that it was given, and trains on without them.
        if key in ("master", "average"):
            wanted = current and key in present
        else:
            wanted = key in (present if key == "momentum_buffer" else kind.arrays)
        if wanted:
            state[key] = _check_array(name, param, key, saved.get(key))
    return state


def _saved_step(
    name: str, kind: StateKind, saved: Mapping[str, Any], ours: bool
) -> tuple[int, bool]:
    """The step count, and whether the entry's master, if it has one, is of that step."""
    where, mark = f"the saved step of tensor {name!r}", saved.get("master_step")
    if kind.counts_steps:
        step = number(where, saved.get("step"), below=2**53)
        current = mark is None or mark == step
    else:
        # Other optimizers need not count, so a master that has been with one may be of any age.
        # Zero is left where torch.distributed.checkpoint had nothing to fill in.
        counted = saved.get(CHECKPOINT_STEP, mark if ours else None)
        current = bool(counted) or (counted is None and mark is None)
        step = number(where, counted or saved.get("step", 1), below=2**53)
    if not step.is_integer():
        raise UsageError(f"{where} is {step}, which is not whole")
    return int(step), bool(current)


def _check_array(name: str, param: Tensor, key: str, value: Any) -> Tensor:
    where = f"the saved {key} of tensor {name!r}"
    dense = isinstance(value, Tensor) and value.layout is torch.strided and not value.is_meta
    if not dense or not isinstance(value, Tensor) or not value.is_floating_point():
        raise UsageError(f"{where} is missing, or is not a dense floating-point tensor")
    if value.shape != param.shape:
        raise UsageError(f"{where} has shape {list(value.shape)}, not {list(param.shape)}")
    if is_dtensor(value) and _layout(value) != _layout(param):
        raise UsageError(
            f"{where} is sharded differently from the parameter; load whole tensors, or "
            "reshard them with torch.distributed.checkpoint"
        )
    return value


def _layout(tensor: Any) -> object:
    return (tensor.placements, tensor.device_mesh.mesh.tolist()) if is_dtensor(tensor) else None


def write(
    session: Session,
    states: Mapping[ManagedParam, TensorState],
    counters: Mapping[str, Any],
    rank_state: RankState,
) -> list[ManagedParam]:
    """Replaces the job's state, and returns the tensors that it wrote. Collective.

    A tensor without a state starts afresh, and one without a master takes its weights. An average
    that is missing starts from the master.
    """
    job = session.handle.job
    facts = [f"{tensor.name!r} at step {state['step']}" for tensor, state in states.items()]
    session.stage.check_equal(
        "load the optimizer's state", facts, "replicas must load the same state"
    )
    job.settle()
    if session.weights.streamer:
        session.weights.streamer.keep_edits()
    progress = job.progress()
    # This waits until no rank is reading any more, and warns off whoever may resume the job.
    progress.loading = True
    session.last_step.forget()
    job.restore(progress, b"")
    steps = progress.tensor_steps
    tensors = session.registry.tensors
    written = [t for t in tensors if t in states or steps[t.id] or session.half_loaded]
    session.half_loaded = True
    _write_arrays(session, {tensor: states.get(tensor, {"step": 0}) for tensor in written})
    # Adagrad's sums may have been loaded at step 0.
    rest = set(tensors).difference(written)
    sums = {
        t: filled(t, t.kind.initial_sum) for t in tensors if t in rest and "sum" in t.kind.arrays
    }
    write_array(session.handle, session.stage, "sum", sums)

    steps = [-1] * len(steps)
    for tensor in tensors:
        steps[tensor.id] = states[tensor]["step"] if tensor in states else 0
        tensor.bare_steps = 0 if "momentum_buffer" in states.get(tensor, ()) else steps[tensor.id]
    restored = _native.Progress()
    restored.tensor_steps = steps
    restored.step = counters.get("step", max([0, *steps]))
    restored.skips_in_a_row = counters.get("skips_in_a_row", 0)
    restored.loss_scale = progress.loss_scale
    if session.settings.dynamic and "loss_scale" in counters:
        restored.loss_scale = float(counters["loss_scale"])
        for key in _SCALE_COUNTERS:
            setattr(restored, key, counters.get(key, 0))
    job.restore(restored, session.encode(rank_state))
    session.loss_scale, session.committed = restored.loss_scale, rank_state.user_state
    return written


def _write_arrays(session: Session, states: Mapping[ManagedParam, TensorState]) -> None:
    handle, stage = session.handle, session.stage
    for key in ARRAYS:
        values = {
            tensor: array
            for tensor, state in states.items()
            if key in tensor.kind.arrays and (array := _array(tensor, state, key)) is not None
        }
        write_array(handle, stage, key, values)
    unaveraged = [
        t for t, s in states.items() if t.kind.average and s["step"] and "average" not in s
    ]
    for tensor in (t for t in unaveraged if t.streamed and "master" not in states[t]):
        master = torch.empty(tensor.shape, dtype=torch.float32, device="cpu")
        pieces = [(span, master) for span in tensor.own]
        stage.barrier("start the average")  # The first replica has sent its edits.
        handle.finish(
            handle.fetch(partial(handle.job.read, ARRAYS["master"]), pieces, torch.float32)
        )
        write_array(handle, stage, "average", {tensor: master})
    dropped = [t for t, state in states.items() if "average" in state and not t.kind.average]
    if unaveraged and session.ranks.leading:
        _log.warning("The loaded state has no moving average; it starts from the masters.")
    if dropped and session.ranks.leading:
        _log.warning("The loaded state's moving average is dropped; pass average= to keep it.")


def _array(tensor: ManagedParam, state: TensorState, key: str) -> Tensor | None:
    """This rank's part. None if it would be the masters, and those are only on the servers."""
    values: Tensor | None = state.get(key)
    if values is None and key == "average":
        return _array(tensor, state, "master")
    if values is None and key == "master":
        return None if tensor.streamed else tensor.weight
    if values is None:
        return filled(tensor, tensor.kind.initial(key))
    if shard := tensor.shard:
        return local_tensor(values) if is_dtensor(values) else values[shard.box]
    return values
