"""A run that any version of the client can make. It saves what it saw as FOLDER/seen.pt.

Usage: trainer.py FOLDER, with two servers in FARSTEP_SERVERS.
"""

import json
import subprocess
import sys
from pathlib import Path

import torch
from stored import state_of
from torch import nn

import farstep


def start(seed, **options):
    torch.manual_seed(seed)
    # The first weight has two chunks, so both servers hold some of it.
    model = nn.Sequential(nn.Linear(600, 500), nn.Tanh(), nn.Linear(500, 3)).bfloat16()
    options = {"lr": 0.01, "max_grad_norm": 0.5, "loss_scale": "dynamic", **options}
    return model, farstep.AdamW(model.named_parameters(), job="run", timeout=60, **options)


def step(model, optimizer, passes=1, factor=1.0):
    for _ in range(passes):
        loss = model(torch.randn(2, 600).bfloat16()).float().square().mean()
        optimizer.scale(factor * loss).backward()
    optimizer.step()
    optimizer.zero_grad()
    report = optimizer.last_step
    return report.step, report.skipped, report.grad_norm, report.loss_scale


def main(folder):
    states, reports = {}, []
    model, first = start(0)
    first.user_state = b"kept"
    reports += [step(model, first), step(model, first, factor=torch.inf), step(model, first)]
    with torch.no_grad():
        model[0].weight[::7] = 0.25
    reports.append(step(model, first))
    first.save(folder / "checkpoint")
    states["saved"] = state_of(first)
    status = json.loads(subprocess.check_output(["farstep", "status", "--json"]))

    model, second = start(1, resume=True, delta=True)
    states["taken over"] = state_of(second)
    resumed = second.resumed, second.user_state
    fenced = False
    try:
        first.step()
    except farstep.AbortedError:
        fenced = True
    farstep.overlap(model, second)
    reports += [step(model, second, passes=2) for _ in range(2)]
    moved = second.move(second.servers[:1])
    reports.append(step(model, second))
    states["trained"] = state_of(second)
    second.load(folder / "checkpoint")
    states["loaded"] = state_of(second)
    second.close(delete=True)

    seen = {"package": farstep.__file__, "status": status, "states": states, "reports": reports}
    torch.save({**seen, "resumed": resumed, "fenced": fenced, "moved": moved}, folder / "seen.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
