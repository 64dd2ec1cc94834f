"""Writes the checkpoint that the framework would have written without Farstep."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

from .._frameworks.stamps import PLACES_FILE, STATE
from .._loading.sources import Source
from .checkpoint import FSDP, INDEX, OPTIMIZER_FILES, Checkpoint, WeightsFile
from .hugging_face import read_config, with_dtype
from .optimizer_state import caveats, loss_scaler_state, optimizer_state, stock_optimizer
from .writing import patch_pickle, write_distributed, write_json, write_pickle, write_safetensors

_SCALER = "scaler.pt"
_HOW = {
    None: "load model.safetensors into the model, and optimizer.pt into the optimizer",
    "Trainer": "pass that folder as resume_from_checkpoint",
    "Accelerate": "pass that folder to load_state(); Accelerate leaves the data's place to you",
    "Lightning": "pass the file in it as ckpt_path; Lightning starts the epoch's data anew",
}


def write_resumable(saved: Checkpoint, out: Path) -> Iterator[str]:
    """Yields what the user should know. The trained weights are the masters, in fp32."""
    masters = {tensor.name: tensor.array("master") for tensor in saved.job.tensors.values()}
    masters = {name: masters[tensor.name] for name, tensor in saved.trained.items()}
    sharded = next((file.path for file in saved.files if file.path.name.startswith(FSDP)), None)
    state = optimizer_state(saved, by_name=sharded is not None)
    if saved.framework is None:
        write_safetensors(out / "model.safetensors", masters)
        write_pickle(out / "optimizer.pt", state)
    elif saved.framework == "Lightning":
        entries: dict[str, object] = {"optimizer_states": [state]}
        if saved.description.scale_growth or saved.job.loss_scale != 1:
            entries["MixedPrecision"] = loss_scaler_state(saved)
        names = saved.files[0].trained.items()
        weights = {saved.weights_entry: {key: masters[name] for key, name in names}}
        if saved.callback_has_the_servers_average:
            weights["state_dict"] = {key: saved.trained[n].array("average") for key, n in names}
        patch_pickle(saved.path, out / saved.path.name, weights, entries)
    else:
        rewritten = [file for file in saved.files if file.trained]
        _copy_the_rest(saved, rewritten, out)
        for file in rewritten:
            trained = {key: masters[name] for key, name in file.trained.items()}
            _write_like(file, file.tensors | trained, out / file.path.relative_to(saved.path))
        if sharded and sharded.is_dir():
            write_distributed(out / "optimizer_0", {"optimizer": state})
        else:
            write_pickle(out / OPTIMIZER_FILES["Accelerate" if sharded else saved.framework], state)
        if (out / _SCALER).is_file():
            torch.save(loss_scaler_state(saved), out / _SCALER)
        if config := read_config(out / "config.json"):
            write_json(out / "config.json", with_dtype(config, torch.float32))
    yield f"the masters and moments of {len(saved.job.tensors)} tensors"
    yield f"To resume without Farstep, {_HOW[saved.framework]}."
    yield (
        f"The state is for {stock_optimizer(saved).name}. The optimizers of bitsandbytes, which "
        'optim="adamw_8bit" and its kin choose, cannot use it: replace them in the script.'
    )
    if sharded and sharded.is_dir():
        yield "Accelerate 1.11 passes over the moments in any sharded checkpoint; use a newer one."
    yield from caveats(saved, by_name=sharded is not None)


def _copy_the_rest(saved: Checkpoint, rewritten: list[WeightsFile], out: Path) -> None:
    folder = saved.path
    left = {folder / STATE, *(folder / name for name in OPTIMIZER_FILES.values())}
    left |= {*folder.glob(PLACES_FILE.format("*")), *(file.path for file in rewritten), out.parent}
    if folder / INDEX in left:
        shards = json.loads((folder / INDEX).read_bytes())["weight_map"].values()
        left |= {folder / name for name in shards}

    # copytree would also copy the modes of a checkpoint that is read-only.
    def copy(source: Path, target: Path) -> None:
        for path in set(source.iterdir()) - left:
            if path.is_dir():
                (target / path.name).mkdir()
                copy(path, target / path.name)
            else:
                shutil.copyfile(path, target / path.name)

    copy(folder, out)


def _write_like(file: WeightsFile, tensors: dict[str, Source], path: Path) -> None:
    """The names are those in memory, since the Trainer converts none when it resumes."""
    if file.path.is_dir():
        write_distributed(path, {"model": tensors})
    elif path.suffix == ".bin":
        write_pickle(path, tensors)
    else:
        write_safetensors(path.with_name(path.name.removesuffix(".index.json")), tensors)
