"""Compares the step times of two models, embedded and over gRPC."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import farstep
from harness import Row, interleave
from processes import local_server
from workload import make_parameters, seconds


def median_seconds(models: dict[str, list[int]], remote: bool, rounds: int) -> dict[str, float]:
    with ExitStack() as stack:
        servers = stack.enter_context(local_server(["--no-shm"])).address if remote else None
        cases: dict[str, Callable[[], float]] = {}
        for name, sizes in models.items():
            optimizer = farstep.AdamW(
                make_parameters(sizes), max_grad_norm=1.0, servers=servers, delta=False
            )
            cases[name] = partial(seconds, stack.enter_context(optimizer).step)
        return interleave(cases, rounds)


def compare(
    measure: str, model: list[int], baseline: list[int], limit: float, rounds: int
) -> list[Row]:
    """Each model is a list of tensor sizes; `limit` is the most that the ratio may be."""
    rows = []
    for transport, remote in (("embedded", False), ("gRPC", True)):
        times = median_seconds({"model": model, "baseline": baseline}, remote, rounds)
        ratio = times["model"] / times["baseline"]
        rows.append(
            Row(
                measure=f"{measure}, {transport}",
                value=ratio,
                unit="x",
                target=f"<= {limit:g}x",
                met=ratio <= limit,
                detail=f"{times['model'] * 1e3:,.1f} ms against {times['baseline'] * 1e3:,.1f} ms",
            )
        )
    return rows
