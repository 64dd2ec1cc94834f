"""Writes the frameworks' formats from tensors that are read one at a time.

The libraries' own writers need all tensors in memory at once.
"""

import io
import json
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._loading.sources import Source
from .._zero.pickles import memo_index
from .reading import STORAGES, dtype_of, on_meta, whole

_PROTOCOL = 2  # That of torch.save.
_OPENING = pickle.PROTO + bytes([_PROTOCOL])


def _bytes_of(source: Source) -> Tensor:
    return whole(source).contiguous().view(-1).view(torch.uint8)


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")


def write_safetensors(path: Path, tensors: Mapping[str, Source]) -> None:
    # The widest come first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -dtype_of(item[1]).itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, source in ordered:
        begin, end = end, end + math.prod(source.shape) * dtype_of(source).itemsize
        header[key] = {"dtype": source.dtype, "shape": source.shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.writelines(_bytes_of(source).numpy().data for _, source in ordered)


@dataclass(frozen=True)
class _Record:
    """The data of one tensor, which is an entry of its own in torch.save's archive."""

    key: str
    source: Source


class _Pickler(pickle.Pickler):
    """Pickles a Source as torch.save does a tensor."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, _PROTOCOL)
        self.records: list[_Record] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Source):
            return NotImplemented
        self.records.append(_Record(f"exported-{len(self.records)}", value))
        rebuild, strides = torch.empty(0).__reduce_ex__(_PROTOCOL)[0], on_meta(value).stride()
        return rebuild, (self.records[-1], 0, value.shape, strides, False, OrderedDict())

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, _Record):
            return None
        kind = next(name for name, dtype in STORAGES.items() if dtype == dtype_of(value.source))
        elements = math.prod(value.source.shape)
        return "storage", getattr(torch, f"{kind}Storage"), value.key, "cpu", elements

    def push(self, value: object) -> bytes:
        """The opcodes that put it on the stack."""
        self._file.seek(0)
        self._file.truncate()
        self.dump(value)
        return self._file.getvalue().removeprefix(_OPENING).removesuffix(pickle.STOP)

    def set_items(self, items: Mapping[str, object]) -> bytes:
        """The opcodes that put them into the dict on top of the stack."""
        return b"".join(self.push(k) + self.push(v) + pickle.SETITEM for k, v in items.items())


def _write_archive(
    path: Path, pickled: bytes, records: list[_Record], kept: Iterable[tuple[str, bytes]] = ()
) -> None:
    with path.open("wb") as file:
        archive: Any = torch.PyTorchFileWriter(file)
        try:
            archive.write_record("data.pkl", pickled, len(pickled))
            for name, contents in kept:
                archive.write_record(name, contents, len(contents))
            for record in records:
                data = _bytes_of(record.source).clone().untyped_storage()
                archive.write_record(f"data/{record.key}", data, data.nbytes())
        finally:
            archive.write_end_of_file()


def write_pickle(path: Path, value: object) -> None:
    """As torch.save, for plain data and Sources."""
    pickler = _Pickler()
    _write_archive(path, _OPENING + pickler.push(value) + pickle.STOP, pickler.records)


def patch_pickle(
    original: Path,
    path: Path,
    weights: Mapping[str, Mapping[str, Source]],
    entries: Mapping[str, object],
) -> None:
    """Copies a dict of torch.save's, with other `entries`, and other `weights` in the dicts named.

    The dict may hold objects of any class, which must survive without being unpickled. So its
    pickle stays as it is, with the tensors that are replaced, and the changes are appended.
    """
    with zipfile.ZipFile(original) as archive:
        entries_of = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        pickled, pickler = archive.read(entries_of["data.pkl"]), _Pickler()
        if not pickled.startswith(_OPENING):
            raise CheckpointError(f"{original} was not saved with torch.save's own pickle_protocol")
        indices = {key: memo_index(pickled, key) for key in weights}
        # Uses up those numbers, or the appended opcodes would give them to objects of their own.
        pickler.push([[] for _ in range(max(indices.values()))])
        patched = [pickled.removesuffix(pickle.STOP)]
        for key, tensors in weights.items():
            patched += [
                pickler.push(key),
                pickle.LONG_BINGET + struct.pack("<I", indices[key]),
                pickler.set_items(tensors) + pickle.SETITEM,
            ]
        patched.append(pickler.set_items(entries) + pickle.STOP)
        kept = ((n, archive.read(each)) for n, each in entries_of.items() if n.startswith("data/"))
        _write_archive(path, b"".join(patched), pickler.records, kept)


def write_distributed(folder: Path, value: dict[str, Any]) -> None:
    """As torch.distributed.checkpoint.save, for plain data and Sources. Any ranks can load it."""
    import torch.distributed.checkpoint as dcp

    sources: dict[int, Source] = {}

    def with_placeholders(item: Any) -> Any:
        if isinstance(item, Source):
            sources[id(placeholder := on_meta(item))] = item
            return placeholder
        is_dict = isinstance(item, dict)
        return {key: with_placeholders(each) for key, each in item.items()} if is_dict else item

    class Planner(dcp.DefaultSavePlanner):
        def transform_object(self, write_item: Any, item: Any) -> Any:
            if id(item) in sources:
                return whole(sources[id(item)]).clone(memory_format=torch.contiguous_format)
            return super().transform_object(write_item, item)

    # With one file for all, it would keep every tensor until the end.
    writer = dcp.FileSystemWriter(folder, single_file_per_rank=False, per_thread_copy_ahead=0)
    try:
        dcp.save(with_placeholders(value), storage_writer=writer, planner=Planner(), no_dist=True)
    except dcp.CheckpointException as error:
        raise next(cause for cause, _ in error.failures.values()) from None
