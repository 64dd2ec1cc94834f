"""What `farstep plan` predicts, against the simulated step's memory and time."""

import json
import multiprocessing
import os
import statistics
import subprocess
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from harness import Row, disk_folder
from links import distant_server
from processes import peak_memory, phase_seconds, reset_peak_memory
from simulated import BYTES, LAYER_SIZE, Model
from workload import seconds

ROUNDS = 5
MB = 1e6
MEMORY_TARGET = 5
TIME_TARGET = 20


@dataclass(frozen=True)
class Setting:
    servers: int
    gigabits: float  # To each server.
    compute: float


SETTINGS = (
    Setting(1, 2, 2.01),  # That of the `overlap` benchmark, where backward hides the push.
    Setting(2, 1, 0.9),  # Here it cannot.
    Setting(3, 0.8, 1.5),  # Here it barely can.
)


def train(addresses: list[str], compute: float, mode: str) -> tuple[float, int]:
    """Returns a step's seconds, and the most bytes that weights, gradients and Farstep took."""
    torch.set_num_threads(1)
    model = Model(compute * 2 / 3)
    # PyTorch's own: the first optimizer imports its compiler, and the first backward its engine.
    torch.optim.SGD(model.parameters())
    torch.ones((), requires_grad=True).backward()
    reset_peak_memory(os.getpid())
    before = peak_memory(os.getpid()) - BYTES

    import farstep

    parameters = model.parameters()
    with farstep.AdamW(parameters, 1e-4, max_grad_norm=1, servers=addresses, delta=False) as opt:
        if mode != "plain":
            farstep.overlap(model, opt, delay_after=0 if mode == "delayed" else None)
        times = [seconds(partial(model.train_step, opt)) for _ in range(2 + ROUNDS)]
    return statistics.median(times[2:]), peak_memory(os.getpid()) - before


def predict(weights: Path, setting: Setting, address: str) -> Any:
    """As a user would, with the update's rate from `farstep bench`."""
    size = BYTES // 8
    rate = size / 2 / phase_seconds(address, "grpc", size, ROUNDS)["update"]
    flags = {
        "gpus": 0,
        "step-time": setting.compute,
        "server-count": setting.servers,
        "server-link": f"{setting.gigabits}Gb/s",
        "update-rate": rate,
    }
    options = [f"--{name}={value}" for name, value in flags.items()]
    return json.loads(subprocess.check_output(["farstep", "plan", weights, "--json", *options]))


def compare(measure: str, planned: float, measured: float, unit: str, target: int) -> Row:
    error = 100 * (planned / measured - 1)
    detail = f"{planned:,.2f} against {measured:,.2f} {unit}"
    return Row(f"Plan's {measure}", error, "%", f"within {target}%", abs(error) <= target, detail)


def measure(weights: Path, setting: Setting) -> list[Row]:
    label = f"{setting.servers} x {setting.gigabits:g} Gb/s"
    rows = []
    with ExitStack() as stack:
        rate = setting.gigabits * 1e9
        servers = [stack.enter_context(distant_server(rate)) for _ in range(setting.servers)]
        plan = predict(weights, setting, servers[0].address)
        addresses = [server.address for server in servers]
        for mode in ("plain", "overlap", "delayed"):
            # Fresh processes, because memory that an earlier run freed would hide this one's.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as trainer:
                step, peak = trainer.submit(train, addresses, setting.compute, mode).result()
            planned = plan["seconds"][mode]
            rows.append(compare(f"step, {label}, {mode}", planned, step, "s", TIME_TARGET))
            if planned := plan["memory"]["trainer_host"].get(mode):
                name = f"trainer memory, {label}, {mode}"
                rows.append(compare(name, planned / MB, peak / MB, "MB", MEMORY_TARGET))
        peak = max(peak_memory(server.pid) for server in servers)
    planned = plan["memory"]["server"]
    return [*rows, compare(f"server memory, {label}", planned / MB, peak / MB, "MB", MEMORY_TARGET)]


def run() -> list[Row]:
    # glibc gives back freed tensors of over 32 MiB, as a real model's are, and would keep these.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(LAYER_SIZE)
    with disk_folder() as folder:
        weights = folder / "model.safetensors"
        save_file(Model(0).state_dict(), weights)
        return [row for setting in SETTINGS for row in measure(weights, setting)]
