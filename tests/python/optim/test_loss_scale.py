"""Static and dynamic loss scaling."""

import math

import pytest
import torch

import farstep
from tensors import assert_state, ones, parameters_of, step_with

CLEAN, OVERFLOW = 1.0, math.inf


def backward_and_step(opt, gradient):
    (p,) = parameters_of(opt)
    opt.zero_grad()
    opt.scale((p.float() * gradient).sum()).backward()
    opt.step()


def scales_after(opt, gradients):
    scales = []
    for gradient in gradients:
        used = opt.loss_scale
        backward_and_step(opt, gradient)
        assert opt.last_step.loss_scale == used
        assert opt.last_step.skipped == (gradient == OVERFLOW)
        scales.append(opt.loss_scale)
    return scales


def half():
    return ones(4, dtype=torch.float16)


def test_without_a_scale_the_loss_is_unchanged(adamw):
    opt = adamw([half()])
    assert opt.scale(torch.tensor(3.0)).item() == 3.0


@pytest.mark.parametrize("scale", [1024, 1000.0, 0.125])
def test_a_static_scale_is_undone_before_clipping(adamw, servers, scale):
    p = half()
    opt = adamw([p], loss_scale=scale, max_grad_norm=2.0, servers=servers)
    backward_and_step(opt, 2.0)
    assert p.grad.tolist() == [2 * scale] * 4
    assert opt.last_step.grad_norm == pytest.approx(4.0)
    assert_state(opt, p, master=0.9, exp_avg=0.1, exp_avg_sq=0.001)


def test_scaling_keeps_gradients_that_fp16_would_flush(adamw):
    p = half()
    opt = adamw([p], loss_scale="dynamic")
    assert opt.loss_scale == 65536
    backward_and_step(opt, 2.0**-30)
    assert_state(opt, p, exp_avg=0.1 * 2.0**-30)


def test_a_static_scale_stays_after_an_overflow_and_warns(adamw):
    opt = adamw([("faulty.weight", half())], loss_scale=8.0)
    with pytest.warns(farstep.FarstepWarning, match=r"faulty\.weight"):
        assert scales_after(opt, [OVERFLOW, CLEAN]) == [8, 8]


def test_a_dynamic_scale_falls_quietly_until_the_gradient_fits(adamw, servers):
    p = half()
    opt = adamw([p], loss_scale="dynamic", servers=servers)
    for skipped in (True, True, True, False):
        backward_and_step(opt, 4.0)
        assert opt.last_step.skipped == skipped
    assert opt.loss_scale == 8192
    assert_state(opt, p, master=0.9, exp_avg=0.4, step=1)


@pytest.mark.parametrize(
    ("options", "history"),
    [
        pytest.param(
            {"window": 2}, [(CLEAN, 64), (CLEAN, 128), (CLEAN, 128), (CLEAN, 256)], id="window"
        ),
        pytest.param(
            {"window": 2},
            [(CLEAN, 64), (OVERFLOW, 32), (CLEAN, 32), (CLEAN, 64)],
            id="an overflow restarts the window",
        ),
        pytest.param(
            {"window": 2, "hysteresis": 2},
            [(CLEAN, 64), (OVERFLOW, 64), (CLEAN, 64), (CLEAN, 128)],
            id="so does a tolerated one",
        ),
        pytest.param(
            {"hysteresis": 2},
            [(OVERFLOW, 64), (CLEAN, 64), (OVERFLOW, 32), (CLEAN, 32), (OVERFLOW, 16)],
            id="hysteresis stays spent",
        ),
        pytest.param(
            {"window": 1, "hysteresis": 2},
            [(OVERFLOW, 64), (OVERFLOW, 32), (CLEAN, 64), (OVERFLOW, 64), (OVERFLOW, 32)],
            id="growth restores hysteresis",
        ),
        pytest.param({"window": 1, "factor": 4.0}, [(OVERFLOW, 16), (CLEAN, 64)], id="factor"),
        pytest.param({"minimum": 48.0}, [(OVERFLOW, 48), (CLEAN, 48)], id="minimum"),
    ],
)
def test_a_dynamic_scale_follows_its_rules(adamw, options, history):
    opt = adamw([half()], loss_scale=farstep.LossScale(initial=64.0, **options))
    gradients, scales = zip(*history, strict=True)
    assert scales_after(opt, gradients) == list(scales)


def test_the_step_on_which_the_scale_grows_is_unscaled_with_the_old_one(adamw):
    p = half()
    opt = adamw([p], loss_scale=farstep.LossScale(initial=4.0, window=1))
    assert scales_after(opt, [CLEAN, CLEAN]) == [8, 16]
    assert_state(opt, p, exp_avg=0.19)


def test_a_dynamic_scale_can_fall_below_one(adamw):
    p = half()
    opt = adamw([p], loss_scale=farstep.LossScale(initial=1.0, minimum=2.0**-10))
    for _ in range(4):
        backward_and_step(opt, 2.0**18)
    assert opt.loss_scale == 0.125
    assert_state(opt, p, master=0.9, exp_avg=0.1 * 2**18, step=1)


def test_an_overflow_at_the_minimum_is_an_error(adamw, servers):
    p = half()
    opt = adamw([("faulty.weight", p)], loss_scale=farstep.LossScale(4.0), servers=servers)
    assert scales_after(opt, [OVERFLOW, OVERFLOW]) == [2, 1]
    with pytest.raises(farstep.NonFiniteError, match=r"faulty\.weight"):
        step_with(opt, OVERFLOW)
    assert_state(opt, p, master=1.0, step=0)


def test_a_state_dict_carries_the_scale_and_its_counters(adamw):
    def make():
        return adamw([half()], loss_scale=farstep.LossScale(64.0, window=3, hysteresis=2))

    first = make()
    assert scales_after(first, [OVERFLOW, OVERFLOW, CLEAN, CLEAN]) == [64, 32, 32, 32]
    for gradient, scale in ((CLEAN, 64), (OVERFLOW, 16)):
        second = make()
        second.load_state_dict(first.state_dict())
        assert scales_after(second, [gradient]) == [scale]


@pytest.mark.parametrize("scale", [0, -1.0, math.inf, math.nan, "auto"])
def test_a_meaningless_scale_is_refused(adamw, scale):
    with pytest.raises(farstep.UsageError, match=r"loss.scale"):
        adamw([half()], loss_scale=scale)


@pytest.mark.parametrize(
    ("name", "value"),
    [("initial", 0.0), ("window", 0), ("hysteresis", 0), ("minimum", 0.0), ("factor", 0.5)],
)
def test_meaningless_dynamic_settings_are_refused_by_name(adamw, name, value):
    with pytest.raises(farstep.UsageError, match=name):
        adamw([half()], loss_scale=farstep.LossScale(**{name: value}))
