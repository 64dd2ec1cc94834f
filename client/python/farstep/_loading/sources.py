"""The tensors of safetensors files, and views of them, from which any box can be read alone."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .._errors import UsageError
from .._tensors.boxes import Box

_T = TypeVar("_T")
_INDEX = ".safetensors.index.json"


@dataclass(frozen=True)
class Source:
    key: str  # In the file; of the first part, if it has several.
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    read: Callable[[Box], Tensor]


def open_sources(path: Path) -> dict[str, Source]:
    """Reads only the headers of a file, or of the shards that a folder or an index lists."""
    if path.is_dir():
        path = _entry_point(path)
    elif not path.exists():
        raise UsageError(
            f"init_from: there is no file or folder {str(path)!r}; for a model on the Hugging "
            "Face Hub, pass huggingface_hub.snapshot_download(name)"
        )
    if path.suffix.lower() != ".json":
        return _list_file(path)
    places = _read_index(path)
    shards = {name: _list_file(path.parent / name) for name in dict.fromkeys(places.values())}
    for key, name in places.items():
        if key not in shards[name]:
            raise UsageError(f"init_from: {path} puts {key!r} in {name}, which has no such tensor")
    return {key: shards[name][key] for key, name in places.items()}


def _entry_point(folder: Path) -> Path:
    # macOS leaves a "._" companion beside each file that it copies.
    names = sorted(each.name for each in folder.iterdir() if not each.name.startswith("."))
    for usual in ("model.safetensors", f"model{_INDEX}"):
        if usual in names:
            return folder / usual
    found = [name for name in names if name.endswith(_INDEX)]
    found = found or [name for name in names if name.endswith(".safetensors")]
    if len(found) != 1:
        raise UsageError(
            f"init_from: {folder} has neither one safetensors file nor one index of several, but "
            f"{(found or names)[:8]}; name the file, or convert pickled weights with "
            "save_pretrained()"
        )
    return folder / found[0]


def _read_index(path: Path) -> dict[str, str]:
    try:
        index = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"init_from: cannot read {path} as JSON: {error}") from None
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise UsageError(f'init_from: {path} has no "weight_map" from tensors to files')
    return places


def _list_file(path: Path) -> dict[str, Source]:
    try:
        with safe_open(path, "pt") as file:
            views = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return {
                key: Source(key, v.get_dtype(), tuple(v.get_shape()), partial(_read, path, key))
                for key, v in views.items()
            }
    except (OSError, SafetensorError) as error:
        raise _unreadable(path, error) from None


def _read(path: Path, key: str, box: Box) -> Tensor:
    # Mapped pages count as the process's memory until the file is closed.
    try:
        with safe_open(path, "pt") as file:
            piece: Tensor = file.get_slice(key)[box or ...]
            return piece.clone()
    except (OSError, SafetensorError) as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> UsageError:
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as reason:
        return UsageError(f"init_from: cannot open {path}: {reason.strerror}")
    if start.startswith(b"version https://git-lfs"):
        cause = "it is a Git LFS pointer; run `git lfs pull`"
    elif start.startswith(b"PK\x03\x04"):
        cause = "it is a pickle from torch.save; convert it with save_pretrained()"
    else:
        cause = f"it is cut short or is not a safetensors file ({error})"
    return UsageError(f"init_from: cannot read {path}: {cause}")


def _with(items: Sequence[_T], dim: int, *new: _T) -> tuple[_T, ...]:
    return (*items[:dim], *new, *items[dim + 1 :])


def narrow(source: Source, dim: int, start: int, length: int) -> Source:
    dim %= len(source.shape)

    def read(box: Box) -> Tensor:
        return source.read(_with(box, dim, slice(start + box[dim].start, start + box[dim].stop)))

    return replace(source, shape=_with(source.shape, dim, length), read=read)


def transpose(source: Source, first: int, second: int) -> Source:
    def swap(items: Sequence[_T]) -> tuple[_T, ...]:
        swapped = list(items)
        swapped[first], swapped[second] = items[second], items[first]
        return tuple(swapped)

    def read(box: Box) -> Tensor:
        return source.read(swap(box)).transpose(first, second)

    return replace(source, shape=swap(source.shape), read=read)


def unsqueeze(source: Source, dim: int) -> Source:
    dim %= len(source.shape) + 1

    def read(box: Box) -> Tensor:
        return source.read(_with(box, dim)).unsqueeze(dim)

    return replace(source, shape=(*source.shape[:dim], 1, *source.shape[dim:]), read=read)


def concatenate(parts: list[Source], dim: int) -> Source:
    first = parts[0]
    dim %= len(first.shape)
    for part in parts:
        if (part.dtype, _with(part.shape, dim)) != (first.dtype, _with(first.shape, dim)):
            raise UsageError(
                f"init_from: {first.key!r} and {part.key!r} are parts of one tensor, but are "
                f"{first.dtype}{list(first.shape)} and {part.dtype}{list(part.shape)}"
            )

    def read(box: Box) -> Tensor:
        pieces, start, stop = [], box[dim].start, box[dim].stop
        for part in parts:
            size = part.shape[dim]
            if start < size and stop > 0:
                pieces.append(part.read(_with(box, dim, slice(max(start, 0), min(stop, size)))))
            start, stop = start - size, stop - size
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)

    shape = _with(first.shape, dim, sum(part.shape[dim] for part in parts))
    return replace(first, shape=shape, read=read)
