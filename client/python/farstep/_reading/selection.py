"""Which tensors a snapshot gives, and which slice of each."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import torch

from .._errors import UsageError
from .._settings import count
from .._tensors.boxes import region_of, sizes_of, whole_box
from .lease import Part

Names: TypeAlias = Iterable[str] | Callable[[str], object]
ShardDim: TypeAlias = Callable[[str], int | None]


def chosen(parts: dict[str, Part], names: Names | None) -> list[Part]:
    if names is None:
        return list(parts.values())
    if callable(names):
        return [part for name, part in parts.items() if names(name)]
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise UsageError(f"names must be a list of names or a function of one, not {names!r}")
    wanted = list(dict.fromkeys(names))
    for name in wanted:
        if name not in parts:
            raise UsageError(
                f"the job publishes no tensor {name!r}; it has only the trained ones, with names "
                f"like {next(iter(parts), '')!r}"
            )
    return [parts[name] for name in wanted]


def sharded(
    parts: list[Part], shard: tuple[int, int] | None, shard_dim: ShardDim | None
) -> list[Part]:
    if shard is None and shard_dim is None:
        return parts
    if not (isinstance(shard, Sequence) and len(shard) == 2 and callable(shard_dim)):
        raise UsageError(
            "a slice needs both shard=(rank, ranks), and shard_dim=, a function that gives each "
            "name's dimension or None"
        )
    rank = count("shard's rank", shard[0], 0)
    ranks = count("shard's number of ranks", shard[1], rank + 1)
    return [_slice(part, shard_dim(part.name), rank, ranks) for part in parts]


def _slice(part: Part, dim: int | None, rank: int, ranks: int) -> Part:
    """As `torch.chunk` and DTensor cut it, so the last ranks may get less, or nothing."""
    if dim is None:
        return part
    if type(dim) is not int or not -len(part.shape) <= dim < len(part.shape):
        raise UsageError(
            f"shard_dim gave {dim!r} for tensor {part.name!r} of shape {list(part.shape)}; it must "
            "give one of its dimensions, or None for the whole tensor"
        )
    size = part.shape[dim]
    each = -(-size // ranks)
    ranges = list(whole_box(part.shape))
    ranges[dim] = slice(min(rank * each, size), min((rank + 1) * each, size))
    box = tuple(ranges)
    return part._replace(shape=torch.Size(sizes_of(box)), region=region_of(part.shape, box))
