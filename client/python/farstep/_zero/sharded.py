"""ZeRO 1, 2 and 3 as the ranks save them: each has a share of every flat buffer.

In stages 1 and 2, a buffer is a group's tensors end to end, and is cut into shares as a whole. In
stage 3 it is a part of a group, and each tensor is cut on its own, with its last shares padded.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .._errors import CheckpointError
from . import folders, pickles
from .contents import (
    MOMENTS,
    Contents,
    Entry,
    applied_steps,
    check_adam,
    number,
    setting,
    shapes_of,
)
from .values import Joined, Striped, Values, Window, Zeros

Shapes = Mapping[str, tuple[int, ...]]
_MIXED = "the folder mixes files of two saves; copy the checkpoint again, into an empty folder"


@dataclass(frozen=True)
class Flat:
    """Adam's side of one flat buffer, on one rank."""

    state: Mapping[str, Any]  # Empty before the first step.
    step: int
    group: Mapping[str, Any]  # Empty in an elastic checkpoint.


def flats_of(optimizer: Mapping[str, Any]) -> list[Flat]:
    adam = optimizer["optimizer_state_dict" if is_stage_3(optimizer) else "base_optimizer_state"]
    if isinstance(adam, list):  # elastic_checkpoint
        step = optimizer.get("base_optimizer_state_step") or 0
        return [Flat(state, int(number(state.get("step", step))), {}) for state in adam]
    flats = []
    for group in adam["param_groups"]:
        for index in group["params"]:
            state = adam["state"].get(index, {})
            # FusedAdam used to count by group.
            flats.append(Flat(state, int(number(state.get("step", group.get("step", 0)))), group))
    return flats


def list_groups(
    contents: Contents, groups: Sequence[Mapping[str, Any]], layout: Sequence[Shapes]
) -> None:
    """`groups` has one for each flat buffer, and the same object for the parts of a group."""
    for group, shapes in zip(groups, layout, strict=True):
        if not contents.groups or contents.groups[-1][0] is not group:
            contents.groups.append((group, []))
        contents.groups[-1][1].extend(shapes)


def is_stage_3(optimizer: Mapping[str, Any]) -> bool:
    return "fp32_flat_groups" in optimizer


def ranks_of(optimizer: Mapping[str, Any]) -> int:
    count = optimizer["partition_count"]
    return int(max(count) if isinstance(count, list) else count)


def _check_whole_tensors(
    model: Mapping[str, Any], optimizer: Mapping[str, Any], folder: Path
) -> None:
    """File names do not tell if only the first shard has been copied."""
    degrees = model.get("checkpoint_parallel_dimensions") or {"": model.get("mp_world_size") or 1}
    if (shards := math.prod(degrees.values())) > 1:
        raise CheckpointError(
            f"'{folder}' is of a model in {shards} tensor- or pipeline-parallel shards; "
            f"{folders.MAKE_UNIVERSAL}"
        )
    groups = (flat.group for flat in flats_of(optimizer))
    if optimizer.get("ds_zero_partition_groups") or any(group.get("moe") for group in groups):
        raise CheckpointError(f"'{folder}' holds shares of MoE experts; {folders.MAKE_UNIVERSAL}")
    if setting(model, "zero_optimization", "offload_optimizer", "device") == "nvme":
        raise CheckpointError(
            f"'{folder}' is of a run that swapped its optimizer state to NVMe; "
            f"{folders.START_FROM_WEIGHTS}"
        )


class _Rank:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.optimizer = pickles.load(path)["optimizer_state_dict"]
        self.flats = flats_of(self.optimizer)
        key = (
            "fp32_flat_groups" if is_stage_3(self.optimizer) else "single_partition_of_fp32_groups"
        )
        self.masters = self.optimizer[key]
        self.peers = ranks_of(self.optimizer)

    def shares(self, index: int, contents: Contents) -> list[Values]:
        """Of the master and the moments."""
        master, flat = contents.use(self.masters[index]), self.flats[index]
        if flat.state:
            return [master, *(contents.use(flat.state[key]) for key in MOMENTS)]
        if steps := applied_steps(contents.model):
            raise CheckpointError(
                f"'{self.path}' has no moments in buffer {index}, though {steps:,} steps were "
                f"taken; {folders.START_FROM_WEIGHTS}"
            )
        return [master, Zeros(master.size), Zeros(master.size)]

    def check_like(self, first: "_Rank", buffers: int) -> None:
        if not len(self.masters) == len(self.flats) == buffers:
            raise CheckpointError(
                f"'{self.path}' has {len(self.masters)} buffers, but the model's file lists "
                f"{buffers}: {_MIXED}"
            )
        for own, other in zip(self.flats, first.flats, strict=True):
            if (own.step, self.peers) != (other.step, first.peers):
                raise CheckpointError(
                    f"'{self.path}' is of step {own.step:,} on {self.peers} ranks, but "
                    f"'{first.path.name}' of step {other.step:,} on {first.peers}: {_MIXED}"
                )


