"""What a checkpoint holds, whatever its layout: tensors, counters and the groups' options."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import _native
from .._errors import CheckpointError
from .folders import START_FROM_WEIGHTS
from .pickles import StandIn
from .values import Storage, Stored, Values

MOMENTS = ("exp_avg", "exp_avg_sq")
_DTYPES = {"BFloat16": _native.Dtype.BF16, "Half": _native.Dtype.FP16, "Float": _native.Dtype.FP32}
# Others keep the same two moments, so only their name or their options give them away.
_ADAMS = ("adam", "adamw", "muadam", "muadamw")
_FOREIGN_OPTIONS = {"max_coeff": "LAMB", "use_muon": "Muon", "freeze_step": "a 1-bit optimizer"}


@dataclass(frozen=True)
class Entry:
    """A trained tensor."""

    name: str
    shape: tuple[int, ...]
    step: int
    state: Sequence[Values]  # The master and the two moments.


@dataclass
class Contents:
    kind: str  # For people.
    model: Mapping[str, Any]  # The file that describes the model and the engine.
    optimizer: Mapping[str, Any]  # Rank 0's, for what all ranks have in common.
    entries: list[Entry] = field(default_factory=list)
    groups: list[tuple[Mapping[str, Any], list[str]]] = field(default_factory=list)
    storages: dict[Storage, None] = field(default_factory=dict)  # Those in use, in order.

    def use(self, tensor: object) -> Stored:
        if not isinstance(tensor, Stored):
            raise TypeError(f"a tensor was expected, not {type(tensor).__name__}")
        tensor.check()
        self.storages[tensor.storage] = None
        return tensor

    def dtype_of(self, name: str) -> _native.Dtype:
        weight = (self.model.get("module") or {}).get(name)
        if isinstance(weight, Stored) and weight.storage.kind in _DTYPES:
            return _DTYPES[weight.storage.kind]
        for key, kind in (("bf16", "BFloat16"), ("bfloat16", "BFloat16"), ("fp16", "Half")):
            if setting(self.model, key, "enabled"):
                return _DTYPES[kind]
        return _native.Dtype.FP32

    def left_out(self) -> list[str]:
        """Frozen tensors and buffers. A tied name is neither, if its tensor is trained."""
        trained = {entry.name for entry in self.entries}
        ties = self.model.get("shared_params") or {}
        names = {
            **(self.model.get("module") or {}),
            **(self.model.get("frozen_param_shapes") or {}),
        }
        return [name for name in names if name not in trained and ties.get(name) not in trained]

    def progress(self) -> _native.Progress:
        progress = _native.Progress()
        progress.tensor_steps = [entry.step for entry in self.entries]
        # Adam's own count is one ahead in older releases, which made its state by taking a step.
        applied = applied_steps(self.model)
        progress.step = max(progress.tensor_steps) if applied is None else applied
        scaler = self.optimizer.get("loss_scaler")
        state = (scaler.attributes if isinstance(scaler, StandIn) else None) or {}
        progress.loss_scale = number(state.get("cur_scale", 1))
        if "last_overflow_iter" in state:
            clean = state["cur_iter"] - state["last_overflow_iter"] - 1
            # DeepSpeed's first window after an overflow is one step longer than the later ones.
            progress.clean_steps = max(clean - 1, 0) % int(state["scale_window"])
            progress.overflows = max(int(state["delayed_shift"] - state["cur_hysteresis"]), 0)
        return progress


def number(value: Any) -> float:
    return value.item() if isinstance(value, Stored) else float(value)


def setting(model: Mapping[str, Any], *keys: str) -> Any:
    """From the run's config. None if it was not set, or if DeepSpeed has kept only the path."""
    value = model.get("ds_config")
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def applied_steps(model: Mapping[str, Any]) -> int | None:
    if model.get("global_steps") is None:
        return None
    return int(number(model["global_steps"]) - number(model.get("skipped_steps") or 0))


def shapes_of(model: Mapping[str, Any], path: Path) -> list[dict[str, tuple[int, ...]]]:
    """For each flat buffer, its tensors in order."""
    listed = model.get("param_shapes")
    if not isinstance(listed, list):
        raise CheckpointError(
            f"'{path}' does not list the optimizer's tensors, as older releases did not; load the "
            "checkpoint with a current DeepSpeed, and save it again"
        )
    return [{name: tuple(map(int, shape)) for name, shape in flat.items()} for flat in listed]


def check_adam(
    path: Path,
    model: Mapping[str, Any],
    groups: Iterable[Mapping[str, Any]],
    states: Iterable[Mapping[str, Any]],
) -> None:
    signs = [
        f"keeps {', '.join(sorted(keys))}"
        for state in states
        if (keys := set(state) - {"step"}) and keys != set(MOMENTS)
    ]
    for group in groups:
        signs += [f"is {name}" for key, name in _FOREIGN_OPTIONS.items() if group.get(key)]
        if rule := _other_rule(group):
            signs.insert(0, f"is {rule}")
    kind = setting(model, "optimizer", "type") or "adam"
    if kind.lower() not in _ADAMS:
        signs.insert(0, f"is {kind}")
    if signs:
        raise CheckpointError(
            f"'{path}' is not of plain Adam or AdamW: its optimizer {signs[0]}; "
            f"{START_FROM_WEIGHTS}"
        )


def _other_rule(group: Mapping[str, Any]) -> str | None:
    """A script's own optimizer is not in the config, and DeepSpeed's Lion keeps Adam's arrays."""
    if "betas" in group:
        # DeepSpeed's own Adam, which has that option, never applied amsgrad.
        is_amsgrad = group.get("amsgrad") and "bias_correction" not in group
        return "Lion" if "eps" not in group else "amsgrad" if is_amsgrad else None
    if "dampening" in group:
        return "SGD"
    return "Adagrad" if group.keys() & {"lr_decay", "amsgrad"} else "one without betas"
