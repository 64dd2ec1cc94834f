"""The frameworks' versions that Farstep supports. It imports none of them."""

import re
import sys
from importlib import metadata
from typing import NamedTuple

from .._errors import UsageError


class Supported(NamedTuple):
    title: str
    tested: tuple[str, ...]  # As requirements*.txt pin them. The first is the oldest supported.
    below: int | None  # The first major version that is not.

    @property
    def range(self) -> str:
        return f">={self.tested[0]}" + (f",<{self.below}" if self.below else "")


# By package. pyproject.toml has the same ranges.
SUPPORTED = {
    "torch": Supported("PyTorch", ("2.8", "2.11", "2.16"), None),
    "transformers": Supported("Transformers", ("5.6", "5.17", "5.27"), 6),
    "accelerate": Supported("Accelerate", ("1.11", "1.15", "1.16"), 2),
    "lightning": Supported("Lightning", ("2.6",), 3),
    "pytorch_lightning": Supported("PyTorch Lightning", ("2.6",), 3),
}


def unsupported_version(package: str) -> str | None:
    """None also if the package is not installed, which importing it will say."""
    try:
        version = getattr(sys.modules.get(package), "__version__", "") or metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
    _, tested, below = SUPPORTED[package]
    found = _release(version)
    return version if found < _release(tested[0]) or (below and found >= [below]) else None


def check_versions(*packages: str) -> None:
    """Call it before importing them, since a version outside the range may lack any name."""
    found = {name: version for name in packages if (version := unsupported_version(name))}
    if found:
        present = " or ".join(f"{SUPPORTED[name].title} {each}" for name, each in found.items())
        wanted = " ".join(f'"{name}{SUPPORTED[name].range}"' for name in found)
        raise UsageError(f"Farstep does not work with {present}; run `pip install {wanted}`")


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
