"""The arithmetic of a step, and what a step reports."""

import pytest
import torch

import farstep
from reference import Reference
from servers import CHUNK
from tensors import (
    DTYPES,
    STATE,
    assert_identical,
    assert_state,
    fill_gradients,
    ones,
    randn,
    randomize_gradients,
    snapshot,
    step_with,
)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_first_step_moves_a_weight_by_the_learning_rate(adamw, servers, dtype):
    p = ones(3 * CHUNK + 1, dtype=dtype)
    opt = adamw([p], servers=servers)
    step_with(opt, 2.0)
    assert_state(opt, p, master=0.9, exp_avg=0.2, exp_avg_sq=0.004, step=1)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {}),
        ("AdamW", {"lr": 0.02, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.3}),
        ("AdamW", {"betas": (0.0, 0.0)}),
        ("AdamW", {"lr": 0.0}),
        ("AdamW", {"maximize": True, "weight_decay": 0.3}),
        ("AdamW", {"lr": torch.tensor(0.02), "betas": (torch.tensor(0.5), torch.tensor(0.75))}),
        ("Adam", {}),
        ("Adam", {"weight_decay": 0.3, "eps": 1e-3}),
        ("Adam", {"weight_decay": 0.3, "eps": 1e-3, "maximize": True}),
        ("Adam", {"weight_decay": 0.3, "eps": 1e-3, "max_grad_norm": 10.0}),
        ("Adam", {"weight_decay": 0.3, "decoupled_weight_decay": True}),
    ],
    ids=str,
)
def test_options_mean_what_they_do_in_pytorch(name, options):
    params = [randn(1001, dtype=dtype) for dtype in DTYPES]
    reference = Reference(params, getattr(torch.optim, name), **options)
    with getattr(farstep, name)(params, **options) as opt:
        for _ in range(5):
            randomize_gradients(params)
            opt.step()
            reference.step()
        reference.assert_matches(opt)


@pytest.mark.parametrize(("kind", "master"), [(farstep.AdamW, 0.99), (farstep.Adam, 0.9)])
def test_decay_acts_on_a_zero_gradient(adamw, kind, master):
    p = ones(5)
    opt = adamw([p], kind, weight_decay=0.1)
    step_with(opt, 0.0)
    assert_state(opt, p, master=master)


def test_updates_too_small_for_bf16_add_up_in_the_master(adamw, servers):
    p = ones(5)
    opt = adamw([p], lr=1e-4, servers=servers)
    for _ in range(10):
        step_with(opt, 1.0)
    assert_state(opt, p, master=0.999)
    assert p.tolist() == [1.0] * 5


def test_a_tensor_without_a_gradient_sits_the_step_out(adamw, servers):
    p, other = ones(5), ones(5)
    opt = adamw([p, other], servers=servers)
    for gradient, master, step in ((1.0, 0.9, 1), (None, 0.9, 1), (1.0, 0.8, 2)):
        opt.zero_grad()
        fill_gradients([p, other] if gradient else [other], 1.0)
        opt.step()
        assert_state(opt, p, master=master, step=step)
    assert_state(opt, other, master=0.7, step=3)


def test_a_step_without_any_gradient_changes_nothing(adamw, servers):
    opt = adamw([ones(5)], weight_decay=0.1, max_grad_norm=1.0, servers=servers)
    step_with(opt, 1.0)
    before = snapshot(opt)
    opt.zero_grad()
    opt.step()
    assert_identical(snapshot(opt), before)


def test_a_step_leaves_the_gradients_and_the_storage_alone(adamw, servers):
    p = ones(2 * CHUNK)
    storage = p.data_ptr()
    opt = adamw([p], max_grad_norm=1.0, servers=servers)
    step_with(opt, 3.0)
    assert p.data_ptr() == storage
    assert (p.grad == 3.0).all()


def test_autograd_notices_a_step_between_forward_and_backward(adamw):
    p = ones(5)
    opt = adamw([p])
    loss = (p * p).sum()
    step_with(opt, 1.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_last_step_describes_the_step(adamw, servers):
    half, full, idle = ones(2 * CHUNK), ones(100, dtype=torch.float32), ones(77)
    opt = adamw([half, full, idle], servers=servers)
    assert opt.last_step is None
    for step in (1, 2):
        fill_gradients([half, full], 2.0)
        opt.step()
        last = opt.last_step
        assert (last.step, last.skipped, last.loss_scale) == (step, False, 1.0)
        assert last.grad_norm == pytest.approx(2 * (2 * CHUNK + 100) ** 0.5)
        assert last.bytes_pushed == last.bytes_pulled == half.nbytes + full.nbytes
        assert set(last.seconds) == {"push", "decide", "pull", "total"}
        assert all(0 <= seconds <= last.seconds["total"] for seconds in last.seconds.values())


def test_read_state_returns_fp32_copies_shaped_like_the_parameter(adamw, servers):
    p = randn(3, 4, 5)
    opt = adamw([p], servers=servers)
    state = opt.read_state(p)
    assert type(state["step"]) is int
    for name in STATE:
        assert (state[name].dtype, state[name].shape) == (torch.float32, p.shape)
        state[name].fill_(7.0)
    assert_state(opt, p, master=p.detach().float(), exp_avg=0.0, exp_avg_sq=0.0, step=0)


def test_read_state_refuses_a_stranger(adamw):
    opt = adamw([ones(5)])
    with pytest.raises(farstep.UsageError):
        opt.read_state(ones(5))
