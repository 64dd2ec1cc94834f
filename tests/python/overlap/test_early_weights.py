"""early_weights=True against the same training without it, bit for bit."""

import copy
import re
import urllib.request

import pytest
import torch

import devices
import farstep
import streamed
from overlapping import Net, loss_of
from servers import CHUNK, run_command
from tensors import assert_identical, ones, snapshot


def train(model, optimizer, passes):
    """The rate changes at every step. The third step overflows, and the fifth alone is clipped."""
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    losses = []
    for step in range(8):
        for index in range(passes):
            loss = loss_of(model, 10 * step + index) * {2: 1e38, 4: 1e3}.get(step, 1)
            optimizer.scale(loss).backward()
            losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        report = optimizer.last_step
        assert report.skipped == (step == 2)
        assert report.skipped or (report.grad_norm > 100) == (step == 4)
    return losses


@devices.also_on_gpu(mode=["overlap", "deltas"])
@pytest.mark.parametrize("mode", ["plain", "overlap", "deltas", "passes", "delayed"])
def test_no_bit_changes(adamw, servers, mode):
    start, results = Net(), []
    for early in (False, True):
        model = copy.deepcopy(start).to(devices.current())
        optimizer = adamw(
            model.named_parameters(),
            lr=0.01,
            servers=servers,
            max_grad_norm=100,
            loss_scale="dynamic",
            delta=mode == "deltas",
            early_weights=early,
        )
        if mode != "plain":
            farstep.overlap(model, optimizer, 1 if mode == "delayed" else None)
        results.append((train(model, optimizer, 1 + (mode == "passes")), snapshot(optimizer)))
    assert results[0][0] == results[1][0]
    assert_identical(results[1][1], results[0][1])


@devices.also_on_gpu()
def test_nor_with_streaming(layouts):
    whole, streaming = streamed.Model(), streamed.Model()
    options = {"servers": layouts["three_servers"], "early_weights": True}
    with streamed.start(whole) as plain, streamed.start(streaming, 0.25, **options) as early:
        expected = streamed.train(whole, plain, range(3), passes=2)
        assert streamed.train(streaming, early, range(3), passes=2) == expected
        streamed.assert_same((whole, plain), (streaming, early))


def test_weights_are_computed_during_backward_under_a_schedule(adamw, start_server, transport):
    server = start_server("--metrics-listen=127.0.0.1:0", "--threads=1")
    metrics = server.process.stdout.readline().removeprefix("metrics on ").strip()

    def predicted():
        with urllib.request.urlopen(metrics) as reply:
            found = re.findall(r'predicted_weights.*outcome="(\w+)".* (\d+)', reply.read().decode())
        return {outcome: int(count) for outcome, count in found}

    model = Net()
    options = {"servers": server.address, "max_grad_norm": 100, "loss_scale": 8}
    optimizer = adamw(model.named_parameters(), lr=0.01, early_weights=True, **options)
    farstep.overlap(model, optimizer)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    # A commit does not wait for a prediction that has not begun, so a step may go without.
    for step in range(200):
        optimizer.scale(loss_of(model, step)).backward()
        predicted()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if predicted()["used"]:
            break
    assert predicted()["used"] > 0
    assert predicted()["wasted"] == 0


def test_status_and_plan_count_the_same_memory(adamw, start_server):
    server = start_server()
    adamw([ones(8 * CHUNK)], servers=server.address, early_weights=True)
    (job,) = server.jobs()
    assert job["early_weights"]
    assert job["memory"] == pytest.approx(16 * 8 * CHUNK, rel=0.01)
    assert "with early weights" in run_command("status", "--servers", server.address).stdout
    assert "16 bytes per parameter" in run_command("plan", "7B", "--early-weights").stdout


def test_the_option_is_a_bool():
    with pytest.raises(farstep.UsageError, match="early_weights must be True or False, not 'no'"):
        farstep.AdamW([ones(1)], early_weights="no")
