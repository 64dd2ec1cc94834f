"""A step of many micro-batches with simulated compute, on a link that is slower than one."""

from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Literal

import torch

import farstep
from harness import Row, interleave
from links import distant_server
from overlap import LEAST_CHANGED, share_changed
from simulated import BYTES, Model
from workload import seconds

BITS_PER_SECOND = 2e9
MICRO_BATCHES = 16
# The link needs four micro-batches to carry one gradient, and backward is two thirds of each.
BACKWARD_SECONDS = 8 * BYTES / BITS_PER_SECOND / 4 * 2 / 3
ROUNDS = 3
LIMIT = 1.3


def compute_alone(model: Model) -> None:
    for _ in range(MICRO_BATCHES):
        model.train_step(None)


def steady_step(model: Model, optimizer: farstep.AdamW, place: Literal["host", "servers"]) -> float:
    """Times a step that follows another, and so pays for that one's weights."""

    def step() -> None:
        for left in reversed(range(MICRO_BATCHES)):
            with optimizer.no_sync(accumulate_on=place) if left else nullcontext():
                model(torch.zeros(())).backward()
        optimizer.step()
        optimizer.zero_grad()

    model.train_step(optimizer)
    elapsed = seconds(step)
    # The link must be idle for the next case.
    optimizer.synchronize()
    report, pushes = optimizer.last_step, MICRO_BATCHES if place == "servers" else 1
    assert report is not None
    if report.grad_norm <= 1 or report.bytes_pushed != pushes * BYTES:
        raise RuntimeError(f"the step was not clipped, or did not push {pushes} times: {report}")
    if not 0 < report.bytes_pulled < BYTES:
        raise RuntimeError(f"the step did not pull deltas: {report}")
    return elapsed


def run() -> list[Row]:
    # As under torchrun, so one core adds up the gradients.
    torch.set_num_threads(1)
    alone, model = Model(BACKWARD_SECONDS), Model(BACKWARD_SECONDS)
    with ExitStack() as stack:
        address = stack.enter_context(distant_server(BITS_PER_SECOND)).address
        optimizer = farstep.AdamW(
            model.parameters(), 1e-4, max_grad_norm=1, servers=address, delta=True
        )
        stack.enter_context(optimizer)
        farstep.overlap(model, optimizer)
        cases = {
            "compute": lambda: seconds(partial(compute_alone, alone)),
            "host": lambda: steady_step(model, optimizer, "host"),
        }
        model.train_step(optimizer)  # A first pull is always dense.
        times = interleave(cases, ROUNDS)
        # The link sets this one's time, so one round is enough.
        servers = steady_step(model, optimizer, "servers")
        changed = share_changed(model, optimizer)
    if changed < LEAST_CHANGED:
        raise RuntimeError(f"a step changed only {changed:.0%} of the weights")

    ratio = times["host"] / times["compute"]
    measure = f"Simulated step of {MICRO_BATCHES} micro-batches against compute alone, on the host"
    detail = (
        f"{times['host']:.2f} s against {times['compute']:.2f} s, {changed:.0%} changed; "
        f"{servers / times['compute']:.2f}x on the servers"
    )
    return [Row(measure, ratio, "x", f"<= {LIMIT}x", ratio <= LIMIT, detail)]
