"""Reads a file of torch.save's without importing or calling anything that its pickle names.

A tensor becomes a `Stored`, whose data stays in the file. An object of any other class, and the
result of any other call, becomes a `StandIn`.
"""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from .._errors import CheckpointError
from .values import LAYOUTS, Storage, Stored

_LFS_POINTER = b"version https://git-lfs"
_ZIP = b"PK\x03\x04"
# The number that opens the format from before PyTorch 1.6, which DeepSpeed still writes on request.
_UNZIPPED = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_ENTRY_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of two fields that follow it.


class StandIn:
    """Takes whatever a pickle may do to an object, and keeps only its attributes."""

    named = ""
    attributes: Any = None

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.attributes = state

    def __call__(self, *_: object) -> "StandIn":
        return StandIn()

    def _ignore(self, *_: object) -> None:
        pass

    __setitem__ = append = extend = add = _ignore


def _tensor(storage: object, offset: int, shape: Any, strides: Any, *_: object) -> object:
    if not isinstance(storage, Storage):
        return StandIn()
    return Stored(storage, int(offset), tuple(map(int, shape)), tuple(map(int, strides)))


def _unwrapped(tensor: object, *_: object) -> object:
    return tensor


def _with_attributes(rebuild: Any, _kind: object, arguments: Any, _state: object) -> object:
    return _tensor(*arguments) if rebuild is _tensor else StandIn()


_UNDERSTOOD: dict[str, Callable[..., object]] = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": tuple,
    "torch._tensor._rebuild_from_type_v2": _with_attributes,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _unwrapped,
    "torch._utils._rebuild_parameter": _unwrapped,
    "torch._utils._rebuild_parameter_with_state": _unwrapped,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file)
        self._path = path
        self.storages: dict[str, Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        return _UNDERSTOOD.get(f"{module}.{name}") or type("StandIn", (StandIn,), {"named": name})

    def persistent_load(self, pid: Any) -> object:
        if pid[0] != "storage":
            return StandIn()
        _, storage_class, key, _, elements, *_ = pid
        kind = storage_class.named.removesuffix("Storage")
        # Newer dtypes, such as fp8, have untyped storage that is counted in bytes.
        storage = Storage(self._path, kind if kind in LAYOUTS else "Byte", int(elements))
        return self.storages.setdefault(key, storage)


def _read_zipped(file: IO[bytes], path: Path) -> object:
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

    def locate(storage: Storage, entry: zipfile.ZipInfo) -> None:
        if entry.compress_type != zipfile.ZIP_STORED:
            raise CheckpointError(f"'{path}' has been compressed; use it as torch.save wrote it")
        if entry.file_size != storage.elements * storage.width:
            raise ValueError(f"{entry.file_size:,} bytes hold {storage.elements:,} elements")
        file.seek(entry.header_offset)
        fields = sum(_ENTRY_HEADER.unpack(file.read(_ENTRY_HEADER.size)))
        storage.start, storage.crc = file.tell() + fields, entry.CRC

    def whole(name: str) -> bytes:
        storage = Storage(path, "Byte", entries[name].file_size)
        locate(storage, entries[name])
        storage.verify()
        return storage.bytes_at(0, storage.elements)

    if "byteorder" in entries and whole("byteorder") != b"little":
        raise CheckpointError(f"'{path}' is big-endian; save it on a little-endian host")
    unpickler = _Unpickler(io.BytesIO(whole("data.pkl")), path)
    contents = unpickler.load()
    for key, storage in unpickler.storages.items():
        locate(storage, entries[f"data/{key}"])
    return contents


def _read_unzipped(file: IO[bytes], path: Path) -> object:
    for _ in ("number", "version", "host"):
        _Unpickler(file, path).load()
    unpickler = _Unpickler(file, path)
    contents = unpickler.load()
    keys = _Unpickler(file, path).load()
    end = file.tell()
    if set(keys) != set(unpickler.storages):
        raise ValueError("it lists other storages than its tensors have")
    for key in keys:
        storage = unpickler.storages[key]
        storage.start = end + 8  # After its length.
        end = storage.start + storage.elements * storage.width
    if end > path.stat().st_size:
        raise EOFError(f"its tensors end at byte {end:,}")
    return contents


def memo_index(pickled: bytes, key: str) -> int:
    """The number by which a pickled dict's own opcodes can refer to its value for `key`."""
    unpickler = _Unpickler(io.BytesIO(pickled), Path())
    value = unpickler.load()[key]
    return next(index for index, each in unpickler.memo.copy().items() if each is value)


def load(path: Path) -> Any:
    with path.open("rb") as file:
        opening = file.read(32)
        file.seek(0)
        if opening.startswith(_LFS_POINTER):
            raise CheckpointError(f"'{path}' is only a Git LFS pointer; run `git lfs pull`")
        try:
            if opening.startswith(_ZIP):
                return _read_zipped(file, path)
            if _UNZIPPED in opening:
                return _read_unzipped(file, path)
            raise ValueError("it does not begin as torch.save's files do")
        except CheckpointError:
            raise
        # A damaged pickle can raise anything.
        except Exception as error:
            raise CheckpointError(
                f"'{path}' is truncated or damaged: it has {path.stat().st_size:,} bytes, and "
                f"reading them gave {error!r}; copy it again, or use an earlier checkpoint"
            ) from None
