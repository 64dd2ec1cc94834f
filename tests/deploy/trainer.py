"""Takes a step on $FARSTEP_SERVERS, alone or under torchrun, and prints where it did, as JSON."""

import argparse
import json
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

import farstep


def agreed(seen: bool) -> bool:
    """Whether any rank has seen it."""
    votes = torch.tensor(int(seen))
    if dist.is_initialized():
        dist.all_reduce(votes)
    return bool(votes)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--save", metavar="FOLDER")
    parser.add_argument("--job", help="leave the job on the servers under this name")
    parser.add_argument("--stay", action="store_true", help="then wait to be killed")
    parser.add_argument("--until", type=Path, help="then step until this exists")
    arguments = parser.parse_args()
    # Servers in the folder's group may then write to it.
    os.umask(0o002)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    weights = torch.nn.Parameter(torch.ones(1 << 20))
    with farstep.AdamW([weights], lr=0.1, weight_decay=0, job=arguments.job, timeout=60) as opt:
        weights.grad = torch.full_like(weights, 1 + 2 * rank)
        opt.step()
        torch.testing.assert_close(weights.detach(), torch.full_like(weights, 0.9))
        moment = opt.read_state(weights)["exp_avg"]
        torch.testing.assert_close(moment, torch.full_like(weights, 0.1 * ranks))
        if arguments.save:
            opt.save(arguments.save)
        if rank == 0:
            print(json.dumps({"servers": opt.servers, "ranks": ranks}), flush=True)
        while arguments.until and not agreed(arguments.until.exists()):
            # With one gradient throughout, each of Adam's steps is as long as the learning rate.
            before = weights.detach().clone()
            weights.grad = torch.full_like(weights, 1 + 2 * rank)
            opt.step()
            torch.testing.assert_close(weights.detach(), before - 0.1, atol=1e-3, rtol=1e-5)
            time.sleep(0.1)
        if arguments.stay:
            signal.pause()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