def _check_second_moment(rank: _Rank, contents: Contents) -> None:
    """Without the groups' options, only its unused second moment gives DeepSpeed's Lion away."""
    for index in range(len(rank.flats)):
        moments = rank.shares(index, contents)[1:]
        first, second = samples = np.empty((2, min(moments[0].size, 1 << 16)), np.float32)
        for values, sample in zip(moments, samples, strict=True):
            values.read(0, sample)
        if (np.abs(first) > 1e-12).any() and not second.any():  # Whose square is not lost.
            raise CheckpointError(
                f"'{rank.path}' is not of plain Adam or AdamW: its optimizer keeps no second "
                f"moment, like Lion; {folders.START_FROM_WEIGHTS}"
            )


def _cut_as_a_whole(
    shares: Sequence[Values], sizes: list[int], gaps: Sequence[int], where: str
) -> Iterator[Values]:
    whole, needed = Joined(shares), sum(sizes) + sum(gaps)
    # The end is padded to two elements for each rank. Some writers take that off again.
    if not 0 <= whole.size - needed < 2 * len(shares):
        raise CheckpointError(f"{where} has {whole.size:,} elements for {needed:,}: {_MIXED}")
    offset = 0
    for size, gap in zip(sizes, gaps, strict=True):
        yield Window(whole, offset, size)
        offset += size + gap


def _cut_by_tensor(shares: Sequence[Values], sizes: list[int], where: str) -> Iterator[Values]:
    widths = [-(-size // len(shares)) for size in sizes]
    needed = sum(widths)
    for rank, share in enumerate(shares):
        if share.size != needed:
            raise CheckpointError(
                f"{where} has {share.size:,} elements for {needed:,} on rank {rank}: {_MIXED}"
            )
    offset = 0
    for size, width in zip(sizes, widths, strict=True):
        yield Striped(shares, offset, width, size)
        offset += width


def read(folder: Path) -> Contents:
    files = folders.rank_files(folder)
    model_file = folders.model_files(folder)[0]
    model = pickles.load(model_file)
    first = _Rank(files[min(files)])
    _check_whole_tensors(model, first.optimizer, folder)
    folders.check_ranks(files, first.peers)
    ranks = [first, *(_Rank(files[rank]) for rank in range(1, first.peers))]
    layout = shapes_of(model, model_file)
    for rank in ranks:
        rank.check_like(first, len(layout))
    groups = [flat.group for flat in first.flats]
    check_adam(first.path, model, filter(None, groups), (flat.state for flat in first.flats))

    by_tensor = is_stage_3(first.optimizer)
    kind = f"ZeRO-{3 if by_tensor else '1/2'}, {len(ranks)} rank{'s' * (len(ranks) > 1)}"
    contents = Contents(kind, model, first.optimizer)
    if all(groups):
        list_groups(contents, groups, layout)
    else:
        _check_second_moment(first, contents)
    alignment = first.optimizer.get("param_alignment_paddings")
    for index, shapes in enumerate(layout):
        where = f"buffer {index} of '{folder}'"
        sizes = [math.prod(shape) for shape in shapes.values()]
        gaps = alignment[index] if alignment else [0] * len(sizes)
        fields = [
            _cut_by_tensor(shares, sizes, where)
            if by_tensor
            else _cut_as_a_whole(shares, sizes, gaps, where)
            for shares in zip(*(rank.shares(index, contents) for rank in ranks), strict=True)
        ]
        for (name, shape), *state in zip(shapes.items(), *fields, strict=True):
            contents.entries.append(Entry(name, shape, first.flats[index].step, state))
    return contents
