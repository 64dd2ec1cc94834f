"""The disk's bytes in a streamed step with four micro-batches, and `generate()`'s pulled bytes.

Both are counts, which do not depend on the machine. A pass is one forward or one backward.
"""

import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

import torch

import farstep
from harness import Row, disk_folder
from processes import local_server, server_status
from simulated import BYTES, LAYERS, Model

MICRO_BATCHES = 4
PASSES = 2 * MICRO_BATCHES
STEPS = 2
TOKENS = LAYERS
# The slots and the sums take twice the weights' size, which leaves room for little of the state.
MEMORY = 5 * BYTES // 2
Place = Literal["trainer", "host", "servers"]


def idle_status(address: str) -> dict[str, Any]:
    """Once the disk's counts have come to rest."""
    before = None
    while True:
        status = server_status(address)
        if (now := (status["spill_read"], status["spill_written"])) == before:
            return status
        before = now
        time.sleep(0.3)


def train(model: Model, optimizer: farstep.AdamW, place: Place, steps: int) -> None:
    for _ in range(steps):
        for _ in range(MICRO_BATCHES - 1):
            with nullcontext() if place == "servers" else optimizer.no_sync(accumulate_on=place):
                model(torch.zeros(())).backward()
        model.train_step(optimizer)


def disk_row(folder: Path, place: Place) -> Row:
    model = Model(0)
    with (
        local_server([f"--spill-dir={folder}", f"--memory={MEMORY}"]) as server,
        farstep.AdamW(model.parameters(), 1e-5, servers=server.address, delta=True) as optimizer,
    ):
        farstep.stream_weights(model, optimizer, BYTES // 4)
        train(model, optimizer, place, 1)
        before = idle_status(server.address)
        train(model, optimizer, place, STEPS)
        after = idle_status(server.address)
    state = after["jobs"][0]["spilled"]
    read, written = (
        (after[key] - before[key]) / STEPS / state for key in ("spill_read", "spill_written")
    )
    limit = 2 + PASSES / 6
    return Row(
        f"Disk bytes of a streamed step, against the spilled state; summed on the {place}",
        read + written,
        "x",
        f"<= {limit:.2f}x",
        read + written <= limit,
        f"read {read:.2f} times and written {written:.2f} times",
    )


def generation_row() -> Row:
    model = Model(0).eval()
    with farstep.AdamW(model.parameters(), delta=False) as optimizer:
        farstep.stream_weights(model, optimizer, 3 * BYTES // 4 + BYTES // 100)
        job = optimizer._open_session().handle.job
        with torch.no_grad():
            model(torch.zeros(()))
            before = job.traffic().pulled
            for _ in range(TOKENS):
                model(torch.zeros(()))
        pulled = 100 * (job.traffic().pulled - before) / TOKENS / BYTES
    limit = 25 + 100 * 2 / LAYERS
    measure = "Weights pulled for each token, three quarters of them held"
    detail = "the target is the other quarter, and two layers in passage"
    return Row(measure, pulled, "%", f"<= {limit:.1f}%", pulled <= limit, detail)


def run() -> list[Row]:
    places: tuple[Place, ...] = ("trainer", "host", "servers")
    with disk_folder() as folder:
        return [*(disk_row(folder, place) for place in places), generation_row()]
