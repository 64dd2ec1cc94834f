"""How much of the transfers `overlap` hides behind simulated compute, with clipping on."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch

import farstep
from harness import Row, interleave
from links import distant_server
from simulated import BYTES, LAYER_SIZE, Model
from workload import MI, seconds

BITS_PER_SECOND = 2e9
# The link carries the gradients in 80% of backward's time.
BACKWARD_SECONDS = 8 * BYTES / BITS_PER_SECOND / 0.8
ROUNDS = 5
CASES = ("plain", "overlap", "delayed", "deltas")
LEAST_CHANGED = 0.15
GRADIENT_WINDOW = 32 * MI  # overlap()'s default without a GPU.


def steady_step(model: Model, optimizer: farstep.AdamW, deltas: bool) -> float:
    """Times a step that follows another, and so pays for that one's weights."""
    model.train_step(optimizer)
    elapsed = seconds(partial(model.train_step, optimizer))
    # The link must be idle for the next case.
    optimizer.synchronize()
    report = optimizer.last_step
    assert report is not None
    pulled_once = 0 < report.bytes_pulled < BYTES if deltas else report.bytes_pulled == BYTES
    if report.grad_norm <= 1 or report.bytes_pushed != BYTES or not pulled_once:
        raise RuntimeError(f"the step was not clipped, or did not move the model once: {report}")
    return elapsed


def share_changed(model: Model, optimizer: farstep.AdamW) -> float:
    """Of the weights, by one more step."""
    before = [p.detach().clone() for p in model.parameters()]
    model.train_step(optimizer)
    optimizer.synchronize()
    changed = sum(int((p != old).sum()) for p, old in zip(model.parameters(), before, strict=True))
    return changed / (BYTES // 2)


def run() -> list[Row]:
    # As on a GPU trainer, whose cores are not busy with the model.
    torch.set_num_threads(1)
    models = {name: Model(BACKWARD_SECONDS) for name in ("compute", *CASES)}
    cases: dict[str, Callable[[], float]] = {}
    with ExitStack() as stack:
        address = stack.enter_context(distant_server(BITS_PER_SECOND)).address
        cases["compute"] = partial(seconds, partial(models["compute"].train_step, None))
        for name in CASES:
            model = models[name]
            optimizer = farstep.AdamW(
                model.parameters(),
                1e-4,
                max_grad_norm=1,
                servers=address,
                delta="auto" if name == "deltas" else False,
            )
            stack.enter_context(optimizer)
            if name == "plain":
                cases[name] = partial(seconds, partial(model.train_step, optimizer))
            else:
                farstep.overlap(model, optimizer, delay_after=0 if name == "delayed" else None)
                model.train_step(optimizer)  # A first pull is always dense.
                optimizer.synchronize()
                cases[name] = partial(steady_step, model, optimizer, name == "deltas")
        times = interleave(cases, ROUNDS)
        changed = share_changed(model, optimizer)
    if changed < LEAST_CHANGED:
        raise RuntimeError(f"a step changed only {changed:.0%} of the weights")

    def row(name: str, measure: str, limit: float) -> Row:
        ratio = times[name] / times["compute"]
        detail = (
            f"{times[name]:.2f} s against {times['compute']:.2f} s; "
            f"{times['plain'] / times['compute']:.2f}x without overlap"
        )
        measure = f"Simulated step against compute alone, {measure}"
        return Row(measure, ratio, "x", f"<= {limit}x", ratio <= limit, detail)

    peak = max(models[name].gpu.peak_gradient_bytes for name in ("overlap", "delayed")) / MI
    limit = (GRADIENT_WINDOW + 2 * LAYER_SIZE) / MI
    plain = models["plain"].gpu.peak_gradient_bytes / MI
    return [
        row("overlap", "overlap", 1.3),
        row("delayed", "delayed update", 1.05),
        row("deltas", f"overlap and deltas, {changed:.0%} changed", 1.1),
        Row(
            measure="Gradient memory in that simulation",
            value=peak,
            unit="MiB",
            target=f"<= {limit:.0f} MiB",
            met=peak <= limit,
            detail=f"{plain:.0f} MiB without overlap; the limit is the window and one tensor",
        ),
    ]
