"""gradients="int8" and "int4" on one rank. With beta1 = 0, exp_avg is the applied gradient."""

import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import farstep
import streamed
from servers import CHUNK
from tensors import DTYPES, assert_identical, ones, snapshot

each_form = pytest.mark.parametrize("form", ["int8", "int4"])
LARGEST_CODE = {"int8": 127, "int4": 7}
SHOWING = {"betas": (0.0, 0.999)}


class Weighted(nn.Module):
    """Its gradient is the argument of forward."""

    def __init__(self, size, dtype, device):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size, dtype=dtype, device=device))

    def forward(self, gradient):
        return (self.weight * gradient.to(self.weight.device)).float().sum()


def applied(optimizer, p):
    return optimizer.read_state(p)["exp_avg"]


def steps_of(gradient, form):
    """For each element, its group's peak over the largest code."""
    peaks = gradient.float().abs().view(-1, 32).amax(1)
    return peaks.repeat_interleave(32) / LARGEST_CODE[form]


@each_form
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_rounded_gradient_is_clipped_and_applied_as_by_pytorch(form, dtype, adamw, device):
    gradient = torch.randn(CHUNK + 64).to(dtype)
    shown, p = (nn.Parameter(torch.ones_like(gradient, device=device)) for _ in range(2))
    showing = adamw([shown], gradients=form, **SHOWING)
    optimizer = adamw([p], gradients=form, max_grad_norm=1.0, eps=1e-4)
    shown.grad = p.grad = gradient.to(device)
    showing.step()
    optimizer.step()
    rounded = applied(showing, shown)
    slack = 2 if form == "int8" else 17 / 16  # By which a scale is rounded up.
    assert ((rounded - gradient).abs() < slack * steps_of(gradient, form)).all()
    assert torch.equal(p.grad.cpu(), gradient)

    twin = nn.Parameter(torch.ones(len(gradient), dtype=torch.float64))
    twin.grad = rounded.double()
    norm = nn.utils.clip_grad_norm_([twin], 1.0).item()
    stock = torch.optim.AdamW([twin], lr=0.1, eps=1e-4, weight_decay=0)
    stock.step()
    report, state = optimizer.last_step, optimizer.read_state(p)
    assert report.grad_norm == pytest.approx(norm, rel=1e-6)
    assert report.bytes_pushed == len(gradient) // 32 * (34 if form == "int8" else 18)
    for name in ("master", "exp_avg", "exp_avg_sq"):
        expected = stock.state[twin].get(name, twin.detach())
        torch.testing.assert_close(state[name].double(), expected, rtol=1e-5, atol=0)


@each_form
def test_the_mean_over_steps_is_the_gradient(form, adamw):
    p, steps = ones(256), 400
    optimizer = adamw([p], gradients=form, **SHOWING)
    p.grad, total = torch.randn(256).bfloat16(), torch.zeros(256)
    for _ in range(steps):
        optimizer.step()
        total += applied(optimizer, p)
    # One rounding's standard deviation is at most half a scale.
    deviation = steps_of(p.grad, form) / math.sqrt(steps)
    assert ((total / steps - p.grad).abs() < 5 * deviation).all()


@each_form
def test_servers_devices_strides_and_overlap_change_no_bit(form, adamw, layouts, device):
    gradients = torch.randn(2, 2 * CHUNK + 7).bfloat16()

    def run(where, overlap=False, strided=False, **options):
        model = Weighted(gradients.shape[1], torch.bfloat16, where)
        optimizer = adamw(model.parameters(), gradients=form, max_grad_norm=1.0, **options)
        if overlap:
            farstep.overlap(model, optimizer)
        for gradient in gradients:
            if strided:
                model.weight.grad = gradient.repeat_interleave(2).to(where)[::2]
            else:
                model(gradient).backward()
            optimizer.step()
            optimizer.zero_grad()
        optimizer.synchronize()
        return snapshot(optimizer)

    expected = run("cpu")
    assert_identical(run(device, servers=layouts["three_servers"], overlap=True), expected)
    assert_identical(run(device, strided=True), expected)


@pytest.mark.parametrize("place", ["trainer", "host", "gpu", "servers"])
def test_fp16_micro_batches_are_unscaled_and_an_overflow_skips_the_step(place, adamw, device):
    model = Weighted(4096, torch.float16, device)
    scale = farstep.LossScale(initial=1024)
    optimizer = adamw(model.parameters(), gradients="int8", loss_scale=scale, **SHOWING)
    farstep.overlap(model, optimizer)
    gradients = torch.randn(3, 4096).half()

    def step(micro_batches):
        for left, gradient in zip((2, 1, 0), micro_batches, strict=True):
            with optimizer.no_sync(accumulate_on=place) if left else nullcontext():
                optimizer.scale(model(gradient)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return optimizer.last_step

    overflowing = gradients.clone()
    overflowing[1, 77] = 100
    assert step(overflowing).skipped
    assert optimizer.loss_scale == 512
    report = step(gradients)
    pushed = gradients if place == "servers" else gradients.float().sum(0, keepdim=True)
    assert (report.skipped, report.bytes_pushed) == (False, len(pushed) * 4096 // 32 * 34)
    error = applied(optimizer, model.weight) - gradients.float().sum(0)
    assert (error.abs() < 2.2 * sum(steps_of(each, "int8") for each in pushed)).all()


@each_form
def test_an_fp16_sum_at_or_beyond_the_end_of_the_range_is_not_skipped(form, adamw, device):
    model = Weighted(4096, torch.float16, device)
    optimizer = adamw(model.parameters(), gradients=form, **SHOWING)
    farstep.overlap(model, optimizer)
    gradient = torch.tensor([65504.0, -65000.0]).repeat(2048).half()
    with optimizer.no_sync(accumulate_on="host"):
        model(gradient).backward()
    model(gradient).backward()
    optimizer.step()
    means = applied(optimizer, model.weight).view(-1, 2).mean(0)
    torch.testing.assert_close(means, 2 * gradient[:2].float(), rtol=2e-3, atol=0)


def test_streaming_spill_and_a_state_dict_change_no_bit(device, tmp_path):
    whole, streaming, loading = (streamed.Model() for _ in range(3))
    spill = farstep.Spill(tmp_path, "32MiB")
    with (
        streamed.start(whole, gradients="int4") as expected,
        streamed.start(streaming, 0.25, gradients="int4", spill=spill) as optimizer,
        streamed.start(loading, gradients="int4") as loaded,
    ):
        losses = streamed.train(whole, expected, range(2), passes=2)
        assert streamed.train(streaming, optimizer, range(2), passes=2) == losses
        streamed.assert_same((whole, expected), (streaming, optimizer))
        loading.load_state_dict(whole.state_dict())
        loaded.load_state_dict(expected.state_dict())
        for model, each in ((whole, expected), (loading, loaded)):
            streamed.train(model, each, [2], passes=2)
        streamed.assert_same((whole, expected), (loading, loaded))


@pytest.mark.parametrize("form", ["int2", "INT8", None, 8, torch.int8, ["int8"]])
def test_another_form_is_refused(form):
    with pytest.raises(farstep.UsageError, match='must be "exact", "int8" or "int4"'):
        farstep.AdamW([ones(1)], gradients=form)


def test_a_group_cannot_have_its_own_form():
    with pytest.raises(farstep.UsageError, match="gradients applies to all groups"):
        farstep.AdamW([{"params": [ones(1)], "gradients": "int8"}])
