"""A step on this host, embedded or through a server, against DeepSpeed and the bare kernel.

All are in bf16, with clipping. Farstep's step includes the norm, the search for edited weights and
every copy. Of its peers, only ZeRO-2's `engine.step()` does more than the update.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

import farstep
from harness import Row, interleave
from kernel import GRAD_SCALE, PARAMETERS, DeepSpeedHost, kernel_process
from processes import default_threads, local_server
from reflow import ReflowHost
from workload import MI, make_parameters, seconds

SIZES = [PARAMETERS // 32] * 32
ROUNDS = 11
ADAMW: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
MAX_GRAD_NORM = 1.0

EMBEDDED, SAME_HOST = "Embedded step", "Step through a server on this host"
KERNEL = "the kernel alone"
REFLOW = "Reflow's two kernel passes"
BARE = "DeepSpeed's scale, CPU Adam and cast"
ZERO_2 = "ZeRO-2 offload's engine.step()"
# The least speed of one of Farstep's steps against a peer.
TARGETS = {
    (EMBEDDED, KERNEL): 0.7,
    (EMBEDDED, REFLOW): 1.5,
    (EMBEDDED, BARE): 1.5,
    (EMBEDDED, ZERO_2): 1.5,
    (SAME_HOST, BARE): 1.3,
    (SAME_HOST, ZERO_2): 1.5,
}


class Model(torch.nn.Module):
    """Gives every weight a gradient at little cost. Their norm is large enough to be clipped."""

    def __init__(self) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(make_parameters(SIZES))
        self.gradient = self.weights[0].grad
        self.zero_grad()

    def forward(self) -> torch.Tensor:
        return torch.stack([(weight * self.gradient).sum() for weight in self.weights]).sum()


def make_engine(model: Model) -> Any:
    os.environ.update(DS_ACCELERATOR="cpu", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    import deepspeed  # It picks its accelerator on import.

    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "gradient_clipping": MAX_GRAD_NORM,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
    }
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def check_same_work(ours: Model, theirs: Model) -> None:
    """Guards against timing a step that was skipped or set up differently."""
    for mine, other in zip(ours.weights, theirs.weights, strict=True):
        torch.testing.assert_close(mine, other, rtol=2**-7, atol=ADAMW["lr"] / 10)


def measure(threads: int) -> dict[str, float]:
    """Returns each case's median seconds."""
    ours, theirs = {name: Model() for name in (EMBEDDED, SAME_HOST)}, Model()
    engine = make_engine(theirs)
    reflow = ReflowHost(PARAMETERS, threads, GRAD_SCALE)
    optimizers: dict[str, farstep.AdamW] = {}

    def farstep_step(name: str) -> float:
        ours[name]().backward()
        return seconds(optimizers[name].step)

    def zero_2_step() -> float:
        engine.backward(engine())
        return seconds(engine.step)

    with ExitStack() as stack:
        cases: dict[str, Callable[[], float]] = {
            KERNEL: stack.enter_context(kernel_process(threads)),
            REFLOW: reflow.two_passes,
            BARE: DeepSpeedHost().three_passes,
            ZERO_2: zero_2_step,
        }
        address = stack.enter_context(local_server()).address
        for (name, model), servers in zip(ours.items(), (None, address), strict=True):
            optimizers[name] = stack.enter_context(
                farstep.AdamW(
                    model.named_parameters(), **ADAMW, max_grad_norm=MAX_GRAD_NORM, servers=servers
                )
            )
            cases[name] = partial(farstep_step, name)
            cases[f"{name}: zero_grad"] = partial(seconds, optimizers[name].zero_grad)
        times = interleave(cases, ROUNDS)
    torch.distributed.destroy_process_group()
    reflow.check_both_passes_ran()
    for model in ours.values():
        check_same_work(model, theirs)
    return times


def run() -> list[Row]:
    threads = default_threads()
    torch.set_num_threads(threads)
    times = measure(threads)
    rows = []
    for (name, peer), least in TARGETS.items():
        # engine.step() drops the gradients too.
        ours = times[name] + (times[f"{name}: zero_grad"] if peer == ZERO_2 else 0)
        speedup = times[peer] / ours
        detail = (
            f"{PARAMETERS / ours / 1e6:,.0f} against {PARAMETERS / times[peer] / 1e6:,.0f} "
            f"M parameters/s, {PARAMETERS // MI} Mi parameters, {threads} threads"
        )
        measured = f"{name} against {peer}"
        rows.append(Row(measured, speedup, "x", f">= {least}x", speedup >= least, detail))
    return rows
