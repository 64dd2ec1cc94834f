"""What every benchmark shares: its result rows and the way it takes a measurement."""

import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

_BUILD = Path(__file__).resolve().parents[1] / "build"


@dataclass
class Row:
    """One line of the results table."""

    measure: str
    value: float
    unit: str
    target: str
    met: bool
    detail: str


def interleave(cases: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Returns the median of the seconds that each case reports, after one warm-up round.

    The cases take turns, so that a noisy neighbour or a change of clock speed hits them alike.
    """
    for case in cases.values():
        case()
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds):
        for name, case in cases.items():
            seconds[name].append(case())
    return {name: statistics.median(samples) for name, samples in seconds.items()}


def built(name: str) -> Path:
    """A benchmark's library or program, in $FARSTEP_BUILD or else in build/."""
    return Path(os.environ.get("FARSTEP_BUILD") or _BUILD, "bench", name)


@contextmanager
def disk_folder() -> Iterator[Path]:
    """A scratch folder in build/, since the system's own may be in memory."""
    with tempfile.TemporaryDirectory(dir=_BUILD) as folder:
        yield Path(folder)
