"""Lists what Farstep offers to programs, one fact a line, so that two versions compare as sets.

As a script it writes the record in tests/data/released, of the release that it is pointed at:

    release=$(tools/build_release.sh 4bbd409 "$(command -v python)")
    PYTHONPATH=$release/client/python PATH=$release/build/bin:$PATH \\
        python tests/python/released/interface.py "$release"
"""

import importlib
import inspect
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet
from stored import DATA, make_engine, make_model, train

import farstep

MODULES = ("farstep", "farstep.accelerate", "farstep.lightning", "farstep.transformers")
SPECIAL = ("__init__", "__call__", "__enter__", "__exit__")
# Their arguments are private objects, so only Farstep can call them.
PRIVATE = (
    "farstep.Engine.__init__",
    "farstep.PendingSave.__init__",
    "engine.lr_scheduler.__init__",
)
RANKS = "farstep/v1/ranks.proto"


def is_ours(kind):
    return kind.__module__.partition(".")[0] == "farstep"


def signature_facts(name, function):
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name} takes {'*' if each.kind is each.VAR_POSITIONAL else '**'}"
            continue
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{name} takes {each.name} at {index}"
        if each.kind is not each.POSITIONAL_ONLY:
            default = "" if each.default is each.empty else f"={each.default!r}"
            yield f"{name} takes {each.name}{default}"
        if each.default is each.empty:
            yield f"{name} requires {each.name}"


def class_facts(name, kind, inherited=False):
    own = list(filter(is_ours, kind.__mro__))
    for base in (base for each in own for base in each.__bases__ if base is not object):
        if not is_ours(base) or base.__name__ in farstep.__all__:
            yield f"{name} is a {base.__name__}"
    for member in dir(kind) if inherited else {member for each in own for member in vars(each)}:
        if (member.startswith("_") and member not in SPECIAL) or f"{name}.{member}" in PRIVATE:
            continue
        yield f"{name} has {member}"
        value = inspect.getattr_static(kind, member)
        if isinstance(value, property) and value.fset:
            yield f"{name} sets {member}"
        # The fields of these dataclasses are Hugging Face's.
        elif inspect.isfunction(value) and not name.endswith("TrainingArguments"):
            yield from signature_facts(f"{name}.{member}", value)


def object_facts(inherited):
    """Of what calls return, whose classes may have any name."""
    model, engine = make_model(), make_engine()
    with farstep.AdamW(model.parameters()) as optimizer, engine.optimizer:
        train(model, optimizer, 1)
        state_dict = optimizer.state_dict()
        objects = {
            "optimizer": optimizer,
            "optimizer.last_step": optimizer.last_step,
            "engine": engine,
            "engine.report[0]": engine.report[0],
            "engine.lr_scheduler": engine.lr_scheduler,
        }
        for name, value in objects.items():
            members = [*vars(value), *getattr(value, "_modules", ())]
            if inherited:  # An attribute may become a property, if that can be assigned too.
                properties = inspect.getmembers(type(value), lambda x: isinstance(x, property))
                members += [member for member, each in properties if each.fset]
            yield from (f"{name} has {each}" for each in members if not each.startswith("_"))
        yield from class_facts("engine.lr_scheduler", type(engine.lr_scheduler))
        mappings = {
            "optimizer.last_step.seconds": optimizer.last_step.seconds,
            "optimizer.read_state()": optimizer.read_state(model[0].weight),
            "optimizer.state_dict()": state_dict,
            "optimizer.state_dict()['state'][0]": state_dict["state"][0],
            "optimizer.param_groups[0]": optimizer.param_groups[0],
        }
        for name, value in mappings.items():
            yield from (f"{name} has {key!r}" for key in value)


def python_facts(inherited=False):
    """`inherited` adds what the frameworks' base classes give, since an override may be dropped."""
    for module in map(importlib.import_module, MODULES):
        for member in module.__all__:
            yield f"{module.__name__} exports {member}"
            name, value = f"{module.__name__}.{member}", getattr(module, member)
            if inspect.isclass(value):
                yield from class_facts(name, value, inherited)
            elif callable(value):
                yield from signature_facts(name, value)
    yield from object_facts(inherited)


