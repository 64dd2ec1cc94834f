"""Four servers against one, when each server's link is the bottleneck."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import farstep
from harness import Row, interleave
from links import distant_server
from simulated import LAYER_SIZE, LAYERS
from workload import BLOCK, make_parameters, seconds

BITS_PER_SECOND = 1e9
ROUNDS = 5
TARGET = 3.5


def run() -> list[Row]:
    with ExitStack() as stack:
        addresses = [stack.enter_context(distant_server(BITS_PER_SECOND)).address for _ in range(4)]
        cases: dict[str, Callable[[], float]] = {}
        # The four come first, while their free memory, and so their shares, are equal.
        for name, servers in (("four", addresses), ("one", addresses[:1])):
            parameters = make_parameters([LAYER_SIZE // BLOCK * BLOCK] * LAYERS)
            optimizer = farstep.AdamW(parameters, max_grad_norm=1.0, servers=servers, delta=False)
            cases[name] = partial(seconds, stack.enter_context(optimizer).step)
        times = interleave(cases, ROUNDS)
    speedup = times["one"] / times["four"]
    return [
        Row(
            measure="Step rate, four servers against one, on simulated links",
            value=speedup,
            unit="x",
            target=f">= {TARGET}x",
            met=speedup >= TARGET,
            detail=f"{times['four']:.2f} s against {times['one']:.2f} s, 1 Gb/s to each server",
        )
    ]
