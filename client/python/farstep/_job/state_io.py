"""Copies state between the servers and PyTorch's layout. All of it needs the handle's guard."""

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
from .rank_state import RankState
from .session import Session

# "step", and the fp32 tensors named in FIELDS.
TensorState: TypeAlias = dict[str, Any]

FIELDS = {
    "master": _native.State.MASTER,
    "exp_avg": _native.State.EXP_AVG,
    "exp_avg_sq": _native.State.EXP_AVG_SQ,
}
_SCALE_COUNTERS = ("clean_steps", "overflows")


def read(session: Session, tensors: list[ManagedParam], whole: bool) -> list[TensorState]:
    """Of a DTensor, reads this rank's shard or the `whole`. Edits of the weights are not shown."""
    handle = session.handle
    handle.job.settle()
    steps = handle.job.progress().tensor_steps
    states: list[TensorState] = [{"step": steps[tensor.id]} for tensor in tensors]
    for key, field in FIELDS.items():
        pieces = []
        for tensor, state in zip(tensors, states, strict=True):
            shape = tensor.shape if whole else tensor.local_shape
            state[key] = torch.empty(shape, dtype=torch.float32, device="cpu")
            span = Span.of(tensor, 0, math.prod(shape)) if whole else tensor.whole
            pieces.append((span, state[key]))
        handle.finish(handle.fetch(partial(handle.job.read, field), pieces, torch.float32))
    return states


def show_edits(session: Session, tensor: ManagedParam, master: Tensor) -> None:
    """Makes `master` what the next step will start from, without changing the servers."""
    weights = session.weights.editable(tensor)
    if weights is None or tensor.size == 0:
        return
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


def read_counters(session: Session) -> dict[str, Any]:
    progress = session.handle.job.progress()
    scaling = ("loss_scale", *_SCALE_COUNTERS) if session.settings.dynamic else ()
    return {key: getattr(progress, key) for key in ("step", "skips_in_a_row", *scaling)}


def carry(
    session: Session, params: Mapping[str, Tensor]
) -> tuple[dict[int, TensorState], dict[str, Any]]:
    """Reads what was loaded into a job, for the parameters that now have its tensors' names."""
    steps = session.handle.job.progress().tensor_steps
    loaded = [t for t in session.registry.tensors if steps[t.id] and t.name in params]
    states = {
        id(params[tensor.name]): check_state(tensor.name, params[tensor.name], state)
        for tensor, state in zip(loaded, read(session, loaded, whole=True), strict=True)
    }
    return states, read_counters(session)


def check_counters(saved: Any) -> None:
    if not isinstance(saved, Mapping):
        raise UsageError(f'the state dict\'s "farstep" entry must be a dict, not {saved!r}')
    for key in ("step", "skips_in_a_row", *_SCALE_COUNTERS):
        count(f"the saved {key}", saved.get(key, 0), 0)
    scale = number("the saved loss_scale", saved.get("loss_scale", 1))
    if not 2**-100 <= scale <= 2**100:
        raise UsageError(f"the saved loss_scale must be between 2**-100 and 2**100, not {scale}")


def check_state(name: str, param: Tensor, saved: Any) -> TensorState:
    """Returns the entry of a state dict in the form that `write` takes."""
    if not isinstance(saved, Mapping):
        raise UsageError(f"the saved state of tensor {name!r} is not a dict")
    step = number(f"the saved step of tensor {name!r}", saved.get("step"), below=2**53)
    if not step.is_integer():
        raise UsageError(f"the saved step of tensor {name!r} is {step}, which is not whole")
    state: TensorState = {"step": int(step)}
    for key in FIELDS:
        value = saved.get(key)
        # torch.optim keeps a master that it was given, and trains on without it.
        if key == "master" and (value is None or saved.get("master_step", step) != step):
            continue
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
        state[key] = value
    return state


def _layout(tensor: Any) -> object:
    return (tensor.placements, tensor.device_mesh.mesh.tolist()) if is_dtensor(tensor) else None


def write(
    session: Session,
    states: Mapping[ManagedParam, TensorState],
    counters: Mapping[str, Any],
    rank_state: RankState,
) -> list[ManagedParam]:
    """Replaces the job's state, and returns the tensors that it wrote. Collective.

    A tensor without a state starts afresh, and one without a master takes its weights.
    """
    handle, job = session.handle, session.handle.job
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
    written = [
        t for t in session.registry.tensors if t in states or steps[t.id] or session.half_loaded
    ]
    session.half_loaded = True
    for key, field in FIELDS.items():
        pieces = []
        for tensor in written:
            values = states.get(tensor, {}).get(key)
            if values is None and key == "master" and tensor.streamed:
                continue
            if values is None:
                zeros = torch.zeros((), device="cpu").expand(tensor.local_shape)
                values = tensor.weight if key == "master" else zeros
            elif shard := tensor.shard:
                values = local_tensor(values) if is_dtensor(values) else values[shard.box]
            pieces += [(span, values) for span in tensor.own if tensor.pushes]
        handle.send(partial(job.write, field), pieces, torch.float32)
    handle.drain()

    steps = [-1] * len(steps)
    for tensor in session.registry.tensors:
        steps[tensor.id] = states[tensor]["step"] if tensor in states else 0
    restored = _native.Progress()
    restored.tensor_steps = steps
    restored.step = counters.get("step", max([0, *steps]))
    restored.skips_in_a_row = counters.get("skips_in_a_row", 0)
    restored.loss_scale = progress.loss_scale
    if session.settings.dynamic and "loss_scale" in counters:
        restored.loss_scale = float(counters["loss_scale"])
        for key in _SCALE_COUNTERS:
            setattr(restored, key, counters.get(key, 0))
    rank_state.removed = session.removed()
    job.restore(restored, rank_state.encode())
    session.loss_scale, session.committed = restored.loss_scale, rank_state.user_state
    return written
