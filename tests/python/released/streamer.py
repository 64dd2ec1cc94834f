"""A streamed run with frozen weights, for any version of the client. It prints its losses.

Usage: streamer.py JOB FIRST_STEP, with two servers in FARSTEP_SERVERS. It resumes JOB if it can.
"""

import json
import os
import sys

import torch
from torch import nn

import farstep


def main(job, first_step):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(701, 701) for _ in range(6))).bfloat16()
    for layer in model:
        layer.weight.requires_grad_(False)
    servers = os.environ["FARSTEP_SERVERS"].split(",")
    options = {"job": job, "resume": "auto", "timeout": 60}
    losses = []
    with farstep.AdamW(model.named_parameters(), lr=0.01, **options) as optimizer:
        farstep.stream_weights(model, optimizer, "3MiB", device="cpu")
        for step in range(first_step, first_step + 2):
            loss = model(torch.full((1, 701), step + 1.0).bfloat16()).float().square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            optimizer.move(servers[: 1 + step % 2])
            losses.append(loss.item())
    print(json.dumps({"package": farstep.__file__, "losses": losses}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
