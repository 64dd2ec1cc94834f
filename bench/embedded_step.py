"""A step on this host, embedded or through a server, against DeepSpeed's ZeRO-2 offload.

All are in bf16, with clipping.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

import farstep
from harness import Row, interleave
from processes import default_threads, local_server
from workload import MI, make_parameters, seconds

SIZES = [4 * MI] * 32
ROUNDS = 11
TARGET = 1.5
ADAMW: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
MAX_GRAD_NORM = 1.0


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


def run() -> list[Row]:
    threads = default_threads()
    torch.set_num_threads(threads)
    ours, theirs = {name: Model() for name in ("Embedded", "Same-host server's")}, Model()
    engine = make_engine(theirs)

    def farstep_step(model: Model, optimizer: farstep.AdamW) -> float:
        model().backward()
        # engine.step() drops the gradients too.
        return seconds(optimizer.step) + seconds(optimizer.zero_grad)

    def deepspeed_step() -> float:
        engine.backward(engine())
        return seconds(engine.step)

    cases: dict[str, Callable[[], float]] = {"deepspeed": deepspeed_step}
    with ExitStack() as stack:
        address = stack.enter_context(local_server()).address
        for (name, model), servers in zip(ours.items(), (None, address), strict=True):
            optimizer = farstep.AdamW(
                model.named_parameters(), **ADAMW, max_grad_norm=MAX_GRAD_NORM, servers=servers
            )
            cases[name] = partial(farstep_step, model, stack.enter_context(optimizer))
        times = interleave(cases, ROUNDS)
    torch.distributed.destroy_process_group()

    rate = {name: sum(SIZES) / time / 1e6 for name, time in times.items()}
    rows = []
    for name, model in ours.items():
        check_same_work(model, theirs)
        speedup = rate[name] / rate["deepspeed"]
        detail = (
            f"{rate[name]:,.0f} against {rate['deepspeed']:,.0f} M parameters/s, "
            f"{sum(SIZES) // MI} Mi parameters, {threads} threads"
        )
        measure = f"{name} step rate against DeepSpeed ZeRO-2 offload"
        rows.append(Row(measure, speedup, "x", f">= {TARGET}x", speedup >= TARGET, detail))
    return rows
