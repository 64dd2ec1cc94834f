"""The cost per tensor and per streamed layer, in a model of many small ones.

The CPU time is `time.thread_time` of the trainer's thread, less that of the same passes without an
optimizer. Small tensors travel together, but a larger one has a push and a pull of its own, and a
streamed layer up to two pulls. A GPU would add a check of each buffer and an event for each
transfer.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import torch
from torch import nn

import farstep
from harness import Row, interleave
from processes import local_server
from step_times import compare
from workload import MI

LAYERS = 512  # Each has two tensors.
WIDTH = 8
LAYER_BYTES = 512  # In the budget, where each tensor is aligned.


def trainer_seconds(model: nn.Module, optimizer: farstep.AdamW | None) -> float:
    """The CPU time of this thread, which runs backward too, in one step."""
    inputs = torch.ones(1, WIDTH, dtype=torch.bfloat16)
    start = time.thread_time()
    model(inputs).sum().backward()
    if optimizer:
        optimizer.step()
    (optimizer or model).zero_grad()
    return time.thread_time() - start


def unbatched(case: Callable[[], float]) -> float:
    """Gives each tensor its own transfers, as large ones have, whose arithmetic would hide them."""
    with (
        patch("farstep._overlap.gradient_pusher.BATCH_BYTES", 1),
        patch("farstep._overlap.overlap.BATCH_BYTES", 1),
    ):
        return case()


def trainer_cost() -> list[Row]:
    """What Farstep adds to the same forward, backward and zero_grad() without an optimizer."""
    torch.set_num_threads(1)
    modes: dict[str, Callable[[nn.Module, farstep.AdamW], None]] = {
        "plain": lambda *_: None,
        "overlapped": farstep.overlap,
        "overlapped, unbatched": farstep.overlap,
        "streamed": partial(farstep.stream_weights, device_memory=LAYERS * LAYER_BYTES // 4),
    }
    with ExitStack() as stack:
        server = stack.enter_context(local_server()).address
        cases: dict[str, Callable[[], float]] = {}
        for name in ("alone", *modes):
            model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))).bfloat16()
            optimizer = None
            if name in modes:
                optimizer = farstep.AdamW(model.parameters(), max_grad_norm=1.0, servers=server)
                modes[name](model, stack.enter_context(optimizer))
            cases[name] = partial(trainer_seconds, model, optimizer)
        cases["overlapped, unbatched"] = partial(unbatched, cases["overlapped, unbatched"])
        times = interleave(cases, rounds=31)

    rows = []
    for name, unit, count, limit in (
        ("plain", "tensor", 2 * LAYERS, 50),
        ("overlapped", "tensor", 2 * LAYERS, 50),
        ("overlapped, unbatched", "tensor", 2 * LAYERS, 50),
        ("streamed", "layer", LAYERS, 300),
    ):
        cost = (times[name] - times["alone"]) / count * 1e6
        detail = f"{times[name] * 1e3:,.1f} ms against {times['alone'] * 1e3:,.1f} ms"
        measure = f"The trainer's CPU time for each {unit}: {name}"
        rows.append(Row(measure, cost, "µs", f"<= {limit} µs", cost <= limit, detail))
    return rows


def run() -> list[Row]:
    measure = "Step time, 4,096 tensors of 4,096 against one of 16 Mi"
    return [*compare(measure, [4096] * 4096, [16 * MI], limit=3, rounds=31), *trainer_cost()]
