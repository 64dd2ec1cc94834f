"""A whole step over loopback gRPC, against its push, update and pull, each timed alone."""

import statistics
from functools import partial

import farstep
from harness import Row, interleave
from processes import local_server, phase_seconds
from workload import MI, make_parameters, seconds

SIZES = [4 * MI] * 32
ROUNDS = 9
TARGET = 1.15


def run() -> list[Row]:
    with (
        local_server() as server,
        farstep.AdamW(
            make_parameters(SIZES),
            max_grad_norm=1.0,
            servers=server.address,
            transport="grpc",
            delta=False,
        ) as optimizer,
    ):

        def step() -> float:
            return statistics.median(seconds(optimizer.step) for _ in range(3))

        apart = partial(phase_seconds, server.address, "grpc", 2 * sum(SIZES), rounds=3)
        times = interleave({"step": step, "apart": lambda: sum(apart().values())}, ROUNDS)
    ratio = times["step"] / times["apart"]
    detail = f"{times['step'] * 1e3:.0f} against {times['apart'] * 1e3:.0f} ms, with dense pulls"
    name = "Step over loopback gRPC against push, update and pull apart"
    return [Row(name, ratio, "x", f"<= {TARGET}x", ratio <= TARGET, detail)]
