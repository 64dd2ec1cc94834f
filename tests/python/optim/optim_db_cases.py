"""Saves the cases of PyTorch's own optimizer tests to the file that it is given.

It is a process of its own, because importing those tests changes PyTorch's global settings.
"""

import sys
import unittest
from importlib.util import find_spec
from types import SimpleNamespace

import torch

NAMES = ("Adam", "AdamW", "SGD", "Adagrad")


def cases():
    # Only a base class of PyTorch's test runner comes from there, and none of that runs.
    if not find_spec("expecttest"):
        sys.modules["expecttest"] = SimpleNamespace(TestCase=unittest.TestCase)
    from torch.testing._internal import common_optimizers

    every_variant = common_optimizers._get_optim_inputs_including_global_cliquey_kwargs
    for info in common_optimizers.optim_db:
        if (name := info.optim_cls.__name__) in NAMES:
            # The cases for a GPU hold those for the CPU, and their tensors are on the CPU too.
            inputs = [
                (case.desc, case.kwargs) for case in every_variant("cuda", torch.float32, info)
            ]
            errors = [
                (case.desc, case.params, case.kwargs, error.error_on.name, error.error_type)
                for error in info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
                for case in [error.optimizer_error_input]
            ]
            yield name, {"inputs": inputs, "errors": errors}


if __name__ == "__main__":
    torch.save(dict(cases()), sys.argv[1])
