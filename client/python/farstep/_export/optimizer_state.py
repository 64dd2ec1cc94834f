"""The job's state, as the state dict of the stock optimizer that has its rule."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._compat.stored_state import scaler_state
from .._errors import CheckpointError
from .._job.rank_state import LEFT_OUT, MEMBERS, members_checksum
from .._loading.sources import Source
from .checkpoint import Checkpoint
from .job_state import JobState, SavedTensor
from .reading import lazy

_NOT_STOCK = (MEMBERS, LEFT_OUT, "moments")


@dataclass(frozen=True)
class StockOptimizer:
    """The optimizer that goes on without Farstep."""

    name: str
    kind: Callable[[list[Tensor]], torch.optim.Optimizer] | None  # PyTorch has no Lion.
    counts_steps: bool
    # Whether it needs state for a tensor that never stepped. Older Adagrads make none later.
    starts_with_state: bool = False


_ADAM = StockOptimizer("PyTorch's Adam or AdamW", torch.optim.Adam, counts_steps=True)
_SGD = StockOptimizer("PyTorch's SGD", torch.optim.SGD, counts_steps=False)
_LION = StockOptimizer('a Lion that keeps "exp_avg", such as timm\'s', None, counts_steps=False)
_ADAGRAD = StockOptimizer(
    "PyTorch's Adagrad", torch.optim.Adagrad, counts_steps=True, starts_with_state=True
)
_STOCK = {
    "ADAM": _ADAM,
    "AMSGRAD": _ADAM,
    "SGD": _SGD,
    "MOMENTUM_SGD": _SGD,
    "LION": _LION,
    "ADAGRAD": _ADAGRAD,
}


def stock_optimizer(saved: Checkpoint) -> StockOptimizer:
    rules = sorted({tensor.rule.name for tensor in saved.job.tensors.values()})
    if len(found := {_STOCK.get(rule) for rule in rules}) == 1 and (stock := found.pop()):
        return stock
    raise CheckpointError(
        f"no stock optimizer has the rules of {saved.path}, which are {', '.join(rules).lower()}; "
        "leave out --optimizer to export the weights"
    )


def optimizer_state(saved: Checkpoint, by_name: bool) -> dict[str, Any]:
    """`by_name` is for FSDP2, whose loader also wants an entry for a tensor that never stepped."""
    job, stock = saved.job, stock_optimizer(saved)
    members = saved.description.groups or _find_members(job)
    defaults = stock.kind([torch.zeros(())]).defaults if stock.kind else {}
    state, groups, count = {}, [], 0
    for names, options in zip(members, job.rank_state.groups, strict=True):
        keys = names if by_name else list(range(count, count + len(names)))
        count += len(names)
        own = {key: value for key, value in options.items() if key not in _NOT_STOCK}
        if "betas" in own:
            own["betas"] = tuple(own["betas"])
        groups.append(defaults | own | {"params": keys})
        for key, name in zip(keys, names, strict=True):
            tensor = job.tensors.get(name)
            if tensor and (tensor.step or by_name or stock.starts_with_state):
                state[key] = _state_of(tensor, stock)
                # PyTorch makes a buffer only at the first step with momentum.
                if not by_name and tensor.step <= job.rank_state.idle_buffers.get(name, 0):
                    state[key].pop("momentum_buffer", None)
    return {"state": state, "param_groups": groups}


def _state_of(tensor: SavedTensor, stock: StockOptimizer) -> dict[str, Source]:
    step = partial(torch.tensor, tensor.step, dtype=torch.float32)
    counted = {"step": lazy(tensor.name, torch.float32, (), step)} if stock.counts_steps else {}
    return counted | {moment: tensor.array(moment) for moment in tensor.moment_names}


def caveats(saved: Checkpoint, by_name: bool) -> Iterator[str]:
    tensors, groups = saved.job.tensors.values(), saved.job.rank_state.groups
    if compact := sorted({t.moments for t in tensors if t.moment_names} - {"fp32"}):
        yield (
            f"The moments were {' and '.join(compact)}, and are now the same values in fp32. The "
            "next step is the same; later ones differ, since nothing rounds the moments any more."
        )
    if any(t.has_average for t in tensors) and not saved.callback_has_the_servers_average:
        yield "The moving average is left out. Export it with --average, to another folder."
    if stock_optimizer(saved) is _LION and any(group.get("maximize") for group in groups):
        yield "This run maximizes. Check that your Lion has that option: some ignore it."
    if by_name and (stock_optimizer(saved) is _ADAGRAD or not any(t.moment_names for t in tensors)):
        yield (
            "Under FSDP2, Accelerate 1.16 resumes no Adagrad, and SGD without momentum only from a "
            "sharded checkpoint, whoever wrote it. If it fails, export the weights alone."
        )
    idle = [t.name for t in tensors if not t.step and "momentum_buffer" in t.arrays]
    if by_name and idle and any(group.get("dampening") for group in groups):
        yield (
            f"FSDP2 needs a momentum buffer for tensors that never stepped, such as {idle[0]!r}, "
            "so SGD will dampen their first gradient too."
        )
    for index, options in enumerate(groups):
        if LEFT_OUT in options:
            yield f"Group {index} lacks the options {options[LEFT_OUT]}, which were not saved."
    if not saved.description.groups and MEMBERS not in groups[0]:
        yield (
            "This checkpoint does not list its groups' tensors, so they are taken in their order. "
            "If PyTorch finds groups of other sizes, resume with Farstep, save, and export that."
        )


def loss_scaler_state(saved: Checkpoint) -> dict[str, Any]:
    is_static = saved.description.groups and not saved.description.scale_growth
    window, factor = saved.description.scale_growth or (2**31 - 1 if is_static else 2000, 2.0)
    return scaler_state(saved.job.loss_scale, saved.job.clean_steps, window, factor)


def _find_members(job: JobState) -> list[list[str]]:
    """The job has the trained tensors in the optimizer's order, but not where each group ends.

    A wrong end mixes no state up: PyTorch refuses groups of other sizes.
    """
    groups = job.rank_state.groups
    names = [name for name in job.tensors if name not in job.rank_state.removed]
    if groups and any(MEMBERS in group for group in groups):
        members = []
        for group in groups:
            checksums = (members_checksum(tuple(names[:e])) for e in range(len(names) + 1))
            ends = (e for e, checksum in enumerate(checksums) if checksum == group.get(MEMBERS))
            if (end := next(ends, None)) is None:
                break
            members.append(names[:end])
            names = names[end:]
        else:
            return members
    elif len(groups) == 1:
        return [names]
    elif len(groups) == 2:
        # As the Trainer and most scripts have it: biases and norms are in a group without decay.
        exempt = [len(job.tensors[n].shape) < 2 or bool(re.search("bias|norm", n)) for n in names]
        if groups[1]["weight_decay"]:
            end = [*exempt, False].index(False)
        else:
            end = len(names) - [*reversed(exempt), False].index(False)
        return [names[:end], names[end:]]
    raise CheckpointError(
        f"the checkpoint does not say which tensors were in which of its {len(groups)} groups; "
        "resume from it with Farstep and save again, or in a loop of your own save "
        "opt.state_dict(), which PyTorch's optimizers load"
    )
