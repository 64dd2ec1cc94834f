"""A simulated step whose bottleneck is the update, which lasts as long as backward.

The trainer has one core, on which it also does what a GPU would do by itself: it copies gradients
and weights, and looks for edits. That takes about as long as the update does on the other core. So
the embedded server shares that one with a busy process, which leaves the update the bottleneck.
"""

import os
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch

import farstep
from harness import Row
from processes import running
from simulated import BYTES, Model
from workload import seconds

ROUNDS = 5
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


def all_threads() -> set[int]:
    return {int(task.name) for task in Path("/proc/self/task").iterdir()}


def free_model() -> Model:
    model = Model(0)
    model.gpu.copies_gradients = False
    return model


class Trainer:
    def __init__(self, stack: ExitStack, server_core: int, early_weights: bool) -> None:
        self.model = free_model()
        # An optimizer without tensors starts the server's threads, and none that copy.
        with on_core(server_core):
            self.optimizer = farstep.AdamW([{"params": []}], 1e-4, early_weights=early_weights)
        stack.enter_context(self.optimizer)
        before = all_threads()
        self.optimizer.add_param_group({"params": list(self.model.parameters())})
        # No two steps have the same options.
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.999)
        farstep.overlap(self.model, self.optimizer)
        self.train(1)
        self.optimizer.synchronize()
        # A GPU's copies do not hold up its compute, so these must not delay the end of a sleep.
        for thread in all_threads() - before:
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))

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


def one_round(alone: Model, ordinary: Trainer, early: Trainer) -> dict[str, float]:
    """Each case against compute alone. The pace is set anew, since a shared host's speed drifts."""
    update = statistics.median(ordinary.update_seconds() for _ in range(3))
    compute = partial(seconds, partial(alone.train_step, None))
    alone.gpu.set_pace(update)
    overrun = compute() / 1.5 - update  # Of the sleeps.
    for model in (alone, ordinary.model, early.model):
        model.gpu.set_pace(update - overrun)
    times = {"update": update, "ordinary": ordinary.step_seconds(1.0)}
    times |= {kind: early.step_seconds(limit) for kind, limit in LIMITS.items()}
    assert early.optimizer.last_step is not None
    times["step()"] = early.optimizer.last_step.seconds["total"]
    unit = compute()
    return {"seconds": unit} | {name: value / unit for name, value in times.items()}


def run() -> list[Row]:
    torch.set_num_threads(1)
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise RuntimeError("this benchmark needs two cores")
    with ExitStack() as stack:
        stack.enter_context(on_core(cores[0]))
        alone = free_model()
        ordinary, early = (Trainer(stack, cores[-1], option) for option in (False, True))
        with on_core(cores[-1]):
            stack.enter_context(running(["sh", "-c", "echo; while :; do :; done"]))
        rounds = [one_round(alone, ordinary, early) for _ in range(ROUNDS)]

    median = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    detail = (
        f"{median['ordinary']:.2f}x without them; compute takes {median['seconds']:.2f} s, the "
        f"update {median['update']:.2f} of that, and step() with its search for edits "
        f"{median['step()']:.2f}"
    )
    measure = "Simulated steps {}, with early weights, against compute alone"
    return [
        Row(
            measure.format(kind), median[kind], "x", f"<= {TARGET}x", median[kind] <= TARGET, detail
        )
        for kind in LIMITS
    ]
