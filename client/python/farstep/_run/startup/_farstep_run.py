"""Sets up each Python under `farstep run`, and runs the script in the first one.

Most of these processes never train, so this imports neither Farstep nor PyTorch until a framework
is imported.
"""

import atexit
import copy
import importlib
import json
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

# By module, the function of farstep._run.takeover that gets it as soon as it has been imported.
HOOKS = {
    "accelerate.accelerator": "accelerator",
    "axolotl.utils.trainer": "axolotl",
    "lightning.pytorch.trainer.trainer": "lightning_trainer",
    "pytorch_lightning.trainer.trainer": "lightning_trainer",
    "transformers.trainer": "trainer",
    "transformers.training_args": "training_arguments",
}
_NOTHING = """\
farstep run: the script has ended, and nothing was taken over. No Trainer, Accelerator or Lightning
Trainer began to train, in its process or in one that inherited its environment. For a loop of plain
PyTorch, use farstep.AdamW in the script, and start it without `farstep run`."""

_exits_with_error = False


class _ImportWatcher:
    """Has the other finders find a module, and adds its hook to the loading."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in HOOKS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            loader: Any = copy.copy(spec.loader)
            execute = spec.loader.exec_module

            def execute_and_take_over(module: ModuleType) -> None:
                execute(module)
                _take_over(module)

            loader.exec_module, spec.loader = execute_and_take_over, loader
        return spec


def _take_over(module: ModuleType) -> None:
    if find_spec("farstep"):
        getattr(importlib.import_module("farstep._run.takeover"), HOOKS[module.__name__])(module)
    else:
        print(
            f"farstep run: {module.__name__} is not taken over in {sys.executable}, which has no "
            "Farstep",
            file=sys.stderr,
        )


def start() -> None:
    here = str(Path(__file__).parent)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    if settings := json.loads(os.environ.get("FARSTEP_RUN", "{}")):
        sys.meta_path.insert(0, _ImportWatcher())
        # Also after the script has replaced itself with a launcher, as Axolotl does.
        if settings["pid"] == os.getpid():
            atexit.register(_check_takeover, settings["pid"], Path(settings["marker"]))
        for name in HOOKS.keys() & sys.modules.keys():  # By a .pth file.
            _take_over(sys.modules[name])
    _run_hidden_sitecustomize()


def _run_hidden_sitecustomize() -> None:
    ours = sys.modules.pop("sitecustomize")
    try:
        if find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", ours)  # Its import, still under way, looks for it.


def _check_takeover(pid: int, marker: Path) -> None:
    if os.getpid() != pid or not marker.exists():
        return
    marker.unlink(missing_ok=True)
    if not _exits_with_error and not hasattr(sys, "last_value"):
        import ctypes

        print(_NOTHING, file=sys.stderr)
        # Python has settled its status. Unlike os._exit, this lets it flush the script's files.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(1), None)


def main() -> None:
    """Runs SCRIPT or -m MODULE as Python would. It is here only to see the status of the exit."""
    global _exits_with_error  # noqa: PLW0603
    del sys.argv[0]
    try:
        if sys.argv[0] == "-m":
            _search_first(Path.cwd())
            _run_module(sys.argv.pop(1), alter_argv=True)
        elif pkgutil.get_importer(sys.argv[0]):  # A folder or a zip file.
            _search_first(Path(sys.argv[0]).absolute())
            _run_module("__main__", alter_argv=False)
        else:
            _run_file(Path(sys.argv[0]).absolute())
    except SystemExit as stop:
        _exits_with_error = stop.code not in (None, 0)
        raise


def _search_first(folder: Path) -> None:
    if sys.path[0] == "":  # Which -c has put there, unless Python's -P forbids it.
        sys.path[0] = str(folder)


def _run_module(name: str, alter_argv: bool) -> None:
    """Unlike `runpy.run_module`, this leaves the module as __main__ until the process ends."""
    runpy._run_module_as_main(name, alter_argv)  # type: ignore[attr-defined]


def _run_file(path: Path) -> None:
    _search_first(path.resolve().parent)
    names = vars(sys.modules["__main__"])
    loader = SourceFileLoader("__main__", str(path))
    names.update(__file__=str(path), __cached__=None, __loader__=loader)
    exec(compile(path.read_bytes(), str(path), "exec"), names)
