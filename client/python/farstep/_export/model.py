"""Writes the weights for their readers: an adapter for PEFT, or a model for `from_pretrained`."""

import math
import shutil
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from .._compat.modules import plain_name
from .._errors import CheckpointError
from .._loading.sources import Source, open_sources
from . import adapters
from .checkpoint import Checkpoint, WeightsFile
from .hugging_face import Config, Network, prefix_within, read_config, with_dtype
from .reading import cast, dtype_of, rounds_to
from .writing import write_json, write_safetensors

_TOKENIZER = "tokenizer_config.json"
# A loader could take any of these for the weights, or they are of use only to resume.
_LEFT_BEHIND = (
    *(".safetensors", ".index.json", ".bin", ".pt", ".pth", ".pkl", ".ckpt", ".h5", ".onnx"),
    *(".gguf", ".ot", ".msgpack", ".tflite", "trainer_state.json"),
)


def write_weights(
    saved: Checkpoint,
    out: Path,
    dtype: torch.dtype | None,
    base: Path | None,
    fresh: Sequence[str],
    average: bool,
) -> Iterator[str]:
    """Yields what the user should know. `fresh` are patterns of tensors that `base` may lack.

    With `average`, the moving average stands for the masters everywhere below.
    """
    for name, tensor in saved.trained.items():
        if average and not tensor.has_average:
            raise CheckpointError(
                f"tensor {name!r} in {saved.path} has no moving average, since it was trained "
                "without average=; leave out --average"
            )
    if average and saved.callback_has_the_servers_average:
        saved.files[0].tensors = saved.callbacks_average  # For its buffers.
    array = "average" if average else "master"
    masters = {name: cast(t.array(array), dtype or t.dtype) for name, t in saved.trained.items()}
    given = read_config(base / adapters.CONFIG) if base else None
    configs = {adapters.DEFAULT: given} if given else saved.description.adapters
    of_peft = [file for file in saved.files if file.adapter]
    if of_peft or (configs and all(c.get("peft_type") == "LORA" for c in configs.values())):
        if base and not given:
            raise CheckpointError(
                f"{saved.path} holds an adapter, so leave out --base; PEFT's merge_and_unload() "
                "makes one model of the two"
            )
        if of_peft:
            yield from _copy_adapters(of_peft, masters, out)
        else:
            yield from _write_lora(saved, configs, masters, out)
    else:
        yield from _write_model(saved, masters, out, base, fresh)
    if saved.framework == "Trainer":
        _copy_companions(saved.path, out)
    if base:
        _copy_companions(base, out)
    if saved.callbacks_average and not (average and saved.callback_has_the_servers_average):
        yield (
            "These are not the weights that load_from_checkpoint() gives, which a callback has "
            "averaged. --average writes those if the servers kept that average."
        )


def _adapter_folder(out: Path, adapter: str) -> Path:
    """As PEFT's `save_pretrained` lays several out."""
    if Path(adapter).name != adapter or adapter in ("", ".."):
        raise CheckpointError(f"the adapter's name {adapter!r} cannot be that of a folder")
    folder = out if adapter == adapters.DEFAULT else out / adapter
    folder.mkdir(exist_ok=True)
    return folder


def _copy_adapters(
    files: list[WeightsFile], masters: dict[str, Source], out: Path
) -> Iterator[str]:
    for file in files:
        folder = _adapter_folder(out, file.adapter)
        trained = {key: masters[name] for key, name in file.trained.items()}
        write_safetensors(folder / adapters.FILE, file.tensors | trained)
        shutil.copyfile(file.path.with_name(adapters.CONFIG), folder / adapters.CONFIG)
        yield f"the adapter {file.adapter!r}, with {len(trained)} trained tensors, for PEFT"


def _in_memory(saved: Checkpoint, masters: dict[str, Source]) -> dict[str, Source]:
    """All that the checkpoint has, by the names that the job would give it."""
    tensors = {} if saved.files else dict(masters)
    for file in saved.files:
        if file.prefix is not None:
            frozen = {key: s for key, s in file.tensors.items() if key not in file.trained}
            tensors |= {file.prefix + plain_name(key): source for key, source in frozen.items()}
            tensors |= {name: masters[name] for name in file.trained.values()}
    return tensors


def _within(prefix: str, tensors: dict[str, Source]) -> dict[str, Source]:
    return {n.removeprefix(prefix): source for n, source in tensors.items() if n.startswith(prefix)}


def _write_lora(
    saved: Checkpoint, configs: dict[str, Config], masters: dict[str, Source], out: Path
) -> Iterator[str]:
    before, found, _ = next(iter(masters), "").partition(adapters.WRAPPER)
    prefix = saved.description.prefix or (before if found else "")
    if outside := next((name for name in masters if not name.startswith(prefix)), None):
        raise CheckpointError(f"tensor {outside!r} was trained, but is outside the PEFT model")
    tensors, trained = _within(prefix, _in_memory(saved, masters)), _within(prefix, masters)
    # Then they hold the adapter alone, and its frozen tensors have PEFT's keys too.
    is_alone = any(plain_name(k) != n for file in saved.files for k, n in file.trained.items())
    for adapter, config in configs.items():
        others = configs.keys() - {adapter}
        own = {
            adapters.adapter_key(name, adapter): source
            for name, source in tensors.items()
            if adapters.is_part_of_lora(name, adapter) or name in trained or is_alone
            if not any(adapters.is_part_of_lora(name, other) for other in others)
        }
        if not any(".lora_" in key for key in own):
            raise CheckpointError(f"{saved.path} has no tensor of a LoRA adapter {adapter!r}")
        own = {adapters.WRAPPER + k.removeprefix(adapters.WRAPPER): s for k, s in own.items()}
        folder = _adapter_folder(out, adapter)
        write_safetensors(folder / adapters.FILE, own)
        write_json(folder / adapters.CONFIG, config)
        yield f"the adapter {adapter!r}, with {len(own)} tensors, for PEFT"


