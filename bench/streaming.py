"""A simulated step of a model that is four times the trainer's budget for weights."""

from functools import partial
from typing import Any

import torch

import farstep
from harness import Row, interleave
from links import distant_server
from simulated import BYTES, Model
from workload import seconds

BITS_PER_SECOND = 2e9
# The link carries the weights in 80% of forward's time, which is half of backward's.
BACKWARD_SECONDS = 2 * 8 * BYTES / BITS_PER_SECOND / 0.8
BUDGET = BYTES // 4
ROUNDS = 5
LIMIT = 1.2


def steady_step(model: Model, optimizer: farstep.AdamW) -> float:
    """Times a step that follows another, and so finds none of its weights fetched in idle time."""
    model.train_step(optimizer)
    elapsed = seconds(partial(model.train_step, optimizer))
    report = optimizer.last_step
    assert report is not None
    if report.grad_norm <= 1 or report.bytes_pulled < 2 * BYTES - BUDGET:
        raise RuntimeError(f"the step was not clipped, or held more than its budget: {report}")
    return elapsed


def run() -> list[Row]:
    # As on a GPU trainer, whose cores are not busy with the model.
    torch.set_num_threads(1)
    alone, model = Model(BACKWARD_SECONDS), Model(BACKWARD_SECONDS)
    with distant_server(BITS_PER_SECOND) as server:
        options: dict[str, Any] = {"max_grad_norm": 1, "servers": server.address, "delta": False}
        with farstep.AdamW(model.parameters(), 1e-4, **options) as optimizer:
            farstep.stream_weights(model, optimizer, BUDGET)
            cases = {
                "compute": partial(seconds, partial(alone.train_step, None)),
                "streamed": partial(steady_step, model, optimizer),
            }
            times = interleave({**cases}, ROUNDS)
            assert optimizer.last_step is not None
            pulled = optimizer.last_step.bytes_pulled / BYTES
    ratio = times["streamed"] / times["compute"]
    detail = (
        f"{times['streamed']:.2f} s against {times['compute']:.2f} s; "
        f"the weights are pulled {pulled:.2f} times"
    )
    measure = "Simulated step against compute alone, a quarter of the weights held"
    return [Row(measure, ratio, "x", f"<= {LIMIT}x", ratio <= LIMIT, detail)]
