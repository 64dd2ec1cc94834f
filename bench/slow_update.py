"""A simulated step whose bottleneck is the update, which lasts as long as backward.

The embedded server has one core to itself. The other runs the trainer, and makes the copies that a
GPU's own engines would. If both updated, the copies alone would take longer than forward.
"""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

import farstep
from harness import Row, interleave
from simulated import BYTES, Model
from workload import seconds

ROUNDS = 7
TIMED_STEPS = 3
TARGET = 1.1
# The gradient's norm is about 12,000.
LIMITS = {"that clip": 1.0, "that do not clip": 1e6}


@contextmanager
def on_core(core: int) -> Iterator[None]:
    """Threads that are started meanwhile stay there."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


class Trainer:
    def __init__(self, stack: ExitStack, server_core: int, early_weights: bool) -> None:
        self.model = Model(0)
        # An optimizer without tensors starts the server's threads, and none that copy.
        with on_core(server_core):
            self.optimizer = farstep.AdamW([{"params": []}], 1e-4, early_weights=early_weights)
        stack.enter_context(self.optimizer)
        self.optimizer.add_param_group({"params": list(self.model.parameters())})
        # No two steps have the same options.
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.999)
        farstep.overlap(self.model, self.optimizer)

    def train(self, steps: int) -> None:
        for _ in range(steps):
            self.model.train_step(self.optimizer)
            self.schedule.step()

    def update_seconds(self) -> float:
        """From the decision to the last weights, with the pulls beside it."""
        self.train(1)
        return seconds(self.optimizer.synchronize)

    def step_seconds(self, max_grad_norm: float) -> float:
        """Of steps that follow others of their kind, and so pay for all that those have left."""
        self.optimizer.max_grad_norm = max_grad_norm
        self.train(2)
        elapsed = seconds(partial(self.train, TIMED_STEPS)) / TIMED_STEPS
        self.optimizer.synchronize()
        report = self.optimizer.last_step
        assert report is not None
        if (report.grad_norm > max_grad_norm) != (max_grad_norm == 1):
            raise RuntimeError(f"the step is not of the kind that was meant: {report}")
        if not report.bytes_pushed == report.bytes_pulled == BYTES:
            raise RuntimeError(f"the step did not move the model once: {report}")
        time.sleep(elapsed)  # The server must be idle for the next case.
        return elapsed


def compute_seconds(model: Model) -> float:
    return seconds(partial(model.train_step, None))


def calibrate(models: list[Model], update_seconds: float) -> None:
    """Sleeps run over, so they are shortened until a step's compute takes 1.5 updates."""
    backward = update_seconds
    for _ in range(3):
        for model in models:
            model.gpu.set_pace(backward)
        taken = statistics.median(compute_seconds(models[0]) for _ in range(3))
        backward *= 1.5 * update_seconds / taken
    for model in models:
        model.gpu.set_pace(backward)


def run() -> list[Row]:
    torch.set_num_threads(1)
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise RuntimeError("this benchmark needs two cores")
    with ExitStack() as stack:
        stack.enter_context(on_core(cores[0]))
        alone = Model(0)
        ordinary, early = (Trainer(stack, cores[-1], option) for option in (False, True))
        update = statistics.median(ordinary.update_seconds() for _ in range(ROUNDS))
        calibrate([alone, ordinary.model, early.model], update)
        cases: dict[str, Callable[[], float]] = {
            "compute": partial(compute_seconds, alone),
            "update": ordinary.update_seconds,
            "ordinary": partial(ordinary.step_seconds, 1.0),
            **{kind: partial(early.step_seconds, limit) for kind, limit in LIMITS.items()},
        }
        times = interleave(cases, ROUNDS)

    compute = times["compute"]
    detail = (
        f"{times['ordinary'] / compute:.2f}x without them; compute takes {1e3 * compute:.0f} ms, "
        f"and the update {1.5 * times['update'] / compute:.2f} of backward"
    )
    return [
        Row(
            measure=f"Simulated steps {kind}, with early weights, against compute alone",
            value=times[kind] / compute,
            unit="x",
            target=f"<= {TARGET}x",
            met=times[kind] / compute <= TARGET,
            detail=detail,
        )
        for kind in LIMITS
    ]
