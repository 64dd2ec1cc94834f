"""What ds_to_universal writes: in `zero`, a folder for each tensor with a file for each state."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._errors import CheckpointError
from . import folders, pickles
from .contents import MOMENTS, Contents, Entry, check_adam, number, setting, shapes_of
from .sharded import flats_of, is_stage_3, list_groups, ranks_of
from .values import Stored

_AGAIN = "copy it, or run ds_to_universal again"


def _load(path: Path) -> Any:
    if not path.exists():
        raise CheckpointError(f"'{path}' is missing; {_AGAIN}")
    return pickles.load(path)


def _entry(contents: Contents, folder: Path, shape: tuple[int, ...] | None, step: int) -> Entry:
    """`shape` and `step` are what the other files say, for where the tensor's own do not."""
    state: list[Stored] = []
    for key in ("fp32", *MOMENTS):
        saved = _load(folder / f"{key}.pt")
        # Stage 3 gives a bare, flat tensor. Otherwise it has the shape of its merged shards.
        merged = isinstance(saved, dict)
        tensor = contents.use(saved["param"] if merged else saved)
        if not state and (merged or shape is None):
            shape = tensor.shape
        if shape is None or tensor.size != math.prod(shape):
            raise CheckpointError(
                f"'{tensor.storage.path}' has {tensor.size:,} elements, but its tensor has the "
                f"shape {shape}; {_AGAIN}"
            )
        state.append(tensor)
    if (folder / "step.pt").exists():
        step = int(number(pickles.load(folder / "step.pt")))
    return Entry(folder.name, shape or (), step, state)


def _check_order(folder: Path, model: Mapping[str, Any], optimizer: Mapping[str, Any]) -> None:
    """ds_to_universal cuts the buffers as if their tensors had not been dealt out to the ranks."""
    dealt = setting(model, "zero_optimization", "round_robin_gradients")
    # Alignment makes it look the offsets up. Of the optimizers, only stages 1 and 2 deal.
    aligned = all(map(any, optimizer.get("param_alignment_paddings") or [()]))
    deals = "zero_stage" in optimizer and not is_stage_3(optimizer)
    if dealt and deals and not aligned and ranks_of(optimizer) > 1:
        raise CheckpointError(
            f"'{folder}' is of a run with round_robin_gradients, whose tensors ds_to_universal "
            "mixes up; import the checkpoint that it was made from"
        )


def read(folder: Path) -> Contents:
    zero = folder / "zero"
    optimizer = _load(zero / "optimizer_state.pt")
    models = {path: pickles.load(path) for path in folders.model_files(folder)}
    layouts = [
        shapes_of(model, path) for path, model in models.items() if model.get("param_shapes")
    ]
    model = next(iter(models.values()))
    groups: list[Mapping[str, Any]] = optimizer["param_groups"]
    steps = [int(number(group.get("step", 0))) for group in groups]
    states = []
    if is_stage_3(optimizer):  # Its step counts are only here.
        flats = flats_of(optimizer)
        groups, steps = [flat.group for flat in flats], [flat.step for flat in flats]
        states = [flat.state for flat in flats]
    check_adam(zero / "optimizer_state.pt", model, groups, states)
    _check_order(folder, model, optimizer)

    contents = Contents("universal", model, optimizer)
    if len(models) == len(layouts) == 1 and len(layouts[0]) == len(groups):
        list_groups(contents, groups, layouts[0])
    listed: dict[str, tuple[tuple[int, ...] | None, int]] = {
        name: (shape, steps[min(index, len(steps) - 1)])
        for layout in layouts
        for index, shapes in enumerate(layout)
        for name, shape in shapes.items()
    }
    # Frozen tensors, buffers and tied names have a folder too, but no moments in it.
    for path in sorted(zero.glob("*/exp_avg.pt")):
        listed.setdefault(path.parent.name, (None, max(steps)))
    for name, (shape, step) in listed.items():
        if (zero / name).parent != zero or name == "..":
            raise CheckpointError(
                f"'{folder}' has a tensor {name!r}, which no folder can be named for; import the "
                "checkpoint that it was made from"
            )
        if shape is not None and 0 in shape and not (zero / name / "exp_avg.pt").exists():
            contents.entries.append(Entry(name, shape, step, ()))
        else:
            contents.entries.append(_entry(contents, zero / name, shape, step))
    return contents
