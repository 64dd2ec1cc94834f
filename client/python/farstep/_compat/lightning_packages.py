"""Lightning comes as two packages, with the same code and classes that are unrelated.

Farstep's classes derive from those of one, `FIRST`. Importing this module imports and checks that.
A Trainer of the other package gets subclasses that put its classes in front.
"""

import sys
from functools import cache
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

from .features import require
from .interpreter import subclass_like
from .versions import check_versions, unsupported_version

# By package, where its Trainer's classes are, and those that it shares with Fabric.
_MODULES = {
    "lightning": ("lightning.pytorch", "lightning.fabric"),
    "pytorch_lightning": ("pytorch_lightning", "lightning_fabric"),
}
_FEATURES = {
    "lightning": "FarstepStrategy",
    "pytorch_lightning": "FarstepStrategy in pytorch_lightning",
}


def find(package: str, name: str) -> Any:
    """`name` is such as "strategies:DDPStrategy"."""
    return resolve_name(f"{_MODULES[package][0]}.{name}")


def package_of(kind: type) -> str:
    """That of the nearest base that is Lightning's."""
    return next(filter(None, map(_defining_package, kind.__mro__)), FIRST)


def is_callback(callback: object, name: str) -> bool:
    """Whether it is of that class of Lightning's, in its own package."""
    return isinstance(callback, find(package_of(type(callback)), f"callbacks:{name}"))


def pass_for_strategy(kind: type) -> None:
    """Has the Trainer of each package that is in use accept the class."""
    for package in _MODULES.keys() & sys.modules.keys() - {FIRST}:
        find(package, "strategies:Strategy").register(kind)


@cache
def fitted(kind: type, package: str) -> type:
    """`kind`, or a subclass in which `super()` leads to that package's classes."""
    present = package_of(kind)
    if present == package:
        return kind
    _check(package)
    bases = [base for base in kind.__mro__ if _defining_package(base)]
    modules = list(zip(_MODULES[present], _MODULES[package], strict=True))
    twins = [
        resolve_name(f"{base.__module__.replace(old, new, 1)}:{base.__name__}")
        for base in bases
        for old, new in modules
        if base.__module__.startswith(old)
    ]

    def reduce(self: object, protocol: int) -> tuple[Any, ...]:
        """Lightning pickles its strategy to spawn processes, where this class has no name."""
        return _blank, (kind, package), *object.__reduce_ex__(self, protocol)[2:]

    return subclass_like(kind, (kind, *twins, bases[0]), {"__reduce_ex__": reduce})


def _blank(kind: type, package: str) -> object:
    return object.__new__(fitted(kind, package))


def _defining_package(kind: type) -> str | None:
    top = kind.__module__.partition(".")[0].replace("lightning_fabric", "pytorch_lightning")
    return top if top in _MODULES else None


def _check(package: str) -> None:
    check_versions(package)
    require(_FEATURES[package])


def _choose() -> str:
    """An outdated package that the script does not use is no reason to refuse the other."""
    installed = [package for package in _MODULES if find_spec(package)]
    if not installed:
        raise ModuleNotFoundError(
            "farstep.lightning needs Lightning; run `pip install lightning`", name="lightning"
        )
    return min(installed, key=lambda p: (bool(unsupported_version(p)), p not in sys.modules))


FIRST = _choose()
_check(FIRST)
