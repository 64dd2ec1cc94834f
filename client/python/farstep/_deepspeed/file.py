"""Reads a config as DeepSpeed does, which allows comments and loose commas, into dotted keys."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import hjson

from .._errors import UsageError
from .keys import SWITCHES

Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]

_MAX_BYTES = 1 << 20


class File:
    """`values` has each leaf under a key such as "fp16.enabled"."""

    def __init__(self, source: Source) -> None:
        self.name, self._lines = "the DeepSpeed config", [""]
        try:
            tree = source if isinstance(source, Mapping) else self._parse(source)
            self.values = dict(_leaves(tree, ""))
        except RecursionError:
            raise UsageError(f"{self.name} is nested too deeply") from None

    def where(self, key: str) -> str:
        """The key, with its line if it is from a file."""
        line = 0
        for part in key.split("."):
            found = [number for number in self._lines_with(part) if number >= line]
            if not found:
                return key
            line = found[0]
        return f"{key} (line {line})"

    def _lines_with(self, name: str) -> list[int]:
        key = re.compile(rf"""(^|[\s"'{{,]){re.escape(name)}["']?\s*:""")
        return [number for number, text in enumerate(self._lines, 1) if key.search(text)]

    def _parse(self, source: object) -> Mapping[str, Any]:
        if not isinstance(source, str | os.PathLike):
            raise UsageError(f"a DeepSpeed config is a path or a dict, not {source!r}")
        inline = isinstance(source, str) and source.lstrip().startswith("{")
        text = str(source) if inline else self._read(Path(source).expanduser())
        self._lines = text.split("\n")
        for number, line in enumerate(self._lines, 1):
            if line.startswith("```"):
                raise UsageError(f"{self.name}, line {number}: remove this fence of Markdown's")
            # Hjson would take these for parts of a key or of a text without quotes.
            odd = re.search("[\u00a0\u200b\u2018\u2019\u201c\u201d\u2212\ufeff\0]", line)
            if odd and not re.search('#|//|/\\*|:\\s*"[^"]*$', line[: odd.start()]):
                raise UsageError(
                    f"{self.name}, line {number}: the character U+{ord(odd[0]):04X} is not a plain "
                    "space, quote or minus; type it again in a code editor"
                )
        try:
            tree = hjson.loads(text, object_pairs_hook=self._without_repeats)
        except hjson.HjsonDecodeError as error:
            raise UsageError(f"{self.name}, line {error.lineno}: {error.msg}") from None
        except (IndexError, OverflowError):  # How it fails on an open comment, and on 1e999.
            raise UsageError(f"{self.name} is cut short, or has an infinite number") from None
        if not isinstance(tree, Mapping) or not tree:
            raise UsageError(f"{self.name} is empty, or is not a JSON object")
        return tree

    def _read(self, path: Path) -> str:
        self.name = str(path)
        try:
            with path.open("rb") as file:
                data = file.read(_MAX_BYTES + 1)
        except OSError as error:
            raise UsageError(f"cannot read the DeepSpeed config {path}: {error.strerror}") from None
        if len(data) > _MAX_BYTES:
            raise UsageError(f"{path} has over {_MAX_BYTES:,} bytes, so is no DeepSpeed config")
        # Any other encoding differs only in comments and paths.
        return re.sub("\r\n?", "\n", data.decode(json.detect_encoding(data), "replace"))

    def _without_repeats(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                lines = ", ".join(map(str, self._lines_with(key)))
                raise UsageError(f"{self.name} has {key!r} twice in one block; see line {lines}")
        return dict(pairs)


def _leaves(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping) and (value or f"{prefix}{key}" not in SWITCHES):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
