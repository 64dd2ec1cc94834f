"""What `replicas=2` costs a step, and what the loss of a server costs, on overlap.py's simulation.

Each server has that benchmark's link, which also carries all that it exchanges with the others.
"""

import os
import signal
import statistics
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch

import farstep
from harness import Row, interleave
from links import bytes_received, distant_server, join_links
from overlap import BACKWARD_SECONDS, BITS_PER_SECOND, ROUNDS, steady_step
from processes import Server, server_status
from simulated import BYTES, Model
from workload import seconds

MOST_RATIO = 1.15
MOST_PAUSE = 5.0
# The signals, and how far into a step each comes: during the pulls, or during the pushes.
FAULTS = [(sent, moment) for moment in (0.1, 0.7) for sent in (signal.SIGKILL, signal.SIGSTOP)]
MOST_STEPS_TO_REBUILD = 200
LINKS = f"{BITS_PER_SECOND / 1e9:g} Gb/s to each server"


def start(
    stack: ExitStack, servers: list[Server], replicas: int, overlapped: bool
) -> tuple[Model, farstep.AdamW]:
    """All but the first two servers are spares."""
    model, addresses = Model(BACKWARD_SECONDS), [server.address for server in servers]
    optimizer = farstep.AdamW(
        model.parameters(),
        1e-4,
        max_grad_norm=1,
        servers=addresses[:2],
        delta=False,
        replicas=replicas,
        spares=addresses[2:],
    )
    stack.enter_context(optimizer)
    if overlapped:
        farstep.overlap(model, optimizer)
    model.train_step(optimizer)
    optimizer.synchronize()
    return model, optimizer


def step_seconds(servers: list[Server], overlapped: bool) -> dict[str, float]:
    """By the number of replicas."""

    def case(model: Model, optimizer: farstep.AdamW, replicas: int) -> float:
        before = sum(map(bytes_received, servers))
        if overlapped:
            elapsed, steps = steady_step(model, optimizer, deltas=False), 2
        else:
            elapsed, steps = seconds(partial(model.train_step, optimizer)), 1
        copies = (sum(map(bytes_received, servers)) - before) / (steps * BYTES)
        if round(copies) != replicas:
            raise RuntimeError(f"the links carried each gradient {copies:.2f} times")
        return elapsed

    with ExitStack() as stack:
        cases: dict[str, Callable[[], float]] = {
            str(replicas): partial(case, *start(stack, servers, replicas, overlapped), replicas)
            for replicas in (1, 2)
        }
        return interleave(cases, ROUNDS)


@dataclass
class Loss:
    """The seconds of a usual step, and of each from the one with the fault until redundancy."""

    sent: signal.Signals
    usual: float
    steps: list[float]


def held_by(server: Server) -> int:
    return sum(job["memory"] for job in server_status(server.address)["jobs"])


def lose_servers(servers: list[Server]) -> list[Loss]:
    """The job's first server fails each time, and the next spare takes its place."""
    losses = []
    with ExitStack() as stack:
        model, optimizer = start(stack, servers, replicas=2, overlapped=True)
        step = partial(seconds, partial(model.train_step, optimizer))
        whole = held_by(servers[0])
        for (sent, moment), victim, spare in zip(FAULTS, servers, servers[2:], strict=False):
            usual = statistics.median(step() for _ in range(3))
            threading.Timer(moment * usual, os.kill, (victim.pid, sent)).start()
            steps = [step()]
            try:
                while held_by(spare) < whole:
                    if len(steps) == MOST_STEPS_TO_REBUILD:
                        raise RuntimeError(f"{spare.address} has not become a second copy")
                    steps.append(step())
            finally:
                os.kill(victim.pid, signal.SIGKILL)
            losses.append(Loss(sent, usual, steps))
    return losses


def cost_row(measure: str, times: dict[str, float]) -> Row:
    ratio = times["2"] / times["1"]
    return Row(
        measure=f"Simulated step, replicas=2 against none, {measure}",
        value=ratio,
        unit="x",
        target=f"<= {MOST_RATIO}x",
        met=ratio <= MOST_RATIO,
        detail=f"{times['2']:.2f} s against {times['1']:.2f} s; two servers, {LINKS}",
    )


def pause_row(sent: signal.Signals, losses: list[Loss]) -> Row:
    longest, usual = max((max(loss.steps), loss.usual) for loss in losses if loss.sent == sent)
    return Row(
        measure=f"Longest pause of simulated training after a server's {sent.name}",
        value=longest - usual,
        unit="s",
        target=f"<= {MOST_PAUSE:g} s",
        met=longest - usual <= MOST_PAUSE,
        detail=f"a step of {longest:.2f} s against {usual:.2f} s, with the default failover",
    )


def rebuild_row(losses: list[Loss]) -> Row:
    meanwhile = statistics.median(step for loss in losses for step in loss.steps[1:])
    usual = statistics.median(loss.usual for loss in losses)
    return Row(
        measure="From that fault until a spare has the second copy",
        value=statistics.median(sum(loss.steps) for loss in losses),
        unit="s",
        target="none",
        met=True,
        detail=f"steps take {meanwhile:.2f} s against {usual:.2f} s meanwhile; "
        f"{6 * BYTES / 1e9:.1f} GB of state, {LINKS}",
    )


def run() -> list[Row]:
    # As on a GPU trainer, whose cores are not busy with the model.
    torch.set_num_threads(1)
    with ExitStack() as stack:
        count = 2 + len(FAULTS)
        servers = [stack.enter_context(distant_server(BITS_PER_SECOND)) for _ in range(count)]
        join_links(servers)
        overlapped, plain = (step_seconds(servers[:2], each) for each in (True, False))
        losses = lose_servers(servers)
    return [
        cost_row("overlap", overlapped),
        cost_row("no overlap", plain),
        *(pause_row(sent, losses) for sent in (signal.SIGKILL, signal.SIGSTOP)),
        rebuild_row(losses),
    ]
