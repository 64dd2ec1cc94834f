"""Smaller moments are rounded at random, but alike wherever and however the job runs."""

import contextlib
import functools
import math

import pytest
import torch
from torch import nn

import farstep
from reference import assert_equal, optimizer_of, whole_state
from servers import CHUNK, addresses

CASES = [("adam", "int8"), ("amsgrad", "bf16"), ("momentum", "int8"), ("lion", "bf16")]
pytestmark = pytest.mark.parametrize(("rule", "moments"), CASES)
STEPS = 4


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = (2 * CHUNK + 300, 7)
        self.weights = nn.ParameterList(torch.arange(n).sin().bfloat16() for n in sizes)

    def forward(self, step):
        return sum((p * gradient(len(p), step)).sum() for p in self.weights)


@functools.cache
def gradient(size, step):
    """The second step is skipped."""
    values = torch.arange(size).mul(step + 1.5).cos().bfloat16()
    return values * math.inf if step == 1 else values


def start(rule, moments, **options):
    model = Model()
    scale = farstep.LossScale(initial=2)
    options = {"moments": moments, "average": 0.9, "loss_scale": scale, **options}
    return model, optimizer_of(rule, model.named_parameters(), **options)


def train(model, optimizer, steps=range(STEPS)):
    for step in steps:
        optimizer.scale(model(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return whole_state(optimizer), list(model.parameters())


@functools.cache
def undisturbed(rule, moments):
    model, optimizer = start(rule, moments)
    with optimizer:
        return train(model, optimizer)


@pytest.mark.parametrize("way", ["three servers", "early weights", "spill"])
def test_they_do_not_depend_on_where_it_runs(rule, moments, way, three_servers, tmp_path):
    """The servers differ in their threads and transports."""
    memory = "18MiB" if rule == "amsgrad" else "14MiB"  # Its pages need 4 MiB more of buffers.
    options = {
        "three servers": {"servers": addresses(three_servers), "delta": True},
        "early weights": {"servers": addresses(three_servers[1:]), "early_weights": True},
        "spill": {"spill": farstep.Spill(tmp_path, memory=memory)},
    }
    model, optimizer = start(rule, moments, **options[way])
    with optimizer:
        if way == "early weights":
            farstep.overlap(model, optimizer)
        assert_equal(train(model, optimizer), undisturbed(rule, moments))


def test_they_do_not_depend_on_moves_takeovers_or_checkpoints(
    rule, moments, three_servers, tmp_path
):
    first, *others = addresses(three_servers)
    model, lost = start(rule, moments, servers=first, job="bits")
    train(model, lost, [0, 1])
    lost.move(others)
    # It is left in the midst of a step, with gradients on the servers.
    farstep.overlap(model, lost)
    model(3).backward()

    model, heir = start(rule, moments, servers=others, job="bits", resume=True)
    train(model, heir, [2])
    heir.save(tmp_path)
    heir.close(delete=True)
    with contextlib.suppress(farstep.Error):
        lost.close()

    model, loader = start(rule, moments)
    with loader:
        loader.load(tmp_path)
        assert_equal(train(model, loader, [3]), undisturbed(rule, moments))
