"""The bytes of int8 and int4 pushes, and a simulated step that does nothing but wait for a link."""

from contextlib import ExitStack
from functools import partial
from typing import Literal

import torch

import farstep
from harness import Row, interleave
from links import distant_server
from overlap import share_changed
from simulated import BYTES, Model
from workload import seconds

BITS_PER_SECOND = 2e9
ROUNDS = 5
Form = Literal["exact", "int8", "int4"]
FORMS: tuple[Form, ...] = ("exact", "int8", "int4")
# The largest share of bf16's bytes, and the least gain in speed.
TARGETS = {"int8": (0.55, 1.7), "int4": (0.30, 2.8)}


def step(model: Model, optimizer: farstep.AdamW) -> float:
    """Without overlap, all transfers are within `step()`."""
    model(torch.zeros(())).backward()
    elapsed = seconds(optimizer.step)
    optimizer.zero_grad()
    return elapsed


def run() -> list[Row]:
    torch.set_num_threads(1)
    models = {form: Model(backward_seconds=0) for form in FORMS}
    optimizers: dict[str, farstep.AdamW] = {}
    with ExitStack() as stack:
        address = stack.enter_context(distant_server(BITS_PER_SECOND)).address
        for form, model in models.items():
            optimizers[form] = farstep.AdamW(
                model.parameters(),
                1e-5,
                max_grad_norm=1,
                servers=address,
                delta=True,
                gradients=form,
            )
            stack.enter_context(optimizers[form])
        # The warm-up round takes the first pull, which is always dense.
        times = interleave({f: partial(step, models[f], optimizers[f]) for f in FORMS}, ROUNDS)
        reports = {form: optimizer.last_step for form, optimizer in optimizers.items()}
        changed = share_changed(models["exact"], optimizers["exact"])

    rows = []
    for name, (most_bytes, least_gain) in TARGETS.items():
        report, exact = reports[name], reports["exact"]
        assert report is not None
        assert exact is not None
        if exact.bytes_pushed != BYTES or not 0 < report.bytes_pulled < BYTES:
            raise RuntimeError(f"the steps did not push once and pull deltas: {exact}, {report}")
        share, gain = report.bytes_pushed / BYTES, times["exact"] / times[name]
        measure, detail = f"Bytes of an {name} push against bf16", f"{report.bytes_pushed:,} bytes"
        rows.append(Row(measure, share, "x", f"<= {most_bytes}x", share <= most_bytes, detail))
        limit = (BYTES + exact.bytes_pulled) / (report.bytes_pushed + report.bytes_pulled)
        measure = f"Simulated link-bound step with deltas, {name} against exact pushes"
        detail = (
            f"{times[name]:.2f} s against {times['exact']:.2f} s at {BITS_PER_SECOND / 1e9:g} "
            f"Gb/s, {changed:.0%} changed; the bytes allow {limit:.2f}x"
        )
        rows.append(Row(measure, gain, "x", f">= {least_gain}x", gain >= least_gain, detail))
    return rows
