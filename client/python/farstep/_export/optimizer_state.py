"""The job's state, as the state dict of PyTorch's Adam."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from .._compat.stored_state import scaler_state
from .._errors import CheckpointError
from .._job.rank_state import RankState
from .checkpoint import Checkpoint
from .job_state import JobState
from .reading import lazy

_MEMBERS, _LEFT_OUT = "members checksum", "options left out"  # See `RankState`.


def optimizer_state(saved: Checkpoint, by_name: bool) -> dict[str, Any]:
    """`by_name` is for FSDP2, whose loader also wants an entry for a tensor that never stepped."""
    job = saved.job
    members = saved.description.groups or _find_members(job)
    defaults = torch.optim.Adam([torch.zeros(())]).defaults
    state, groups, count = {}, [], 0
    for names, options in zip(members, job.rank_state.groups, strict=True):
        keys = names if by_name else list(range(count, count + len(names)))
        count += len(names)
        own = {key: value for key, value in options.items() if key not in (_MEMBERS, _LEFT_OUT)}
        groups.append(defaults | own | {"betas": tuple(own["betas"]), "params": keys})
        for key, name in zip(keys, names, strict=True):
            if (tensor := job.tensors.get(name)) and (tensor.step or by_name):
                step = partial(torch.tensor, tensor.step, dtype=torch.float32)
                state[key] = {
                    "step": lazy(name, torch.float32, (), step),
                    **{moment: tensor.array(moment) for moment in ("exp_avg", "exp_avg_sq")},
                }
    return {"state": state, "param_groups": groups}


def caveats(saved: Checkpoint) -> Iterator[str]:
    for index, options in enumerate(saved.job.rank_state.groups):
        if _LEFT_OUT in options:
            yield f"Group {index} lacks the options {options[_LEFT_OUT]}, which were not saved."
    if not saved.description.groups and _MEMBERS not in saved.job.rank_state.groups[0]:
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
    if groups and any(_MEMBERS in group for group in groups):
        members = []
        for group in groups:
            ends = (e for e in range(len(names) + 1) if _checksum(names[:e]) == group.get(_MEMBERS))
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


def _checksum(names: list[str]) -> object:
    return RankState.decode(RankState([{"param_names": names}]).encode()).groups[0].get(_MEMBERS)
