"""Edits of streamed weights. The oracle is the same run with the whole model, bit for bit."""

import copy

import pytest
import torch
from torch import nn

import farstep
from streamed import assert_same, start, train


def test_edits_reach_the_servers_however_they_are_made(pair):
    runs = pair()
    for model, optimizer in runs:
        early = copy.deepcopy(model.state_dict())
        train(model, optimizer, range(2))
        optimizer.synchronize()
        model.load_state_dict({name: early[name] for name in early if "blocks.4" in name}, False)
        model.blocks[0].up.weight.data.mul_(2)
        model.blocks[2].up.weight.data.mul_(2)
        model.blocks[5].up.bias.data = torch.ones_like(model.blocks[5].up.bias)
        with torch.no_grad():
            model.offset.zero_()
        assert optimizer.read_state(model.offset)["master"].count_nonzero() == 0
        train(model, optimizer, range(2))
    assert_same(*runs)


def test_an_edit_that_is_undone_before_the_step_leaves_the_masters(pair):
    runs = pair()
    for model, optimizer in runs:
        train(model, optimizer, range(2))
        kept = [param.detach().clone() for param in model.parameters()]
        for values in ([2 * each for each in kept], kept):
            for param, value in zip(model.parameters(), values, strict=True):
                param.data.copy_(value)
        train(model, optimizer, [2])
        kept = copy.deepcopy(model.state_dict())
        model.load_state_dict({name: 2 * value for name, value in kept.items()})
        model.load_state_dict(kept)
        train(model, optimizer, [3])
    assert_same(*runs)


def test_a_view_stays_current_and_writable_across_steps(pair):
    runs = pair(0.6)
    for model, optimizer in runs:
        view = model.blocks[0].up.weight.data
        for step in range(3):
            train(model, optimizer, [step])
            optimizer.synchronize()
            view.clamp_(-0.05, 0.05)
        train(model, optimizer, [3])
    assert_same(*runs)


def test_an_assignment_that_would_change_a_view_is_refused(pair):
    _, (model, _) = pair()
    param = model.blocks[0].up.weight
    old = param.data
    with pytest.raises(farstep.UsageError, match=r"keep p\.data\.clone"):
        param.data = torch.zeros_like(old)
    expected = old + 1
    del old
    param.data += 1
    assert torch.equal(param, expected)


@pytest.mark.parametrize("size", [8192, 65536])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_same_change_to_every_element_is_noticed(size, frozen):
    model = nn.Sequential(*(nn.RMSNorm(size) for _ in range(6))).bfloat16()
    model[1].requires_grad_(not frozen)
    with start(model, 0.4):
        for value in (0.5, 0.0, 2.0, -2.0):
            model[1].weight.data.fill_(value)
            model(torch.ones(size, dtype=torch.bfloat16))
            assert model.state_dict()["1.weight"].unique().tolist() == [value]


class Editing(nn.Linear):
    def __init__(self, how):
        super().__init__(64, 64)
        self.how = how
        self.mean, self.spread = (nn.Parameter(torch.ones(64), False) for _ in range(2))

    def forward(self, hidden):
        if self.how == "statistics":
            hidden = nn.functional.batch_norm(hidden, self.mean, self.spread, training=True)
        else:
            with torch.no_grad():
                (self.weight.data if self.how == "data" else self.weight).clamp_(-0.05, 0.05)
        return super().forward(hidden)


@pytest.mark.parametrize("how", ["data", "no_grad", "statistics"])
def test_a_layer_may_edit_itself_in_forward(how):
    runs = []
    for share in (None, 0.4):
        torch.manual_seed(0)
        model = nn.Sequential(*(Editing(how) for _ in range(8)))
        optimizer = start(model, share)
        for _ in range(3):
            model(torch.randn(4, 64)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        runs.append((model, optimizer))
    assert_same(*runs)
