"""What a rank commits with each step, beside the tensors: its groups' options and `user_state`.

The bytes are a first line that names the format, a line of JSON, and the user's own bytes.

Checkpoints hold these bytes. The first line is "farstep 1". In the JSON, "groups" has each group's
options. A group of named tensors also has "members checksum", the CRC-32 of their sorted names, by
which it gets its options back in any order of the groups. "options left out" names those that JSON
cannot hold, and "removed" the tensors that were in no group. "idle buffers" has the tensors with a
momentum buffer that the options do not show, or that has not started. An import has "by_name" in
place of "groups".
"""

import json
import zlib
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, repeat
from typing import Any

from torch import Tensor

from .._errors import UsageError, warn
from .._tensors.param_registry import Groups

MAX_USER_STATE = 8 << 20
_HEADING = b"farstep 1\n"
_NOT_OPTIONS = ("params", "param_names")
# Beside a group's options: a checksum of its tensors' names.
MEMBERS = "members checksum"
# And the names of those that could not be saved.
LEFT_OUT = "options left out"


@dataclass
class RankState:
    groups: Groups = field(default_factory=list)
    user_state: bytes = b""
    # An import's groups, each with its "names". The new optimizer's may be other ones.
    by_name: Groups = field(default_factory=list)
    # The job's tensors that had been taken out of the optimizer, by their names on the servers.
    removed: list[str] = field(default_factory=list)
    # By those names too. See `momentum.idle_buffers`.
    idle_buffers: dict[str, int] = field(default_factory=dict)

    def encode(self) -> bytes:
        kept: dict[str, Any] = {
            "groups": [_options(group) | _members(group) for group in self.groups]
        }
        if self.by_name:
            kept["by_name"] = [_options(group) for group in self.by_name]
        if self.removed:
            kept["removed"] = self.removed
        if self.idle_buffers:
            kept["idle buffers"] = self.idle_buffers
        line = json.dumps(kept, skipkeys=True)
        return b"".join((_HEADING, line.encode(), b"\n", self.user_state))

    @classmethod
    def decode(cls, data: bytes) -> "RankState":
        if not data.startswith(_HEADING):
            return cls(user_state=data)  # A C++ trainer's.
        _, line, user_state = data.split(b"\n", 2)
        kept = json.loads(line)
        by_name, removed = kept.get("by_name", []), kept.get("removed", [])
        return cls(kept["groups"], user_state, by_name, removed, kept.get("idle buffers", {}))

    def options_of(self, groups: Groups) -> Groups:
        """For each group, the saved one with the same tensors, or else that in the same place."""
        checksums = [_members(group).get(MEMBERS) for group in groups]
        by_members = {s[MEMBERS]: s for s in reversed(self.groups) if MEMBERS in s}
        present, found = set(checksums), []
        for index, checksum in enumerate(checksums):
            in_place = self.groups[index] if index < len(self.groups) else {}
            taken = in_place.get(MEMBERS, -1) in present
            found.append(by_members.get(checksum, {} if taken else in_place))
        return found

    def restore_options(self, groups: Groups, first: int = 0) -> None:
        """Gives the optimizer's groups, from the `first`, the options that their tensors had."""
        options = self.options_of(groups)
        for index, group in enumerate(groups[first:], first):
            saved = with_own_moments(options[index], group)
            for key, value in saved.items():
                if key not in (MEMBERS, LEFT_OUT):
                    group[key] = _like(group.get(key), value)
            if lost := set(saved.get(LEFT_OUT, ())).difference(map(str, group)):
                warn(
                    f"group {index} had the options {sorted(lost)}, which are not plain data and "
                    "were not saved; set them before resuming, or keep them in user_state"
                )
            self._restore_imported(group, index)

    def _restore_imported(self, group: dict[str, Any], index: int) -> None:
        names = set(group.get("param_names", ()))
        former = [saved for saved in self.by_name if not names.isdisjoint(saved["names"])]
        for key in sorted({key for saved in former for key in saved} - {"names"}):
            values = [saved.get(key) for saved in former]
            if values.count(values[0]) == len(values):
                group[key] = _like(group.get(key), values[0])
            else:
                warn(
                    f"the tensors of group {index} had {key} {values} in the imported checkpoint, "
                    f"and now all have {group.get(key)}; group them as DeepSpeed did to keep those"
                )


def with_own_moments(saved: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A saved group's options, but for the format of the moments, which is the script's choice."""
    options = {k: v for k, v in saved.items() if k != "moments" or not isinstance(v, str)}
    return options | ({"moments": own["moments"]} if isinstance(own.get("moments"), str) else {})


def check_user_state(value: object) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise UsageError(f"user_state must be bytes, not {type(value).__name__}")
    data = bytes(value)
    if len(data) > MAX_USER_STATE:
        raise UsageError(f"user_state may have {MAX_USER_STATE:,} bytes, not {len(data):,}")
    return data


def _members(group: dict[str, Any]) -> dict[str, int]:
    checksum = members_checksum(tuple(group.get("param_names", ())))
    return {} if checksum is None else {MEMBERS: checksum}


@lru_cache(maxsize=4096)  # Every step asks, and groups seldom change.
def members_checksum(names: tuple[object, ...]) -> int | None:
    """None for a group without names."""
    joined = "\0".join(sorted(map(str, names)))
    return zlib.crc32(joined.encode(errors="replace")) if names else None


def _options(group: dict[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, value in group.items():
        if key not in _NOT_OPTIONS:
            try:
                options |= _plain({key: value})
            except TypeError:
                options.setdefault(LEFT_OUT, []).append(str(key))
    return options


def _plain(value: Any) -> Any:
    """A TypeError for what JSON cannot hold, which is then left as the new trainer sets it."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {key: _plain(item) for key, item in value.items()}
    if hasattr(value, "item") and all(size == 1 for size in getattr(value, "shape", (0,))):
        return _plain(value.item())
    raise TypeError(type(value).__name__)


def _like(current: Any, value: Any) -> Any:
    """The saved value, in the form that the trainer uses for it."""
    if isinstance(current, Tensor) and isinstance(value, int | float):
        # A new one, since groups may share the tensor that they were given.
        return current.new_full(current.shape, value)
    if isinstance(current, tuple | list) and isinstance(value, list):
        items = map(_like, chain(current, repeat(None)), value)
        return tuple(items) if isinstance(current, tuple) else list(items)
    if isinstance(current, dict) and isinstance(value, dict):
        return {key: _like(current.get(key), item) for key, item in value.items()}
    return value
