"""Steps that change few weights, for any version of the client. It prints what it pulled.

Usage: rare_changes.py SERVER. It resumes the job `run` if it can.
"""

import json
import sys

import torch

import farstep


def shares_pulled(server):
    """For each step but the first, its pull's bytes over those of the weights."""
    torch.manual_seed(0)
    weight = torch.nn.Parameter((0.02 * torch.randn(300_000)).bfloat16())
    options = {"job": "run", "resume": "auto", "timeout": 60, "transport": "grpc", "delta": True}
    shares = []
    with farstep.AdamW([weight], lr=2e-7, servers=server, **options) as optimizer:
        for _ in range(3):
            weight.grad = torch.ones_like(weight)
            optimizer.step()
            shares.append(optimizer.last_step.bytes_pulled / weight.nbytes)
            # Reading the state adopts edits, which would hide a weight that was pulled wrongly.
            pulled = weight.detach().clone()
            assert torch.equal(pulled, optimizer.read_state(weight)["master"].bfloat16())
    return shares[1:]


if __name__ == "__main__":
    print(json.dumps({"package": farstep.__file__, "shares": shares_pulled(sys.argv[1])}))
