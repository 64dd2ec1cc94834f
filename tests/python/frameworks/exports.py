"""What the tests of `checkpoint export` on the frameworks' checkpoints share."""

import contextlib
import io
import shutil

import torch
from loops import Plan

from farstep._export.command import main
from farstep._frameworks.stamps import DESCRIPTION

# The Trainer's FSDP2 otherwise saves whole tensors, and Accelerate's does not.
SHARDED_FILES = {"fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}


def plan_for(framework, folder, variant, **fields):
    arguments = SHARDED_FILES if "shards" in variant else {}
    return Plan(framework, folder, variant=variant, arguments=arguments, **fields)


def try_export(*words):
    """As the command does once it has handed over, but without another import of PyTorch."""
    said = io.StringIO()
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        return main([shutil.which("farstep"), *map(str, words)]), said.getvalue()


def export(*words):
    code, said = try_export(*words)
    assert code == 0, said
    return said


def refusal(checkpoint, out, *flags):
    code, said = try_export(checkpoint, out, *flags)
    assert code == 1, said
    assert not out.exists()
    return said


def masters_of(record, key="master"):
    """The model's state dict, with the masters in the place of the trained weights."""
    return {name: s[key] if isinstance(s, dict) else s for name, s in record.state().items()}


def forget_description(checkpoint):
    """Leaves only what the release 4bbd409 wrote in the optimizer's place."""
    (file,) = [checkpoint] if checkpoint.is_file() else checkpoint.glob("optimizer.*")
    saved = torch.load(file, weights_only=True)
    for key in (DESCRIPTION, "state", "param_groups"):
        del saved.get("optimizer_states", [saved])[0][key]
    torch.save(saved, file)
