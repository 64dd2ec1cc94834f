"""Opens the formats in which frameworks keep weights. A tensor is read when it is asked for."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._compat.stored_state import MetadataUnpickler
from .._errors import CheckpointError
from .._loading.sources import Source
from .._tensors.boxes import whole_box
from .._zero.values import Stored

# As safetensors spells them.
SPELLINGS = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
# By the names of PyTorch's storage classes.
STORAGES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "ComplexFloat": torch.complex64,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
_DTYPES = {spelling: dtype for dtype, spelling in SPELLINGS.items()}


def lazy(key: str, dtype: torch.dtype, shape: Sequence[int], load: Callable[[], Tensor]) -> Source:
    return Source(key, SPELLINGS.get(dtype, str(dtype)), tuple(shape), lambda box: load()[box])


def whole(source: Source) -> Tensor:
    return source.read(whole_box(source.shape))


def dtype_of(source: Source) -> torch.dtype:
    if source.dtype not in _DTYPES:
        raise CheckpointError(f"tensor {source.key!r} is {source.dtype}, which cannot be exported")
    return _DTYPES[source.dtype]


def on_meta(source: Source) -> Tensor:
    return torch.empty(source.shape, dtype=dtype_of(source), device="meta")


def cast(source: Source, dtype: torch.dtype) -> Source:
    return lazy(source.key, dtype, source.shape, lambda: whole(source).to(dtype))


def rounds_to(wide: Source, narrow: Source) -> bool:
    return wide.shape == narrow.shape and whole(wide).to(dtype_of(narrow)).equal(whole(narrow))


def pickled_tensors(state_dict: Mapping[str, Any]) -> dict[str, Source]:
    """Of what `pickles.load` has returned. Entries that are no plain tensors are left out."""
    return {
        key: lazy(key, STORAGES[value.storage.kind], value.shape, partial(_read_stored, value))
        for key, value in state_dict.items()
        if isinstance(value, Stored) and value.storage.kind in STORAGES
    }


def _read_stored(stored: Stored) -> Tensor:
    storage = stored.storage
    storage.verify()
    data = torch.empty(storage.elements * storage.width, dtype=torch.uint8)
    read_into(data, storage.path, storage.start)
    return data.view(STORAGES[storage.kind]).as_strided(stored.shape, stored.strides, stored.offset)


def read_into(data: Tensor, path: Path, offset: int) -> None:
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(data.numpy().data) != data.nbytes:
            raise CheckpointError(f"{path} has shrunk; wait until it is saved or copied")


def distributed_tensors(folder: Path) -> dict[str, Source]:
    """Of the model in a folder of torch.distributed.checkpoint's, as FSDP2 writes it."""
    import torch.distributed.checkpoint as dcp

    try:
        with (folder / ".metadata").open("rb") as file:
            metadata = MetadataUnpickler(file).load()
        records = {k: r for k, r in metadata.state_dict_metadata.items() if hasattr(r, "size")}
    except Exception as error:  # A damaged pickle can raise anything.
        raise CheckpointError(f"{folder}/.metadata cannot be read: {error}") from None

    class Reader(dcp.FileSystemReader):
        def read_metadata(self, *_: Any, **__: Any) -> Any:
            return metadata  # PyTorch's own would run whatever the pickle names.

    def load(key: str) -> Tensor:
        tensor = torch.empty(records[key].size, dtype=records[key].properties.dtype)
        try:
            dcp.load({key: tensor}, storage_reader=Reader(folder), no_dist=True)
        except dcp.CheckpointException as error:
            causes = [cause for cause, _ in error.failures.values()]
            raise CheckpointError(f"{folder} is damaged: {key!r} gave {causes}") from None
        return tensor

    return {
        key.removeprefix("model."): lazy(key, r.properties.dtype, r.size, partial(load, key))
        for key, r in records.items()
    }
