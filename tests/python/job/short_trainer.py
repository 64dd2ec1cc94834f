"""short_trainer.py RESOURCE WHEN TRANSPORT FOLDER SERVERS SPARE...

For each SPARE, forks a trainer that may have only that many more threads or descriptors, from its
"start" or once it is "open". Prints how each has ended, as JSON.
"""

import contextlib
import json
import os
import resource
import signal
import sys
from pathlib import Path

import torch

import farstep

SECONDS = 30


def limit(kind, spare):
    if kind == "threads":
        threads = len(list(Path("/proc/self/task").iterdir()))
        resource.setrlimit(resource.RLIMIT_NPROC, (threads + spare,) * 2)
        return
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.dup(0))
    for descriptor in taken[:spare]:
        os.close(descriptor)


def train(params, spare):
    kind, when, transport, folder, servers = sys.argv[1:6]
    options = {"servers": servers, "transport": transport} if servers else {}
    if when == "start":
        limit(kind, spare)
    with farstep.AdamW(params, timeout=1, **options) as optimizer:
        if when == "open":
            limit(kind, spare)
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
        optimizer.save(f"{folder}/{spare}")


def run(params, spare, report):
    signal.alarm(SECONDS)
    if sys.argv[1] == "threads":
        # The limit counts all of a user's threads, and does not bind root.
        os.setuid(2_000_000 + os.getpid())
    try:
        train(params, spare)
        os.write(report, b"finished")
    except Exception as error:
        os.write(report, repr(error).encode())
    os._exit(0)


def main():
    # OpenMP's threads do not survive a fork, and a child would wait for them for ever.
    torch.set_num_threads(1)
    params = [torch.nn.Parameter(torch.ones(262_144).bfloat16()) for _ in range(4)]
    # Finishes PyTorch's lazy imports.
    torch.optim.AdamW(params).step()
    children = {}
    for spare in map(int, sys.argv[6:]):
        reader, writer = os.pipe()
        if (pid := os.fork()) == 0:
            run(params, spare, writer)
        os.close(writer)
        children[spare] = pid, reader
    ends = {}
    for spare, (pid, reader) in children.items():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        ends[spare] = f"status {status}" if status else os.read(reader, 4096).decode()
    print(json.dumps(ends))


if __name__ == "__main__":
    main()
