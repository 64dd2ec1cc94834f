"""What smaller moments save on a real server: memory, and time when the state is on a disk."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import Literal

import torch

import farstep
from harness import Row, disk_folder, interleave
from processes import local_server, peak_memory
from spill import settled_step
from workload import MI, make_parameters, seconds

Moments = Literal["fp32", "bf16", "int8"]

SIZES = [4 * MI] * 48
MOST_BYTES: dict[Moments, float] = {"fp32": 14.5, "bf16": 10.2, "int8": 8.5}
# Room for the slots and the buffers, and for almost none of the state.
SPILLING_MEMORY = 2 * sum(SIZES) + 48 * MI
SPILLED: tuple[Moments, ...] = ("fp32", "int8")
LEAST_WHEN_SPILLED = 1.3
ROUNDS = 5


def server_peak(sizes: list[int], moments: Moments) -> int:
    with local_server() as server:
        parameters = make_parameters(sizes)
        with farstep.AdamW(parameters, servers=server.address, moments=moments) as optimizer:
            for _ in range(3):
                optimizer.step()
        return peak_memory(server.pid)


def memory_row(moments: Moments) -> Row:
    """The growth between two sizes, which leaves out what a server takes for any job."""
    small, large = (server_peak(sizes, moments) for sizes in (SIZES, 2 * SIZES))
    each, most = (large - small) / sum(SIZES), MOST_BYTES[moments]
    detail = f"{large / 1e6:,.0f} MB for {2 * sum(SIZES) // MI} Mi parameters"
    measure = f"A server's resident bytes for each parameter, {moments} moments"
    return Row(measure, each, "bytes", f"<= {most}", each <= most, detail)


def spilled_row() -> Row:
    with disk_folder() as folder, ExitStack() as stack:
        cases: dict[str, Callable[[], float]] = {}
        for moments in SPILLED:
            flags = [f"--spill-dir={folder / moments}", f"--memory={SPILLING_MEMORY}"]
            address = stack.enter_context(local_server(flags)).address
            optimizer = farstep.AdamW(
                make_parameters(SIZES), servers=address, max_grad_norm=1, moments=moments
            )
            cases[moments] = partial(settled_step, stack.enter_context(optimizer), address)
        times = interleave(cases, ROUNDS)
    ratio = times["fp32"] / times["int8"]
    measure = "A spilled step's speed with int8 moments against fp32"
    detail = f"{times['int8']:.2f} s against {times['fp32']:.2f} s"
    least = LEAST_WHEN_SPILLED
    return Row(measure, ratio, "x", f">= {least}x", ratio >= least, detail)


def peer_row() -> Row:
    """The peer gets fp32 gradients, and neither clips nor rounds the weights."""
    from bitsandbytes.optim import AdamW8bit

    parameters = make_parameters(SIZES[:16])
    masters = [torch.nn.Parameter(parameter.detach().float()) for parameter in parameters]
    for master, parameter in zip(masters, parameters, strict=True):
        master.grad = parameter.grad.float() if parameter.grad is not None else None
    with farstep.AdamW(parameters, max_grad_norm=1, moments="int8") as ours:
        steps = {"ours": ours.step, "peer": AdamW8bit(masters).step}
        times = interleave({name: partial(seconds, step) for name, step in steps.items()}, ROUNDS)
    ratio = times["peer"] / times["ours"]
    measure = "An embedded step's speed with int8 moments against bitsandbytes on the CPU"
    detail = f"{times['ours']:.3f} s against {times['peer']:.3f} s"
    return Row(measure, ratio, "x", ">= 1x", ratio >= 1, detail)


def run() -> list[Row]:
    rows = [*map(memory_row, MOST_BYTES), spilled_row()]
    return [*rows, peer_row()] if find_spec("bitsandbytes") else rows
