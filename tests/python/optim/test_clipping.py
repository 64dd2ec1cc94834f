"""Clipping by the global norm, and steps that are skipped because it is not finite."""

import math

import pytest
import torch

import farstep
from servers import CHUNK, addresses, parameters_on
from tensors import (
    DTYPES,
    assert_identical,
    assert_state,
    fill_gradients,
    ones,
    randn,
    randomize_gradients,
    snapshot,
    step_with,
)


def test_the_norm_spans_servers(adamw, three_servers):
    two = three_servers[:2]
    a, b = ones(CHUNK), ones(CHUNK)
    opt = adamw([a, b], max_grad_norm=1.0, servers=addresses(two))
    assert parameters_on(two) == [CHUNK, CHUNK]
    fill_gradients([a, b], 0.0)
    a.grad[0], b.grad[0] = 3.0, 4.0
    opt.step()
    assert opt.last_step.grad_norm == 5.0
    assert opt.read_state(a)["exp_avg"][0].item() == pytest.approx(0.06)
    assert opt.read_state(b)["exp_avg"][0].item() == pytest.approx(0.08)


def test_the_norm_spans_groups_and_dtypes(adamw):
    a, b = ones(1, dtype=torch.float16), ones(1, dtype=torch.float32)
    opt = adamw([{"params": [a]}, {"params": [b], "lr": 0.01}], max_grad_norm=1.0)
    fill_gradients([a], 3.0)
    fill_gradients([b], 4.0)
    opt.step()
    assert_state(opt, a, exp_avg=0.06)
    assert_state(opt, b, exp_avg=0.08)


@pytest.mark.parametrize("max_grad_norm", [None, 7.0, math.inf])
def test_gradients_within_the_limit_are_not_scaled(adamw, max_grad_norm):
    p = ones(4)
    opt = adamw([p], max_grad_norm=max_grad_norm)
    step_with(opt, 3.0)
    assert opt.last_step.grad_norm == 6.0
    assert_state(opt, p, exp_avg=0.3)


def test_the_coefficient_is_pytorchs_even_for_a_tiny_norm(adamw):
    p = ones(4, dtype=torch.float32)
    opt = adamw([p], max_grad_norm=1e-6)
    step_with(opt, 1e-6)
    torch.nn.utils.clip_grad_norm_([p], 1e-6)
    assert_state(opt, p, exp_avg=0.1 * p.grad)


def test_the_norm_of_millions_of_elements_is_exact(adamw, servers):
    p = randn(16 * CHUNK + 3)
    opt = adamw([p], servers=servers)
    randomize_gradients([p])
    opt.step()
    assert opt.last_step.grad_norm == pytest.approx(p.grad.double().norm().item(), rel=1e-6)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(torch.bfloat16, 2.0**100), (torch.float16, 65504.0), (torch.float32, 2.0**100)],
    ids=str,
)
def test_a_finite_gradient_whose_square_overflows_is_clipped_not_skipped(adamw, dtype, value):
    p = ones(100, dtype=dtype)
    opt = adamw([p], max_grad_norm=1.0)
    step_with(opt, value)
    assert opt.last_step.grad_norm == pytest.approx(10 * value)
    assert_state(opt, p, master=0.9, exp_avg=0.01)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_one_non_finite_element_skips_the_step_on_every_server(adamw, three_servers, dtype, value):
    good, bad = ones(3, dtype=dtype), ones(3 * CHUNK, dtype=dtype)
    opt = adamw([("sound.bias", good), ("faulty.weight", bad)], servers=addresses(three_servers))
    step_with(opt, 1.0)
    before = snapshot(opt)

    # Each chunk has a server to itself, so one of these is the last element on the last server.
    for end in (CHUNK, 2 * CHUNK, 3 * CHUNK):
        fill_gradients([good, bad], 1.0)
        bad.grad[end - 1] = value
        with pytest.warns(farstep.FarstepWarning, match=r"faulty\.weight") as warned:
            opt.step()
        assert "sound.bias" not in str(warned[0].message)
        assert (opt.last_step.skipped, opt.last_step.step) == (True, 1)
    assert_identical(snapshot(opt), before)

    step_with(opt, 1.0)
    assert (opt.last_step.skipped, opt.last_step.step) == (False, 2)
    assert_state(opt, bad, master=0.8, exp_avg=0.19, step=2)


def test_a_skipped_step_applies_no_decay(adamw, servers):
    p = ones(5)
    opt = adamw([p], weight_decay=0.5, max_grad_norm=1.0, servers=servers)
    with pytest.warns(farstep.FarstepWarning):
        step_with(opt, math.inf)
    assert not math.isfinite(opt.last_step.grad_norm)
    assert_state(opt, p, master=1.0, exp_avg=0.0, exp_avg_sq=0.0, step=0)


@pytest.mark.filterwarnings("ignore::farstep.FarstepWarning")
@pytest.mark.parametrize(("options", "limit"), [({}, 100), ({"max_skips": 3}, 3)])
def test_an_unbroken_run_of_skips_ends_in_an_error(adamw, options, limit):
    p = ones(5)
    opt = adamw([("faulty.weight", p)], **options)
    for value in [math.nan] * (limit - 1) + [1.0] + [math.nan] * (limit - 1):
        step_with(opt, value)
    with pytest.raises(farstep.NonFiniteError, match=r"faulty\.weight"):
        step_with(opt, math.nan)
    assert_state(opt, p, master=0.9, step=1)
