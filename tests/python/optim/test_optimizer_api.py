"""What PyTorch promises of any optimizer: options, groups, schedulers, closures and hooks."""

import inspect
import math

import pytest
import torch
from torch.optim import lr_scheduler

import farstep
from reference import Reference
from tensors import assert_state, fill_gradients, ones, randn, randomize_gradients, step_with

UNSUPPORTED = ["differentiable"]


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_it_takes_pytorchs_arguments_with_pytorchs_defaults(name):
    assert issubclass(getattr(farstep, name), torch.optim.Optimizer)
    theirs = inspect.signature(getattr(torch.optim, name)).parameters.values()
    defaults = {arg.name: arg.default for arg in theirs if arg.name != "params"}
    with getattr(farstep, name)([ones(1)], **defaults) as explicit:
        assert defaults.items() <= explicit.defaults.items()
    with getattr(farstep, name)([ones(1)]) as implicit:
        assert defaults.items() <= implicit.defaults.items()


def test_positional_arguments_come_in_pytorchs_order():
    with farstep.AdamW([ones(1)], 0.5, (0.1, 0.2), 0.3, 0.4, False) as opt:
        values = [opt.param_groups[0][key] for key in ("lr", "betas", "eps", "weight_decay")]
    assert values == [0.5, (0.1, 0.2), 0.3, 0.4]


def test_exceptions_share_one_base():
    for name in ("Usage", "OutOfMemory", "Unavailable", "NonFinite", "JobLost"):
        assert issubclass(getattr(farstep, f"{name}Error"), farstep.Error)
    assert issubclass(farstep.UsageError, ValueError)


@pytest.mark.parametrize("option", ["foreach", "fused"])
def test_options_that_only_pick_an_implementation_are_accepted(adamw, option):
    p = ones(5)
    opt = adamw([p], **{option: True})
    step_with(opt, 1.0)
    assert_state(opt, p, master=0.9)


@pytest.mark.parametrize("option", UNSUPPORTED)
def test_an_unsupported_option_is_refused_at_construction(adamw, option):
    with pytest.raises(farstep.UsageError, match=option):
        adamw([ones(1)], **{option: True})
    with pytest.raises(farstep.UsageError, match=option):
        adamw([{"params": [ones(1)], option: True}])


@pytest.mark.parametrize("option", UNSUPPORTED)
def test_an_unsupported_option_is_refused_later_and_changes_nothing(adamw, option):
    p = ones(5)
    opt = adamw([p])
    with pytest.raises(farstep.UsageError, match=option):
        opt.add_param_group({"params": [ones(1)], option: True})
    assert len(opt.param_groups) == 1

    opt.param_groups[0][option] = True
    with pytest.raises(farstep.UsageError, match=option):
        step_with(opt, 1.0)
    opt.param_groups[0][option] = False
    step_with(opt, 1.0)
    assert_state(opt, p, master=0.9, step=1)


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [
        ("lr", -0.1, "lr|learning rate"),
        ("lr", math.nan, "lr|learning rate"),
        ("betas", (1.0, 0.999), "beta"),
        ("betas", (0.9, -0.1), "beta"),
        ("eps", -1.0, "eps"),
        ("weight_decay", -1.0, "weight.decay"),
        ("max_grad_norm", -1.0, "max_grad_norm"),
        ("max_grad_norm", math.nan, "max_grad_norm"),
        ("max_skips", 0, "max_skips"),
        ("timeout", 0, "timeout"),
    ],
)
def test_a_value_out_of_range_is_refused_by_name(adamw, option, value, words):
    with pytest.raises(ValueError, match=words):
        adamw([ones(1)], **{option: value})


def test_a_learning_rate_that_turns_nan_does_not_reach_the_state(adamw, servers):
    p = ones(5)
    opt = adamw([p], servers=servers)
    opt.param_groups[0]["lr"] = math.nan
    with pytest.raises(farstep.UsageError, match=r"lr|learning rate"):
        step_with(opt, 1.0)
    opt.param_groups[0]["lr"] = 0.1
    step_with(opt, 1.0)
    assert_state(opt, p, master=0.9, exp_avg=0.1, step=1)