def command_facts(*words):
    """Read from the help of this command, and of those below it."""
    name = " ".join(("farstep", *words))
    yield f"{name} exists"
    if words == ("checkpoint", "import"):  # Python parses its arguments.
        return
    command = [shutil.which("farstep"), *words, "--help"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for heading, body in re.findall(r"^(\w+):\n((?:  .*\n)+)", text, re.MULTILINE):
        entries = re.findall(r"^  (\S.*?)(?:\s{2,}(.*))?$", body, re.MULTILINE)
        for index, (form, description) in enumerate(entries):
            names, _, value = form.partition(" ")
            if heading == "Subcommands":
                yield from command_facts(*words, names)
            elif heading == "Positionals":
                yield f"{name} takes {names} at {index}"
            else:
                for flag in names.split(","):
                    yield from flag_facts(f"{name} {flag}", value, description)
            if "REQUIRED" in value:
                yield f"{name} requires {names}"


def flag_facts(name, value, description):
    for variable in re.findall(r"FARSTEP_\w+", f"{value} {description}"):
        yield f"{name} reads {variable}"
    value = re.sub(r" ?(\(Env:|Needs:|REQUIRED).*", "", value).strip()
    yield f"{name} takes {'a' if value else 'no'} value"
    for choices in re.findall(r"\{(.*)\}", value):
        yield from (f"{name} accepts {choice}" for choice in choices.split(","))
    # CLI11 writes a default as `=30` or, from version 2.2, as `[30]`.
    if default := re.search(r"(?:=| \[)([^\s\]]+)\]?$", value) or re.search(
        r"\(default: (\w+(?:/s)?)\)", description
    ):
        yield f"{name} defaults to {default[1]}"


def read_protos(root):
    folder = root / "proto"
    names = [path.relative_to(folder) for path in folder.rglob("*.proto")]
    with tempfile.NamedTemporaryFile() as out:
        subprocess.run(["protoc", "-o", out.name, *names], cwd=folder, check=True)
        return FileDescriptorSet.FromString(out.read()).file


def definitions(scope, messages, enums):
    """Each message and enum with its full name, nested ones too."""
    yield from ((f"{scope}.{each.name}", each) for each in (*messages, *enums))
    for each in messages:
        yield from definitions(f"{scope}.{each.name}", each.nested_type, each.enum_type)


def types_in(file):
    return dict(definitions(f".{file.package}", file.message_type, file.enum_type))


def form_of(field, unnamed=()):
    plain = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    kind = plain if field.type_name in unnamed else field.type_name or plain
    repeated = "repeated " * (field.label == field.LABEL_REPEATED)
    return "oneof " * field.HasField("oneof_index") + repeated + kind


def rpc_facts(root):
    for file in (file for file in read_protos(root) if file.name != RANKS):
        for service in file.service:
            for method in service.method:
                request = "stream " * method.client_streaming + method.input_type
                reply = "stream " * method.server_streaming + method.output_type
                yield f"/{file.package}.{service.name}/{method.name} takes {request} gives {reply}"
        for name, definition in types_in(file).items():
            for field in getattr(definition, "field", ()):
                yield f"{name} {field.number} is {form_of(field)} {field.name}"
            for value in getattr(definition, "value", ()):
                yield f"{name} {value.number} is {value.name}"


def rank_facts(root):
    """The ranks' messages as the wire has them: paths of field numbers, and types."""
    (types,) = (types_in(file) for file in read_protos(root) if file.name == RANKS)

    def paths(definition):
        yield from (f"{value.number} is a value" for value in getattr(definition, "value", ()))
        for field in getattr(definition, "field", ()):
            yield f"{field.number} is {form_of(field, types)}"
            if field.type_name in types:
                yield from (f"{field.number}.{path}" for path in paths(types[field.type_name]))

    for name, definition in types.items():
        yield from (f"{name} {path}" for path in paths(definition))


if __name__ == "__main__":
    release = Path(sys.argv[1])
    assert Path(farstep.__file__).is_relative_to(release)
    assert Path(shutil.which("farstep")).is_relative_to(release)
    record = {
        "python": python_facts(),
        "commands": command_facts(),
        "rpcs": rpc_facts(release),
        "ranks": rank_facts(release),
    }
    for part, facts in record.items():
        (DATA / f"{part}.txt").write_text("".join(f"{fact}\n" for fact in sorted(set(facts))))
    shutil.copy(release / "examples/native/train.cc", DATA)
