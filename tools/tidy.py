"""Runs clang-tidy on the project's C++, skipping each file that has passed with the same inputs.

The inputs are the file, all that it includes, its flags, the configuration and clang-tidy's
version. Sources that are compiled as one unit are checked as one. Ninja knows what each
unit includes, so the build must be up to date.
"""

import argparse
import functools
import hashlib
import json
import shlex
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIDY = [
    "clang-tidy",
    "--quiet",
    f"--config-file={ROOT / '.clang-tidy'}",
    "--extra-arg=-Wthread-safety",
    # The flags were written for GCC.
    "--extra-arg=-Wno-unknown-warning-option",
]


@dataclass
class Source:
    """How one file is compiled, by one target or several."""

    commands: list[str] = field(default_factory=list)
    inputs: set[Path] = field(default_factory=set)


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def read_inputs(build: Path) -> dict[str, list[str]]:
    """Maps each object file that has been built to the files that the compiler read."""
    # The Ninja that wrote the log, since another version may discard it.
    settings = (build / "CMakeCache.txt").read_text().splitlines()
    ninja = next(s.partition("=")[2] for s in settings if s.startswith("CMAKE_MAKE_PROGRAM:"))
    inputs = {}
    for record in output_of(ninja, "-C", build, "-t", "deps").strip().split("\n\n"):
        heading, *files = record.split("\n")
        if heading.endswith("(VALID)"):
            inputs[heading.partition(": #deps")[0]] = [file.strip() for file in files]
    return inputs


def read_sources(build: Path) -> dict[Path, Source]:
    inputs = read_inputs(build)
    resolve = functools.cache(lambda file: (build / file).resolve())
    sources: dict[Path, Source] = defaultdict(Source)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        path = resolve(entry["file"])
        unit = path.parent.name == "Unity"
        if not unit and (path.suffix != ".cc" or not is_ours(path, build)):
            continue
        words = shlex.split(entry["command"])
        target = words[words.index("-o") + 1]
        if target not in inputs:
            sys.exit(f"{target} has not been built; run ./dev build")
        sources[path].commands.append(entry["command"])
        sources[path].inputs.update(map(resolve, inputs[target]))
        if unit:  # CMake's file only lists the sources, by paths that differ between checkouts.
            sources[path].inputs.discard(path)
    if not sources:
        sys.exit(f"{build} compiles none of the files under {ROOT}")
    return sources


def is_ours(path: Path, build: Path) -> bool:
    return path.is_relative_to(ROOT) and not any(map(path.is_relative_to, [build, ROOT / ".venv"]))


@functools.cache
def describe(path: Path) -> str:
    return f"{path} {hashlib.sha256(path.read_bytes()).hexdigest()}"


def cache_key(source: Source, version: str) -> str:
    """Leaves out where the checkout is, so that all checkouts share their results."""
    files = [*source.inputs, ROOT / ".clang-tidy"]
    lines = [version, shlex.join(TIDY), *source.commands, *map(describe, files)]
    text = "\n".join(sorted(line.replace(str(ROOT), ".") for line in lines))
    return hashlib.sha256(text.encode()).hexdigest()


def check(path: Path, build: Path, marker: Path) -> tuple[bool, str]:
    """Whether the file passed, and what to print."""
    start = time.monotonic()
    result = subprocess.run([*TIDY, "-p", build, path], check=False, capture_output=True, text=True)
    report = f"{path.relative_to(ROOT)} ({time.monotonic() - start:.0f} s)"
    if result.returncode != 0:
        return False, f"{report}\n{result.stdout}{result.stderr}"
    marker.touch()
    return True, report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="CMake's build folder")
    parser.add_argument("--cache", type=Path, required=True, help="where passes are recorded")
    parser.add_argument("--jobs", type=int, default=1, help="files to check at once")
    parser.add_argument("files", type=Path, nargs="*", help="check only what reads these")
    args = parser.parse_args()

    build = args.build.resolve()
    sources = read_sources(build)
    chosen = {file.resolve() for file in args.files}
    paths = [path for path, source in sources.items() if not chosen or chosen & source.inputs]
    if unknown := chosen.difference(*(sources[path].inputs for path in paths)):
        parser.error(f"{build} does not compile {', '.join(map(str, unknown))}")
    # The rest of the text names the host's CPU, which changes no result.
    version = next(s for s in output_of(TIDY[0], "--version").splitlines() if "version" in s)
    args.cache.mkdir(parents=True, exist_ok=True)
    markers = {path: args.cache / cache_key(sources[path], version) for path in paths}
    pending = [path for path in paths if not markers[path].exists()]
    # The slowest first, so that no core idles at the end.
    pending.sort(key=lambda path: len(sources[path].inputs), reverse=True)

    failures = 0
    pool = ThreadPoolExecutor(args.jobs)
    try:
        runs = [pool.submit(check, path, build, markers[path]) for path in pending]
        for done, run in enumerate(as_completed(runs), start=1):
            passed, report = run.result()
            failures += not passed
            print(f"[{done}/{len(pending)}] {report}", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    print(f"{len(paths)} files: {len(paths) - len(pending)} unchanged, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
