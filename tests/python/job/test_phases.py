"""The set of trained tensors changes between steps. The oracle is torch.optim.AdamW."""

import pytest
import torch
from torch import nn

import farstep
from servers import CHUNK
from tensors import assert_state, ones, step_with


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        for name in "abc":
            setattr(self, name, nn.Parameter(torch.linspace(1, 2, 5)))

    def forward(self):
        return (self.a * self.b * self.c).sum()


def group(model, name):
    return {"params": [(name, getattr(model, name))]}


PHASES = [
    lambda model, opt: None,
    lambda model, opt: model.a.requires_grad_(False),
    lambda model, opt: model.b.requires_grad_(),
    lambda model, opt: opt.add_param_group(group(model, "c")),
    lambda model, opt: model.a.requires_grad_(),
    lambda model, opt: opt.param_groups.pop(0),
    lambda model, opt: opt.add_param_group(group(model, "a")),
]


@pytest.mark.parametrize("overlap", [False, True])
def test_freezing_unfreezing_adding_and_removing_match_pytorch(adamw, overlap):
    def train(kind):
        model = Model()
        model.b.requires_grad_(False)
        opt = kind([group(model, "a"), group(model, "b")], lr=0.1, weight_decay=0.1)
        if overlap and kind is adamw:
            farstep.overlap(model, opt)
        for change in PHASES:
            change(model, opt)
            for _ in range(2):
                model.zero_grad()
                model().backward()
                opt.step()
        return model, opt

    (model, opt), (stock_model, stock) = train(adamw), train(torch.optim.AdamW)
    opt.synchronize()
    for p, theirs in zip(model.parameters(), stock_model.parameters(), strict=True):
        state, expected = opt.read_state(p), {"master": theirs, **stock.state[theirs]}
        assert state.pop("step") == expected.pop("step")
        torch.testing.assert_close(state, expected)


def groups(**params):
    return [{"params": [item]} for item in params.items()]


@pytest.mark.parametrize("step_between", [False, True])
def test_a_checkpoint_loads_with_or_without_a_removed_tensor(
    adamw, servers, tmp_path, caplog, step_between
):
    opt = adamw(groups(early=ones(CHUNK + 1), kept=ones(CHUNK + 2)), servers=servers)
    step_with(opt, 1)
    opt.param_groups.pop(0)
    if step_between:
        step_with(opt, 1)
    opt.save(tmp_path)
    steps = 1 + step_between

    kept = ones(CHUNK + 2)
    without = adamw(groups(kept=kept), servers=servers)
    without.load(tmp_path)
    assert_state(without, kept, step=steps, master=1 - 0.1 * steps)
    assert "'early'" in caplog.text

    early = ones(CHUNK + 1)
    whole = adamw(groups(early=early, kept=ones(CHUNK + 2)))
    whole.load(tmp_path)
    assert_state(whole, early, step=1, master=0.9)

    with pytest.raises(farstep.UsageError, match=r"has tensor 'kept'.*remove some afterwards"):
        adamw(groups(early=ones(CHUNK + 1))).load(tmp_path)


def test_a_checkpoint_from_before_a_group_was_added_loads_once_that_is_removed(adamw, tmp_path):
    kept, late = ones(3), ones(3)
    opt = adamw(groups(kept=kept))
    step_with(opt, 1)
    opt.save(tmp_path)
    opt.add_param_group(*groups(late=late))
    step_with(opt, 1)
    with pytest.raises(farstep.UsageError, match=r"no tensor 'late'.*add tensors afterwards"):
        opt.load(tmp_path)
    opt.param_groups.pop()
    late.data.fill_(5)
    opt.load(tmp_path)
    assert_state(opt, kept, step=1, master=0.9)
    assert (late == 5).all()


def test_a_job_resumed_without_a_tensor_saves_what_its_like_can_load(
    adamw, start_server, tmp_path, caplog
):
    options = {"servers": start_server().address, "job": "run", "resume": "auto"}
    step_with(adamw(groups(early=ones(3), kept=ones(3)), **options), 1)
    heir = adamw(groups(kept=ones(3)), **options)
    step_with(heir, 1)
    assert "'early'" in caplog.text
    heir.save(tmp_path)
    kept = ones(3)
    like = adamw(groups(kept=kept))
    like.load(tmp_path)
    assert_state(like, kept, step=2, master=0.8)


def test_a_nameless_tensor_is_not_resumed_as_the_one_removed_before_it(adamw, start_server):
    options = {"servers": start_server().address, "job": "run", "resume": "auto"}
    first = adamw([{"params": [ones(3)]}, {"params": [ones(3)]}], **options)
    first.param_groups.pop(0)
    step_with(first, 1)
    with pytest.raises(farstep.UsageError, match=r"had been removed.*named_parameters"):
        step_with(adamw([ones(3)], **options), 1)
