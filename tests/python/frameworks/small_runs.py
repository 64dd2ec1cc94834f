"""A model whose runs can be compared under any update rule, and those comparisons."""

from dataclasses import replace

import pytest
import torch
from loops import Plan, train
from torch import nn
from transformers.modeling_outputs import CausalLMOutput


class Small(nn.Module):
    """No gradient is mere rounding noise, whose sign Lion would follow. Only `bias` is small."""

    def __init__(self, _variant=""):
        super().__init__()
        torch.manual_seed(1)
        self.table, self.head = nn.Embedding(32, 128), nn.Linear(128, 32)

    def forward(self, input_ids, labels):
        logits = self.head(self.table(input_ids).tanh()).float()
        return CausalLMOutput(
            nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        )


def small(framework, folder, **changes):
    return Plan(framework, folder, **{"build": Small, "steps": 4, **changes})


def stock(plan, **changes):
    return train(replace(plan, **{"kind": "torch", "options": {}, **changes}))


def assert_same_state(ours, theirs, tolerance=1e-4, keys=None):
    """Element by element, to a share of each array's largest value."""
    assert ours.rates == pytest.approx(theirs.rates[-len(ours.rates) :], rel=1e-6)
    mine = ours.state()
    for name, state in theirs.state().items():
        for key in keys or state.keys() - {"step"}:
            atol = tolerance * state[key].abs().max().item()
            where = f"{key} of {name}: {{}}".format
            torch.testing.assert_close(mine[name][key], state[key], rtol=0, atol=atol, msg=where)


def formats(record):
    """How the servers store each tensor's moments."""
    registry = record.optimizer._session.registry
    named = record.model.named_parameters()
    return {name: registry.find(param).kind.moments.name.lower() for name, param in named}
