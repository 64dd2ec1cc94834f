"""Farstep's subclasses against their bases, whose private methods may change in any release."""

import importlib
import inspect
import pkgutil
import re
from functools import cache

import pytest

import farstep
from farstep._compat.overrides import OVERRIDES

LISTED = [(base, name) for base, methods in OVERRIDES.items() for name in methods]


def is_ours(kind):
    return kind.__module__.partition(".")[0] == "farstep"


@cache
def our_classes():
    names = (each.name for each in pkgutil.walk_packages(farstep.__path__, "farstep."))
    modules = (importlib.import_module(name) for name in names if not name.endswith("__main__"))
    values = (value for module in modules for value in vars(module).values())
    return {value for value in values if inspect.isclass(value) and is_ours(value)}


@cache
def private_names(kind):
    """The class's own methods, and the attributes that its source assigns to instances."""
    try:
        source = inspect.getsource(kind)
    except (OSError, TypeError):  # It is built in, or made at run time.
        source = ""
    names = {*vars(kind), *re.findall(r"self\.(\w+)(?=[^()\n]* = )", source)}
    return {name for name in names if re.match(r"_[a-z]", name)} - {"_abc_impl"}


@pytest.mark.parametrize(("base", "name"), LISTED)
def test_an_overridden_method_has_its_signature_and_the_override_takes_its_calls(base, name):
    kind = pkgutil.resolve_name(base)
    parameters = inspect.signature(getattr(kind, name)).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters]
    assert ", ".join(map(str, bare)) == OVERRIDES[base][name]

    (ours,) = (each for each in our_classes() if issubclass(each, kind) and name in vars(each))
    override = inspect.signature(vars(ours)[name])
    names = [each.name for each in bare if each.kind is each.POSITIONAL_OR_KEYWORD]
    override.bind(*names)
    override.bind(**dict.fromkeys(names))


def test_no_other_private_name_of_a_subclass_is_also_its_bases():
    """The lint cannot see this, since it does not read the frameworks."""
    shared = {
        name
        for kind in our_classes()
        for base in kind.__mro__
        # These two write their own names into each subclass.
        if not is_ours(base) and base.__module__ not in ("enum", "typing")
        for name in private_names(kind) & private_names(base)
    }
    assert shared == {name for _, name in LISTED}
