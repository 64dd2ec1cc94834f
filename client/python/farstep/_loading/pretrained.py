"""`init_from=`: fills a model, and its masters, from safetensors files, piece by piece."""

import math
import os
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm.auto import tqdm

from .. import _native
from .._compat.compiler import is_compile_wrapper
from .._compat.features import require
from .._compat.interpreter import owner_of_generator
from .._compat.modules import uncompiled_name
from .._errors import UsageError
from .._job.session import Session
from .._tensors.boxes import Box, covering, region_of, shifted, sizes_of, whole_box
from .._tensors.managed_param import DTYPES, ManagedParam, Span
from .._tensors.shards import Shard, held_part, is_dtensor
from . import meta, peft
from .sources import Source, open_sources
from .transformers import as_in_memory

FilePath: TypeAlias = str | os.PathLike[str]

_PIECE = 4 * _native.CHUNK  # Elements.
_WINDOW = 16 << 20  # Bytes on their way to the servers.


@dataclass(frozen=True)
class Pretrained:
    """The long form of `init_from=`.

    path: A safetensors file, an index of several, or a Hugging Face folder.
    model: The module whose state dict the files hold. It may be left out if the optimizer is given
        its `parameters()` or `named_parameters()` directly.
    device: Where a model on the meta device goes. By default its DTensors' mesh's, else the current
        GPU, else the CPU.
    keep: Shell patterns for the names of tensors that have their values already, such as a new
        head.

    Notes:

    Ties are kept, and any one of a tied tensor's names will do. Hugging Face keys are renamed,
    stacked, joined, split and transposed by the rules of Transformers 5. Tensors that the model
    lacks are ignored, so a pipeline stage takes its own if it keeps their names.

    Non-persistent buffers come from a Hugging Face model's own initialization, or else from their
    module's `reset_parameters()`. A PEFT model takes the base model's files. Its LoRA adapters keep
    their values, or on the meta device get PEFT's default or Gaussian ones, unless FSDP2 has
    sharded them.

    These are errors, before the model is touched: a tensor left unfilled, a wrong shape, tied
    tensors that differ in the files, a file that is missing or cut short, and any other conversion
    of Transformers'.
    """

    path: FilePath
    model: nn.Module | None = None
    device: torch.device | str | None = None
    keep: str | Sequence[str] | None = None


def parse_init_from(value: FilePath | Pretrained | None, params: object) -> Pretrained | None:
    """Must see `params` before anything has iterated over them."""
    if value is None:
        return None
    given = value if isinstance(value, Pretrained) else Pretrained(value)
    if not isinstance(given.path, str | os.PathLike):
        raise UsageError(f"init_from must be a path or a farstep.Pretrained, not {value!r}")
    # A module's parameters() is a generator, which knows whose method it is.
    model = owner_of_generator(params, "parameters") if given.model is None else given.model
    if not isinstance(model, nn.Module):
        raise UsageError(
            "init_from= needs the model, for its buffers and frozen tensors; pass "
            "init_from=farstep.Pretrained(path, model)"
        )
    return replace(given, model=model)


@runtime_checkable
class MasterInitializer(Protocol):
    """Gives a job's first tensors masters that are more precise than their weights."""

    def fill(self, session: Session, tensors: list[ManagedParam]) -> None: ...


class PretrainedLoader:
    """Making one checks the files against the model, and only then gives the model memory."""

    def __init__(self, given: Pretrained, streamed: bool = False) -> None:
        """If the model is `streamed`, only its buffers get memory."""
        require("init_from=")
        model = given.model
        assert model is not None
        while isinstance(model, DistributedDataParallel) or is_compile_wrapper(model):
            model = next(model.children())
        path = Path(given.path).expanduser().absolute()
        keep = [given.keep] if isinstance(given.keep, str) else given.keep or ()
        self._unfilled = _match(model, path, keep)
        self._masters: dict[str, Source] = {}  # By the optimizer's names.
        meta.check_attributes(model)
        buffers = meta.rebuild_buffers(model)
        meta.initialize_adapters(model)
        device = None if given.device is None else torch.device(given.device)
        meta.materialize(model, device, parameters=not streamed)
        for buffer, values in buffers:
            buffer.copy_(values)

    def parameters(self) -> dict[int, Source]:
        """The sources of those that have yet to be filled, by id()."""
        return {id(t): source for _, t, source in self._unfilled if isinstance(t, nn.Parameter)}

    def fill_buffers(self) -> None:
        for name, target, source in self._unfilled:
            if not isinstance(target, nn.Parameter):
                deque(fill_locally(name, target, source), 0)

    def fill(self, session: Session, tensors: list[ManagedParam]) -> None:
        """Fills the masters of a job's first tensors, and the first time the model. Collective.

        A job is opened again if parameters are moved or cast before its first step. Their weights
        may have been edited by then, so they stay.
        """
        unfilled, self._unfilled = self._unfilled, []
        local = []
        for name, target, source in unfilled:
            if tensor := session.registry.find(target):
                self._masters[tensor.name] = source
            else:
                local.append((name, target, source))
        masters = {
            tensor: saved
            for tensor in tensors
            if (saved := self._masters.get(tensor.name))
            and saved.shape == tensor.shape
            and not session.inherits(tensor.name)
        }
        total = sum(span.size for tensor in masters if tensor.pushes for span in tensor.own)
        total += sum(held_part(target).numel() for _, target, _ in local)

        def pieces() -> Iterator[int]:
            for entry in local:
                yield from fill_locally(*entry)
            for tensor, source in masters.items():
                yield from write_masters(session, tensor, source, tensor.own)
            session.handle.drain()

        load_pieces(session, pieces(), total)
        if unfilled:
            session.reload_weights(list(masters))


