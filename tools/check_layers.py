"""Checks that folders depend one way: each may use itself and the folders listed before it."""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = "client/python/farstep"

COMMON = ["include", "common/base", "common/protocol", "common/net"]
SHARED = [*COMMON, "kernels", "checkpoint"]
SERVER = ["server/host", "server/spill", "server/store", "server/job", "server"]
CLIENT = [
    "client/base",
    "client/device",
    "client/transport",
    "client/cluster",
    "client/transfer",
    "client/coordination",
    "client/lifecycle",
    "client/reading",
    "client",
]
# These names cannot move, since the binding or stored pickles refer to them.
FIXED_MODULES = ["_errors", "_native", "_settings", "_credentials", "_gates"]
MODULES = [
    *FIXED_MODULES,
    "_compat",
    "_tensors",
    "_job",
    "_loading",
    "_optim",
    "_overlap",
    "_streaming",
    "_deepspeed",
    "_frameworks",
]
INTEGRATIONS = ["accelerate", "lightning", "transformers"]


def in_order(layers: list[str], base: list[str]) -> dict[str, list[str]]:
    return {layer: [*base, *layers[:index]] for index, layer in enumerate(layers)}


MAY_INCLUDE = {
    **in_order(COMMON, []),
    "kernels": ["include"],
    "common/protocol": ["include", "kernels", "common/base"],
    "checkpoint": [*COMMON, "kernels"],
    **in_order(SERVER, SHARED),
    **in_order(CLIENT, SHARED),
    # These three know nothing of the rest of the server or the client.
    "server/transport": SHARED,
    "client/device": SHARED,
    "client/transport": SHARED,
    "client/python": [*SHARED, *CLIENT, *SERVER, "server/transport"],
    "cli": [*SHARED, *CLIENT, *SERVER, "server/transport"],
}
MAY_IMPORT = {
    **in_order(MODULES, []),
    "_zero": [*FIXED_MODULES, "_job"],
    "_export": [*MODULES, "_zero"],
    "_reading": [*MODULES, "_export"],
    "engines": [*MODULES, "_reading"],
    "_moved": MODULES,
    **dict.fromkeys(INTEGRATIONS, MODULES),
    "_run": [*MODULES, *INTEGRATIONS],
    "run": [*MODULES, "_run"],
    "__init__": [*MODULES, "_reading", "_moved"],
}


def folder_of(path: Path) -> str | None:
    """The innermost folder that has a rule. A new one within `client` or `server` needs its own."""
    folder = next((str(parent) for parent in path.parents if str(parent) in MAY_INCLUDE), None)
    return None if folder in ("client", "server") and folder != str(path.parent) else folder


def includes_of(path: Path) -> Iterator[tuple[int, str | None]]:
    for number, line in enumerate(path.read_text().splitlines(), start=1):
        if (match := re.match(r'#include "(.+)"', line)) and (ROOT / match[1]).exists():
            yield number, folder_of(Path(match[1]))


def imports_of(path: Path) -> Iterator[tuple[int, str]]:
    """The top-level modules of the package that a file imports."""
    folders = path.parent.relative_to(ROOT / PACKAGE).parts
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = folders[: len(folders) + 1 - node.level]
            for alias in node.names:
                yield node.lineno, [*base, *(node.module or alias.name).split(".")][0]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = (
                [node.module] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
            )
            if any(str(name).partition(".")[0] == "farstep" for name in names):
                yield node.lineno, "__init__"


def findings() -> Iterator[str]:
    tops = sorted({folder.partition("/")[0] for folder in MAY_INCLUDE})
    for path in sorted(path for top in tops for path in (ROOT / top).rglob("*")):
        name = path.relative_to(ROOT)
        uses: Iterator[tuple[int, str | None]]
        if path.suffix in (".h", ".cc", ".cu"):
            layer, rules, uses = folder_of(name), MAY_INCLUDE, includes_of(path)
        elif path.suffix == ".py":
            layer = name.relative_to(PACKAGE).parts[0].removesuffix(".py")
            rules, uses = MAY_IMPORT, imports_of(path)
        else:
            continue
        if layer not in rules:
            yield f"{name}: this is in no folder that {Path(__file__).name} lists"
            continue
        for line, used in uses:
            if used != layer and used not in rules[layer]:
                yield f"{name}:{line}: {layer} may not use {used}"


if __name__ == "__main__":
    sys.exit("\n".join(findings()) or None)
