"""Each update rule against the stock optimizer in float64, element by element."""

import inspect
import math
import sys
import warnings
from pathlib import Path

import pytest
import torch

import farstep
from reference import RULES, Exact, assert_equal, optimizer_of, step_both, whole_state
from servers import CHUNK, run_command
from tensors import DTYPES, fill_gradients, ones, randn, step_with

each_rule = pytest.mark.parametrize("rule", RULES)


@each_rule
def test_it_matches_with_groups_idle_tensors_and_an_average(rule, servers):
    params = [randn(33, 7, dtype=dtype) for dtype in DTYPES] + [randn(5)]
    groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.03, "maximize": True}]
    with optimizer_of(rule, groups, servers=servers, average=0.75) as opt:
        exact = Exact(opt)
        for step in range(6):
            params[3].requires_grad_(step % 3 == 1)
            if step == 2:
                opt.add_param_group({"params": [randn(300)], "weight_decay": 0.2})
                opt.average = 0.5
            step_both(exact)
        exact.assert_matches()


@pytest.mark.parametrize("rule", ["momentum", "adagrad"])
def test_it_matches_across_chunks(rule, layouts):
    with optimizer_of(rule, [randn(CHUNK + 9)], servers=layouts["three_servers"]) as opt:
        exact = Exact(opt)
        step_both(exact, 2)
        exact.assert_matches()


@pytest.mark.parametrize(
    ("rule", "arrays"),
    [
        ("adam", "exp_avg exp_avg_sq"),
        ("amsgrad", "exp_avg exp_avg_sq max_exp_avg_sq"),
        ("sgd", ""),
        ("momentum", "momentum_buffer"),
        ("lion", "exp_avg"),
        ("adagrad", "sum"),
    ],
)
def test_it_keeps_only_the_arrays_that_it_needs(rule, arrays):
    with optimizer_of(rule, [ones(3), ones(3).requires_grad_(False)]) as opt:
        trained, frozen = whole_state(opt)
    assert set(trained) == {"step", "master", *arrays.split()}
    assert_equal(frozen, trained)


@each_rule
def test_a_scaler_unscales_clips_and_skips(rule):
    p = randn(50, dtype=torch.float16)
    scale = farstep.LossScale(initial=8)
    with optimizer_of(rule, [p], loss_scale=scale, max_grad_norm=1, average=0.5) as opt:
        exact, scaler = Exact(opt), farstep.GradScaler(opt)
        # The first step to apply must still count as the first.
        for value in (math.inf, 1, math.nan, 3):
            before = whole_state(opt)
            opt.zero_grad()
            scaler.scale((p * torch.rand(50) * value).sum()).backward()
            if math.isfinite(value):
                exact.step(1 / p.grad.double().norm().item())
            scaler.step(opt)
            scaler.update()
            if not math.isfinite(value):
                assert opt.last_step.skipped
                assert_equal(whole_state(opt), before)
        exact.assert_matches(tolerance=1e-5)


@pytest.mark.parametrize("rule", ["momentum", "adagrad"])
def test_a_sparse_gradient_is_refused_with_the_fix(rule):
    table = torch.nn.Embedding(4, 2, sparse=True)
    with optimizer_of(rule, table.named_parameters()) as opt:
        table(torch.tensor([1])).sum().backward()
        with pytest.raises(farstep.UsageError, match=r"'weight' is sparse.*sparse=False"):
            opt.step()


@pytest.mark.parametrize("name", ["Adam", "SGD", "Adagrad"])
def test_it_has_pytorchs_arguments_in_pytorchs_order(name):
    theirs, ours = (
        [(arg.name, arg.kind, arg.default) for arg in arguments.values()]
        for module in (torch.optim, farstep)
        for arguments in [inspect.signature(getattr(module, name)).parameters]
    )
    assert ours[: len(theirs)] == theirs
    assert ours[len(theirs)][0] == "moments"


@pytest.mark.parametrize(
    ("rule", "options", "words"),
    [
        ("sgd", {"nesterov": True}, "Nesterov"),
        ("momentum", {"nesterov": True}, "zero dampening"),
        ("adagrad", {"initial_accumulator_value": -1}, "initial_accumulator_value"),
        ("lion", {"betas": (0.9, 1.0)}, "betas"),
        ("lion", {"moments": "fp8"}, "moments must be"),
        ("lion", {"average": 1.5}, "average"),
        ("lion", {"average": True}, "such as 0.999"),
        ("amsgrad", {"moments": "int8"}, 'rounding noise.*moments="bf16"'),
    ],
)
def test_a_bad_argument_is_refused_by_name(rule, options, words):
    with pytest.raises(farstep.UsageError, match=words):
        optimizer_of(rule, [ones(1)], **options)


def test_the_base_class_is_no_optimizer_itself():
    with pytest.raises(farstep.UsageError, match="only a base"):
        farstep.Optimizer([ones(1)], {})


def test_capturable_is_accepted_but_a_capture_is_not(adamw, monkeypatch):
    p = ones(3)
    opt = adamw([p], capturable=True)
    step_with(opt, 1)
    fill_gradients([p], 1)
    for name in ("is_initialized", "is_current_stream_capturing"):
        monkeypatch.setattr(torch.cuda, name, lambda: True)
    with pytest.raises(farstep.UsageError, match="CUDA graph"):
        opt.step()
    assert opt.last_step.step == 1


@pytest.fixture(scope="module")
def optim_db(tmp_path_factory):
    file = tmp_path_factory.mktemp("optim_db") / "cases.pt"
    script = Path(__file__).with_name("optim_db_cases.py")
    result = run_command(script, file, program=(sys.executable,))
    assert result.returncode == 0, result.stderr
    return torch.load(file, weights_only=False)


def run_case(name, options):
    params = [randn(4, 5, dtype=torch.float32), randn(9)]
    with getattr(farstep, name)(params, **options) as opt:
        exact = Exact(opt)
        step_both(exact, 4)
        exact.assert_matches()


def test_every_case_of_pytorchs_own_tests_matches_unless_it_is_differentiable(optim_db):
    assert len(optim_db) == 4
    for name, cases in optim_db.items():
        assert len(cases["inputs"]) >= 20
        for description, options in cases["inputs"]:
            print(name, description, options)
            if options["differentiable"]:
                with pytest.raises(farstep.UsageError, match="autograd cannot follow"):
                    run_case(name, options)
            else:
                run_case(name, options)


def test_what_pytorchs_own_tests_expect_to_fail_fails_unless_it_can_be_served(optim_db):
    for name, cases in optim_db.items():
        assert cases["errors"]
        for description, params, options, moment, error in cases["errors"]:
            print(name, description)
            assert moment == "CONSTRUCTION_ERROR"
            # These are limits of PyTorch's kernels, which have no bearing on the servers'.
            if "foreach" in options or "both floats or both Tensors" in description:
                with getattr(farstep, name)([ones(3)], **options, weight_decay=0) as opt:
                    step_with(opt, 1)
                    moved = 1 - whole_state(opt)[0]["master"]
                assert moved.tolist() == pytest.approx([float(options["lr"])] * 3, rel=1e-3)
                continue
            with warnings.catch_warnings(), pytest.raises(error):  # noqa: PT012
                warnings.simplefilter("error")
                getattr(farstep, name)([ones(1)] if params is None else params, **options)