def _match(model: nn.Module, path: Path, keep: Sequence[str]) -> list[tuple[str, Tensor, Source]]:
    targets = {
        uncompiled_name(name): value
        for name, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor)
    }
    sources = as_in_memory(model, open_sources(path), targets)
    aliases: dict[int, list[str]] = defaultdict(list)
    for name, target in targets.items():
        aliases[id(target)].append(name)
    matched, missing = [], []
    adapters = set(map(id, peft.new_adapters(model)))
    for names in aliases.values():
        name = next((name for name in names if name in sources), names[0])
        target = targets[name]
        if any(fnmatchcase(each, pattern) for each in names for pattern in keep):
            if target.is_meta:
                raise UsageError(f"keep= matches {name!r}, which is on the meta device")
        elif name in sources:
            for alias in filter(sources.__contains__, names):
                _check_fit(alias, target, sources[alias], path)
                if alias != name and not _equal(sources[alias], sources[name]):
                    raise UsageError(
                        f"init_from: {name!r} and {alias!r} are tied in the model, but differ in "
                        f"{path}; build it untied (tie_word_embeddings=False)"
                    )
            matched.append((name, target, sources[name]))
        elif id(target) not in adapters:
            missing.append(name)
    if missing:
        unused = [source.key for name, source in sources.items() if name not in targets]
        raise UsageError(
            f"init_from would leave {_some(missing)} unfilled: not in {path}"
            + (f", which has {_some(unused)} unused" if unused else "")
            + ". Give a new layer real values and list it in farstep.Pretrained(path, keep=...); "
            "do not call to_empty(), which unties weights"
        )
    return matched


def _check_fit(name: str, target: Tensor, source: Source, path: Path) -> None:
    if source.shape != target.shape:
        raise UsageError(
            f"init_from: tensor {name!r} has shape {list(target.shape)} in the model, but "
            f"{list(source.shape)} in {path}"
        )
    if target.dtype in DTYPES and source.dtype not in ("BF16", "F16", "F32", "F64"):
        raise UsageError(
            f"init_from: tensor {name!r} is {source.dtype} in {path}; quantized weights cannot "
            "be loaded"
        )


def _equal(first: Source, second: Source) -> bool:
    boxes = boxes_of(first.shape, 0, math.prod(first.shape))
    return all(torch.equal(first.read(box), second.read(box)) for box in boxes)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 4:,} more" if len(names) > 4 else ""
    return ", ".join(map(repr, names[:4])) + more


def boxes_of(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    for first in range(start, stop, _PIECE):
        yield from covering(shape, first, min(first + _PIECE, stop))


def fill_locally(name: str, target: Tensor, source: Source) -> Iterator[int]:
    origin = Shard(name, target).box if is_dtensor(target) else whole_box(target.shape)
    held = held_part(target)
    for box in boxes_of(held.shape, 0, held.numel()):
        held[box].copy_(source.read(shifted(box, origin)))
        yield math.prod(sizes_of(box))


def write_masters(
    session: Session, tensor: ManagedParam, source: Source, spans: list[Span]
) -> Iterator[int]:
    handle = session.handle
    origin = tensor.shard.box if tensor.shard else whole_box(tensor.shape)
    for span in spans if tensor.pushes else ():
        start = span.start
        for held in boxes_of(tensor.local_shape, span.start, span.stop):
            box = shifted(held, origin)
            values = source.read(box).float().contiguous()
            part = Span(tensor, start, start + values.numel(), region_of(tensor.shape, box))
            write = partial(handle.job.write, _native.State.MASTER)
            handle.send(write, [(part, values)], torch.float32)
            handle.drain(_WINDOW)
            start = part.stop
            yield part.size


def load_pieces(session: Session, pieces: Iterator[int], total: int) -> None:
    """Collective. `pieces` yields how many weights it has loaded, which come to `total`."""
    quiet: dict[str, Any] = {} if session.ranks.leading and total else {"disable": True}
    with tqdm(total=total, desc="Loading", unit=" weights", unit_scale=True, **quiet) as bar:
        session.everyone.finish_together("load the weights", map(bar.update, pieces))
