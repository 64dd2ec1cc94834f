"""Keeps other projects' private names, class swaps and stack walks within farstep/_compat.

It reads the sources and imports nothing. A private name is taken for Farstep's own if the package
defines it, and `_compat` does not use it on another project's objects.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent / "client/python/farstep"
COMPAT = PACKAGE / "_compat"

# By file and top-level name. None of these files may import `_compat`.
EXEMPT = {
    ("_errors.py", "warn"),  # It walks the stack to blame the user's line.
    ("_zero/pickles.py", "_UNDERSTOOD"),  # Names in torch.save's files, which are never looked up.
    ("_run/startup/_farstep_run.py", "_run_module"),  # The function that `python -m` calls.
}
# The standard library documents these, in spite of the underscore.
DOCUMENTED = {"_asdict", "_exit", "_field_defaults", "_fields", "_make", "_replace"}
# Bases that give a class no private names to use or to override.
PLAIN_BASES = {"Exception", "Generic", "NamedTuple", "Protocol", "TypedDict", "int", "object"}
STACK_WALKS = {
    *("_current_frames", "_getframe", "currentframe", "extract_stack", "getouterframes"),
    *("walk_stack", "f_back", "f_locals", "gi_frame", "tb_frame", "inspect.stack"),
}


def is_private(name: str) -> bool:
    """Two underscores make a name Python's, or one class's alone. "_farstep" marks it as ours."""
    return bool(re.match(r"_(?!farstep)[A-Za-z]", name)) and name not in DOCUMENTED


def is_on_self(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls")


def is_on_super(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) == "super()"


def names_in(node: ast.AST) -> list[str]:
    """What the node itself names outside its file: attributes, keywords and absolute imports."""
    match node:
        case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
            return [name]
        case ast.Constant(value=str(text)) if re.fullmatch(r"[\w.:]+", text):
            return [] if text.startswith("farstep.") else re.split("[.:]", text)
        case ast.Import():
            return [part for alias in node.names for part in alias.name.split(".")]
        case ast.ImportFrom(module=str(module), level=0):
            return [*module.split("."), *(alias.name for alias in node.names)]
    return []


def defined_by(body: list[ast.stmt]) -> set[str]:
    names = set()
    for statement in body:
        match statement:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.Assign(targets=[ast.Name(id=name)]):
                names.add(name)
            case ast.AnnAssign(target=ast.Name(id=name)):
                names.add(name)
    return names


def members_of(kind: ast.ClassDef) -> set[str]:
    attributes = (node for node in ast.walk(kind) if isinstance(node, ast.Attribute))
    stored = {a.attr for a in attributes if is_on_self(a) and isinstance(a.ctx, ast.Store)}
    return stored | defined_by(kind.body)


def swaps_class(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr == "__class__" and isinstance(node.ctx, ast.Store)
    return isinstance(node, ast.Constant) and node.value == "__class__"


def walks_stack(node: ast.AST) -> bool:
    if isinstance(node, ast.ImportFrom):
        return any({a.name, f"{node.module}.{a.name}"} & STACK_WALKS for a in node.names)
    return isinstance(node, ast.Attribute) and bool({node.attr, ast.unparse(node)} & STACK_WALKS)


class Checker:
    def __init__(self) -> None:
        trees = {path: ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}
        self.trees = {path: tree for path, tree in trees.items() if COMPAT not in path.parents}
        nodes = [node for tree in self.trees.values() for node in ast.walk(tree)]
        self.classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
        self.read = {
            node.attr
            for node in nodes
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)
        }

        table = trees[COMPAT / "overrides.py"].body[-1]
        assert isinstance(table, ast.Assign)
        self.overrides = {name for each in ast.literal_eval(table.value).values() for name in each}
        self.foreign = {
            name
            for path in trees.keys() - self.trees.keys()
            for node in ast.walk(trees[path])
            for name in names_in(node)
            if not is_on_self(node)
        }
        self.own = {name for kind in self.classes for name in members_of(kind)} - self.foreign

    def findings(self) -> Iterator[str]:
        for path, tree in self.trees.items():
            name = path.relative_to(PACKAGE).as_posix()
            for statement in tree.body:
                if not any((name, each) in EXEMPT for each in defined_by([statement])):
                    for line, finding in self._check(statement, defined_by(tree.body), None):
                        yield f"{name}:{line}: {finding}"

    def _check(
        self, node: ast.AST, top_level: set[str], kind: ast.ClassDef | None
    ) -> Iterator[tuple[int, str]]:
        """`kind` is the innermost class around the node."""
        line = getattr(node, "lineno", 0)
        if swaps_class(node):
            yield line, "swap a class with _compat.interpreter.set_class"
        elif walks_stack(node):
            yield line, "walk the stack in _compat"
        else:
            for name in filter(is_private, names_in(node)):
                if not self._may_use(name, node, top_level, kind):
                    yield line, f"{name} is not Farstep's; use it through a function in _compat"
        if isinstance(node, ast.ClassDef):
            kind = node
            yield from self._unlisted_overrides(node)
        for child in ast.iter_child_nodes(node):
            yield from self._check(child, top_level, kind)

    def _may_use(
        self, name: str, node: ast.AST, top_level: set[str], kind: ast.ClassDef | None
    ) -> bool:
        if isinstance(node, ast.Import | ast.ImportFrom):
            return False
        if isinstance(node, ast.Constant):  # Also a TypeVar's name, or a forward reference.
            return name in self.own or name in top_level - self.foreign
        if kind and is_on_super(node):
            return name in self.overrides or (name in self.own and name in self._inherited(kind))
        if not kind or not is_on_self(node):
            return name in self.own
        if not self._has_foreign_base(kind):
            return True
        # What the package never reads is set for the base class to read.
        return name in self.own & self.read and name in members_of(kind) | self._inherited(kind)

    def _unlisted_overrides(self, kind: ast.ClassDef) -> Iterator[tuple[int, str]]:
        """A private member that the package never uses is there for the base class to use."""
        for statement in kind.body if self._has_foreign_base(kind) else ():
            for name in filter(is_private, defined_by([statement]) - self.overrides):
                if name not in self.own & self.read:
                    yield statement.lineno, f"list the override of {name} in _compat/overrides.py"

    def _own_bases(self, kind: ast.ClassDef) -> list[ast.ClassDef]:
        names = set(map(ast.unparse, kind.bases)) - {kind.name}
        return [each for each in self.classes if each.name in names]

    def _inherited(self, kind: ast.ClassDef) -> set[str]:
        bases = self._own_bases(kind)
        return {name for base in bases for name in members_of(base) | self._inherited(base)}

    def _has_foreign_base(self, kind: ast.ClassDef) -> bool:
        own = self._own_bases(kind)
        names = {ast.unparse(base).partition("[")[0] for base in kind.bases}
        others = names - PLAIN_BASES - {base.name for base in own}
        return bool(others) or any(map(self._has_foreign_base, own))


if __name__ == "__main__":
    sys.exit("\n".join(Checker().findings()) or None)
