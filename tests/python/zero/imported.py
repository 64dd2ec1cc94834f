"""What the tests of the import ask of its source and of its result."""

import json
import pickle

import torch
from zero_runs import SAVED_AT

from servers import run_command
from tensors import STATE

TAG = f"global_step{SAVED_AT}"


def inspect(folder):
    return json.loads(run_command("checkpoint", "inspect", folder, "--json").stdout)


def assert_holds(optimizer, named, expected, step, **tolerance):
    assert {name for name, _ in named} == set(expected)
    for name, p in named:
        state = optimizer.read_state(p)
        assert state["step"] == step
        ours = {name: {key: state[key] for key in STATE}}
        torch.testing.assert_close(ours, {name: expected[name]}, **tolerance)
        assert torch.equal(p.data, state["master"].to(p.dtype))


def edit(path, change, **options):
    """Saves the file again as another release might have."""
    contents = torch.load(path, weights_only=False, pickle_module=Lenient)
    change(contents)
    torch.save(contents, path, **options)


class Foreign:
    """For DeepSpeed's classes, so that this process need not import them."""

    optimizer_states, gradients = 1, 2  # A stage is pickled as a member of its class.

    def __init__(self, *_):
        pass


class Lenient:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return Foreign if module.startswith("deepspeed") else super().find_class(module, name)
