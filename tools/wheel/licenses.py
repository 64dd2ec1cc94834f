"""Gathers the licences of other projects' code in the wheel."""

import importlib.metadata
import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

# Their headers are compiled in, and they have no library in the wheel.
HEADERS = ("cli11", "nlohmann_json", "ucx")
INTRODUCTION = """\
Farstep's wheel carries the code of these projects. Each one's licence is in the folder of its name.
The libraries, in farstep.libs, are conda-forge's builds, with file names, symbol names and built-in
paths changed by Farstep's tools/wheel/repair.py. Each conda package holds its recipe, which names
the sources.

"""


@dataclass(frozen=True)
class CondaPackage:
    name: str
    release: str  # The version and the build.
    license: str
    files: frozenset[Path]
    unpacked: Path  # In micromamba's cache.


def conda_packages(conda: Path) -> list[CondaPackage]:
    records = (json.loads(path.read_text()) for path in conda.glob("conda-meta/*.json"))
    return [
        CondaPackage(
            name=record["name"],
            release=f"{record['version']} {record['build']}",
            license=record["license"],
            files=frozenset(conda / name for name in record["files"]),
            unpacked=Path(record["extracted_package_dir"]),
        )
        for record in records
    ]


def write_licenses(
    folder: Path, carried: set[CondaPackage], installed: Iterable[CondaPackage]
) -> None:
    by_name = {package.name: package for package in installed}
    lines = []
    for package in carried | {by_name[name] for name in HEADERS}:
        target = folder / package.name
        if "GCC-exception" in package.license:
            # These come with the text of the exception alone, and not that of the GPL.
            (exception,) = package.unpacked.glob("share/licenses/*")
            shutil.copytree(exception, target)
            shutil.copy(by_name["ld_impl_linux-64"].unpacked / "info/licenses/COPYING3", target)
        else:
            shutil.copytree(package.unpacked / "info/licenses", target)
        lines.append(f"{package.name} {package.release}: {package.license}\n")

    nanobind = importlib.metadata.distribution("nanobind")
    files = {file.name: Path(file.locate()) for file in nanobind.files or ()}
    # nanobind includes robin_map, whose licence is the first comment of its header.
    for name, release, text in (
        ("nanobind", f"{nanobind.version}: BSD-3-Clause", files["LICENSE"].read_text()),
        ("robin_map", "as in nanobind: MIT", files["robin_map.h"].read_text().partition("#")[0]),
    ):
        (folder / name).mkdir()
        (folder / name / "LICENSE").write_text(text)
        lines.append(f"{name} {release}\n")
    (folder / "README").write_text(INTRODUCTION + "".join(sorted(lines)))