def test_an_unknown_option_is_refused_by_name(adamw):
    with pytest.raises((TypeError, farstep.UsageError), match="momentum"):
        adamw([ones(1)], momentum=0.9)


def test_each_group_has_its_own_settings(servers):
    params = [randn(100) for _ in range(3)]

    def groups():
        return [
            {"params": params[:1]},
            {"params": params[1:2], "lr": 0.03, "betas": (0.5, 0.6), "weight_decay": 0.0},
            {"params": params[2:], "eps": 0.1, "maximize": True, "label": "a user's own key"},
        ]

    reference = Reference(groups(), lr=0.01)
    with farstep.AdamW(groups(), lr=0.01, servers=servers) as opt:
        for _ in range(3):
            randomize_gradients(params)
            opt.step()
            reference.step()
        reference.assert_matches(opt)


def test_an_empty_group_keeps_its_place_under_a_scheduler(adamw, servers):
    p = ones(5)
    opt = adamw([{"params": [], "lr": 1e-3}, {"params": [p], "lr": 0.1}], servers=servers)
    lr_scheduler.LambdaLR(opt, lambda _: 0.5)
    step_with(opt, 1.0)
    assert [group["lr"] for group in opt.param_groups] == [5e-4, 0.05]
    assert_state(opt, p, master=0.95)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "schedule",
    [
        pytest.param(lambda opt: lr_scheduler.CosineAnnealingLR(opt, 8), id="cosine"),
        pytest.param(lambda opt: lr_scheduler.OneCycleLR(opt, 0.05, 10), id="lr and beta1"),
    ],
)
def test_a_scheduler_drives_it_as_it_drives_pytorchs(schedule):
    p = randn(100)
    reference = Reference([p], lr=0.01)
    with farstep.AdamW([p], lr=0.01) as opt:
        schedulers = [schedule(opt), schedule(reference.optimizer)]
        for _ in range(8):
            randomize_gradients([p])
            opt.step()
            reference.step()
            for scheduler in schedulers:
                scheduler.step()
        reference.assert_matches(opt)


def test_a_tensor_learning_rate_is_read_at_every_step(adamw):
    p, lr = ones(5), torch.tensor(0.1)
    opt = adamw([p], lr=lr)
    step_with(opt, 1.0)
    lr.fill_(0.3)
    step_with(opt, 1.0)
    assert_state(opt, p, master=0.6)


def test_a_closure_runs_first_with_gradients_enabled(adamw):
    p = ones(5)
    opt = adamw([p])

    def closure():
        loss = 2 * p.sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert opt.step(closure).item() == 10
    assert_state(opt, p, master=0.9, exp_avg=0.2)
    assert opt.step() is None


def test_step_hooks_run_once_around_the_step(adamw):
    p = ones(1, dtype=torch.float32)
    opt = adamw([p])
    seen = []
    opt.register_step_pre_hook(lambda *_: seen.append(p.item()))
    opt.register_step_post_hook(lambda *_: seen.append(p.item()))
    step_with(opt, 1.0)
    assert seen == pytest.approx([1.0, 0.9])


def test_a_group_added_later_counts_its_own_steps(adamw, servers):
    old, new = ones(5), ones(7, dtype=torch.float16)
    opt = adamw([("old", old)], servers=servers)
    step_with(opt, 1.0)
    opt.add_param_group({"params": [("new", new)], "lr": 0.01})
    step_with(opt, 1.0)
    assert_state(opt, old, master=0.8, step=2)
    assert_state(opt, new, master=0.99, exp_avg=0.1, step=1)
    assert [group["param_names"] for group in opt.param_groups] == [["old"], ["new"]]


def test_a_gradient_zeroed_in_place_still_steps(adamw):
    p = ones(5)
    opt = adamw([p])
    fill_gradients([p], 1.0)
    opt.step()
    opt.zero_grad(set_to_none=False)
    opt.step()
    assert_state(opt, p, exp_avg=0.09, step=2)


@pytest.mark.parametrize("option", ["max_grad_norm", "loss_scale"])
def test_an_option_of_the_whole_job_is_refused_in_a_group(adamw, option):
    with pytest.raises(farstep.UsageError, match=f"{option} applies to all groups"):
        adamw([{"params": [ones(1)], option: 2}])
