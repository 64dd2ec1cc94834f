"""Finds the two halves of a checkpoint, and the place of each master in the framework's files."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from .._compat.modules import plain_name
from .._errors import CheckpointError
from .._frameworks.description import Description
from .._frameworks.saved import saved_stamp
from .._frameworks.stamps import (
    DESCRIPTION,
    LIGHTNING_STAMP,
    STAMP,
    STATE,
    read_stand_in,
    state_beside,
)
from .._loading.sources import Source, open_sources
from .._zero import pickles
from . import adapters
from .hugging_face import Config, Network, read_config
from .job_state import JobState, SavedTensor
from .reading import distributed_tensors, pickled_tensors, rounds_to

Framework = Literal["Trainer", "Accelerate", "Lightning"]
OPTIMIZER_FILES: dict[Framework, str] = {"Trainer": "optimizer.pt", "Accelerate": "optimizer.bin"}
INDEX = "model.safetensors.index.json"
FSDP = "pytorch_model_fsdp"
# With a callback that averages the weights, Lightning's "state_dict" is the average.
_UNAVERAGED = "current_model_state"
ONLY_TRAINED = "--trained-only writes the masters alone"


@dataclass(eq=False)
class WeightsFile:
    """Or a folder, or an index with its shards."""

    path: Path
    tensors: dict[str, Source]
    adapter: str = ""  # Whose file of PEFT's it is.
    # What the job's names have before its keys. None for a model that the job did not train.
    prefix: str | None = ""
    trained: dict[str, str] = field(default_factory=dict)  # The job's names, by the file's keys.


class Checkpoint:
    """`path` is a framework's folder or file, or else the job's state alone."""

    def __init__(self, path: Path, command: str) -> None:
        self.path = path
        self.framework, own, folder = _find_halves(path)
        self.job = JobState(folder, command)
        try:
            self.description = Description.decode(own.get(DESCRIPTION, "{}"))
        except (AttributeError, TypeError, ValueError) as error:
            raise CheckpointError(f"the description in {path} is damaged: {error}") from None
        # Such a name has a space, and is only a place in the optimizer.
        self.nameless = [name for name in self.job.tensors if " " in name]
        self.trained = {plain_name(n): t for n, t in self.job.tensors.items() if " " not in n}
        self._add_ties(self.description.ties)
        self.files: list[WeightsFile] = []
        self.weights_entry = "state_dict"  # In Lightning's file.
        self.callbacks_average: dict[str, Source] = {}
        if self.framework == "Lightning":
            if _UNAVERAGED in (entries := pickles.load(path)):
                self.weights_entry = _UNAVERAGED
                self.callbacks_average = pickled_tensors(entries.get("state_dict", {}))
            tensors = pickled_tensors(entries.get(self.weights_entry, {}))
            self.files = [WeightsFile(path, tensors)]
            self._add_ties(_equal_in(tensors, set(own["trained"]), self.trained))
        elif self.framework:
            self.files = self._open_files()
        if self.framework:
            self._place_masters()

    @cached_property
    def config(self) -> Config | None:
        on_disk = self.framework == "Trainer"
        return self.description.config or (
            read_config(self.path / "config.json") if on_disk else None
        )

    @cached_property
    def network(self) -> Network | None:
        return Network.of(self.config, self.trained) if self.config else None

    @cached_property
    def callback_has_the_servers_average(self) -> bool:
        """Rounded, and with that of the buffers. Otherwise the callback kept one of its own."""
        own = self.callbacks_average
        return bool(own) and all(
            key in own and t.has_average and rounds_to(t.array("average"), own[key])
            for key, t in ((key, self.trained[n]) for key, n in self.files[0].trained.items())
        )

    def _add_ties(self, ties: dict[str, str]) -> None:
        for name, first in ties.items():
            if first in self.trained:
                self.trained.setdefault(name, self.trained[first])

    def _open_files(self) -> list[WeightsFile]:
        files = []
        for path in sorted(self.path.iterdir()):
            if re.fullmatch(r"model(_\d+)?\.safetensors", path.name) or path.name == INDEX:
                tensors = open_sources(path)
                # Only `save_pretrained` writes a config, and only it converts the names.
                if (self.path / "config.json").is_file() and self.framework == "Trainer":
                    tensors = self._in_memory(tensors)
                files.append(WeightsFile(path, tensors))
            elif re.fullmatch(r"pytorch_model(_fsdp)?(_\d+)?\.bin", path.name):
                files.append(WeightsFile(path, pickled_tensors(pickles.load(path))))
            elif re.fullmatch(rf"{FSDP}_\d+", path.name):
                files.append(WeightsFile(path, distributed_tensors(path)))
            elif path.name == adapters.FILE:
                files.append(WeightsFile(path, open_sources(path), adapters.DEFAULT))
            elif (inner := path / adapters.FILE).is_file() and self._has_adapter(path.name):
                files.append(WeightsFile(inner, open_sources(inner), path.name))
        return files

    def _in_memory(self, on_disk: dict[str, Source]) -> dict[str, Source]:
        if self.network is None:
            return on_disk
        if self.description.groups is None:  # Then the config alone tells of ties.
            self._add_ties(self.network.ties)
        return self.network.in_memory(on_disk)

    def _has_adapter(self, adapter: str) -> bool:
        is_trained = any(adapters.is_part_of(name, adapter) for name in self.trained)
        return is_trained or adapter in self.description.adapters

    def _place_masters(self) -> None:
        if self.framework == "Accelerate" and len(self.files) > 1:
            self._choose_models()
        for file in self.files:
            if file.prefix is not None:
                file.trained = self._match(file, file.prefix)
        placed = {id(self.trained[name]) for file in self.files for name in file.trained.values()}
        of_peft = [file for file in self.files if file.adapter]
        for name, tensor in self.trained.items():
            if id(tensor) in placed:
                continue
            if not of_peft or any(adapters.is_part_of(name, file.adapter) for file in of_peft):
                raise CheckpointError(
                    f"tensor {name!r} was trained, but no file of weights in {self.path} has it "
                    f"under a name that is known here; {ONLY_TRAINED}"
                )
            # Such as a norm that trains beside an adapter. PEFT does not save it, but loads it.
            for file in of_peft:
                file.trained[name] = name

    def _match(self, file: WeightsFile, prefix: str) -> dict[str, str]:
        keys = {plain_name(key): key for key in file.tensors}
        # With FSDP2, the Trainer saves an adapter alone, under PEFT's keys.
        names = [file.adapter] if file.adapter else [*self.description.adapters, adapters.DEFAULT]
        found = {}
        for name, tensor in self.trained.items():
            own = name.removeprefix(prefix)
            spellings = [own, *(k for each in names for k in adapters.possible_keys(own, each))]
            key = next((keys[each] for each in spellings if each in keys), None)
            if key and name.startswith(prefix) and file.tensors[key].shape == tensor.shape:
                found[key] = name
        return found

    def _choose_models(self) -> None:
        """Accelerate saves every prepared model. If several train, their names are numbered."""

        def choose(prefix: str) -> bool:
            wanted = {id(t) for name, t in self.trained.items() if name.startswith(prefix)}
            matches = {f: self._match(f, prefix) for f in self.files if f.prefix is None}
            fit = [
                f for f, m in matches.items() if {id(self.trained[n]) for n in m.values()} == wanted
            ]
            for file in fit:
                pairs = ((self.trained[n], file.tensors[key]) for key, n in matches[file].items())
                # A reference model has the same names, and other values.
                if len(fit) == 1 or all(rounds_to(t.array("master"), w) for t, w in pairs):
                    file.prefix = prefix
                    return True
            return False

        for file in self.files:
            file.prefix = None
        if not choose(""):
            for prefix in sorted({name.partition(".")[0] + "." for name in self.trained}):
                choose(prefix)


def _find_halves(path: Path) -> tuple[Framework | None, dict[str, Any], Path]:
    """Returns what stands in for the optimizer's state, and the folder that has that state."""
    framework: Framework
    if path.is_file():
        saved = pickles.load(path)
        entries = saved.get("optimizer_states", ()) if isinstance(saved, dict) else ()
        own = next((e for e in entries if isinstance(e, dict) and LIGHTNING_STAMP in e), None)
        if own is None:
            raise CheckpointError(f"{path} is not a checkpoint that FarstepStrategy has written")
        framework, stamp = "Lightning", own[LIGHTNING_STAMP]
        folder = state_beside(path, stamp)
    else:
        found = ((each, read_stand_in(path / name)) for each, name in OPTIMIZER_FILES.items())
        if (first := next(((each, own) for each, own in found if own), None)) is None:
            if (path / STATE).is_dir():
                raise CheckpointError(
                    f"the optimizer's file in {path} is not Farstep's, so {path / STATE} may be of "
                    f"another step than the rest; {ONLY_TRAINED}"
                )
            return None, {}, path
        (framework, own), folder = first, path / STATE
        stamp = own[STAMP]
    if (other := saved_stamp(folder)) is None:
        raise CheckpointError(
            f"the optimizer's state in {folder} is missing, or its save never finished; export an "
            "earlier checkpoint"
        )
    if other != stamp:
        raise CheckpointError(
            f"{path} mixes two points in time: the optimizer's state is of {other or 'no step'}, "
            f"and the rest is of {stamp or 'no step'}; {ONLY_TRAINED}"
        )
    return framework, own, folder


def _equal_in(
    tensors: dict[str, Source], names: set[str], trained: dict[str, SavedTensor]
) -> dict[str, str]:
    """An older checkpoint of Lightning's lists the further names of tied tensors, but not whose."""
    plain = {plain_name(key): source for key, source in tensors.items()}
    return {
        name: first
        for name in (names - trained.keys()) & plain.keys()
        for first in trained.keys() & plain.keys()
        if rounds_to(plain[first], plain[name])
    }
