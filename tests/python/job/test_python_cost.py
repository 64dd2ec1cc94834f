"""Python's work in a step, as a count of calls, which no load on the machine changes."""

import gc
import sys

import pytest
import torch
from torch import nn

import farstep

WIDTH = 8
LAYER_BYTES = 512


def calls_in(work):
    count = 0

    def tally(_frame, event, _argument):
        nonlocal count
        count += event in ("call", "c_call")

    gc.collect()  # Or it might close an earlier test's optimizer meanwhile.
    sys.setprofile(tally)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def calls_per_layer(model, prepare):
    """What Farstep adds to the third step."""

    def passes():
        model(torch.ones(1, WIDTH)).sum().backward()

    def step():
        passes()
        optimizer.step()
        optimizer.zero_grad()

    passes()
    alone = calls_in(passes)
    model.zero_grad()
    with farstep.AdamW(model.parameters()) as optimizer:
        prepare(model, optimizer)
        step()
        step()
        return (calls_in(step) - alone) / len(model)


def stream_a_quarter(model, optimizer):
    farstep.stream_weights(model, optimizer, LAYER_BYTES * len(model) // 4)


def equal_layers(count):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(count)))


def unequal_layers(count):
    widths = [WIDTH * (1, 3, 1, 2)[index % 4] for index in range(count + 1)]
    return nn.Sequential(*map(nn.Linear, widths, widths[1:]))


class Skipping(nn.Sequential):
    """Leaves out other layers in each pass, as a router does with experts."""

    passes = 0

    def forward(self, hidden):
        self.passes += 1
        for index, layer in enumerate(self):
            if (index + self.passes) % 8:
                hidden = layer(hidden)
        return hidden


def skipped_layers(count):
    return Skipping(*equal_layers(count))


@pytest.mark.parametrize("build", [equal_layers, unequal_layers, skipped_layers])
def test_a_streamed_step_is_linear_in_the_layers(build):
    few, many = (calls_per_layer(build(count), stream_a_quarter) for count in (16, 128))
    assert many <= 1.2 * few


def test_starting_to_stream_is_linear_in_the_layers():
    def calls(count):
        model = equal_layers(count)
        with farstep.AdamW(model.parameters()) as optimizer:
            return calls_in(lambda: stream_a_quarter(model, optimizer)) / count

    calls(4)  # What is imported or cached only once.
    assert calls(512) <= 1.2 * calls(64)


@pytest.mark.parametrize(
    ("prepare", "most"),
    [(lambda *_: None, 90), (farstep.overlap, 250), (stream_a_quarter, 550)],
    ids=["plain", "overlapped", "streamed"],
)
def test_a_layer_of_two_tensors_takes_few_calls(prepare, most):
    assert calls_per_layer(equal_layers(128), prepare) <= most