def _write_model(
    saved: Checkpoint,
    masters: dict[str, Source],
    out: Path,
    base: Path | None,
    fresh: Sequence[str],
) -> Iterator[str]:
    config, network, originals = saved.config, saved.network, {}
    if base:
        if not config and not (config := read_config(base / "config.json")):
            raise CheckpointError(f"{base} has neither config.json nor {adapters.CONFIG}")
        network = network or Network.of(config, masters)
        originals = network.in_memory(open_sources(base)) if network else open_sources(base)
    prefix = saved.description.prefix if saved.config else None
    if prefix is None:
        prefix = prefix_within(masters, network.tensors if network else originals)
    everything = _in_memory(saved, masters)
    tensors, trained = _within(prefix, everything), _within(prefix, masters)
    outside = [name for name in everything if not name.startswith(prefix)]
    if base and not saved.config:
        _check_against(originals, trained, fresh, network)
    for name, original in originals.items():
        if name not in tensors:
            if not (saved.config and network) or name in network.tensors:
                tensors[name] = trained.get(name, original)
        elif name not in trained and rounds_to(original, tensors[name]):
            tensors[name] = original  # Mixed precision has cast it.
    missing = _follow_ties(network, tensors, trained) if network else []
    write_safetensors(out / "model.safetensors", network.on_disk(tensors) if network else tensors)
    count = len({source.key for source in trained.values()})
    yield f"{count} trained tensors, and {len(tensors) - count} frozen or tied"
    if config:
        largest = max(trained.values(), key=lambda source: math.prod(source.shape))
        write_json(out / "config.json", with_dtype(config, dtype_of(largest)))
    elif saved.description.adapters:
        yield "This is no LoRA adapter, so it is written as a state dict of the whole PEFT model."
    elif saved.description.groups is None:
        yield f"It has no config. --base takes a folder with config.json or {adapters.CONFIG}."
    if saved.description.generation_config:
        write_json(out / "generation_config.json", saved.description.generation_config)
    if fresh and not saved.config:
        yield "config.json is the base's; if the model has changed, write its own there."
    if outside:
        yield f"{len(outside)} tensors are outside the model, and left out, such as {outside[0]!r}."
    if missing:
        yield f"{len(missing)} tensors are missing, such as {missing[0]!r}; --base would add them."


def _check_against(
    originals: dict[str, Source],
    trained: dict[str, Source],
    fresh: Sequence[str],
    network: Network | None,
) -> None:
    ties = network.ties if network else {}
    present = originals | {ties[n]: source for n, source in originals.items() if n in ties}
    for name, source in trained.items():
        original = present.get(ties.get(name, name))
        if not original and not any(fnmatchcase(name, pattern) for pattern in fresh):
            raise CheckpointError(
                f"the base has no tensor {name!r}. If the model gained it in training, pass --new "
                "for it. If the base stores it under a name that Transformers does not convert, "
                "export without --base"
            )
        if original and original.shape != source.shape:
            raise CheckpointError(
                f"tensor {name!r} has another shape in the base; give the folder that "
                "save_pretrained wrote after the model was resized"
            )


def _follow_ties(
    network: Network, tensors: dict[str, Source], trained: dict[str, Source]
) -> list[str]:
    """Keeps one name of each tensor that the config ties. Returns those that are missing then."""
    tensors.update({name: source for name, source in trained.items() if name in network.tensors})
    for name, first in network.ties.items():
        pair = [trained[each] for each in (first, name) if each in trained]
        if len({source.key for source in pair}) > 1:
            continue  # The script has untied them.
        if source := tensors.pop(name, None):
            tensors[first] = pair[0] if pair else tensors.get(first, source)
    return [name for name in network.tensors if name not in tensors and name not in network.ties]


def _copy_companions(folder: Path, out: Path, depth: int = 2) -> None:
    """The tokenizer and the like, unless `out` has them."""
    for path in folder.iterdir():
        if (out / path.name).exists() or path.name[0] == "." or path.name.endswith(_LEFT_BEHIND):
            continue
        if path.is_file():
            shutil.copyfile(path, out / path.name)
        elif depth and _is_of_a_tokenizer(path):
            (out / path.name).mkdir()
            _copy_companions(path, out / path.name, depth - 1)


def _is_of_a_tokenizer(folder: Path) -> bool:
    if folder.name != "additional_chat_templates" and not (folder / _TOKENIZER).is_file():
        return False
    # A trainer's checkpoint has a tokenizer too, as does the export itself.
    return not any(path.name.endswith(_LEFT_BEHIND) for path in folder.iterdir())
