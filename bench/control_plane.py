"""What a step costs apart from its gradients and weights, with 64 real servers and 512 ranks.

Traffic is all that crosses the loopback device, headers included. It is counted once, although it
is both sent and received here. Rank 0 has a process to itself.
"""

import subprocess
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from harness import Row, built
from processes import local_server

SERVERS = 64
RANKS = 512
SMALLER = 4  # The run that shows the growth has so many times fewer of both.
RANKS_TO_A_PROCESS = 64
STATE_BYTES = 10 << 10
TENSORS = 300
WARM_UP, STEPS = 10, 40
TARGET_MB = 20
TARGET_MS = 50


@dataclass
class Cost:
    """Of one step."""

    megabytes: float
    leader_ms: float
    server_ms: float
    leader_threads: int
    server_threads: int


def cpu_ms(pid: int) -> float:
    clock = (~pid << 3) | 2  # As clock_getcpuclockid gives it.
    return 1e3 * time.clock_gettime(clock)


def threads(pid: int) -> int:
    return len(list(Path(f"/proc/{pid}/task").iterdir()))


def loopback_bytes() -> int:
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def measure(servers: int, ranks: int, replicas: int) -> Cost:
    with ExitStack() as stack:
        flags = ["--threads=1", "--no-shm", "--memory=64MiB"]
        running = [stack.enter_context(local_server(flags)) for _ in range(servers)]

        def start(first: int, count: int) -> subprocess.Popen[str]:
            numbers = (first, count, ranks, replicas, STATE_BYTES, TENSORS, WARM_UP + STEPS + 2)
            command = [str(built("light_ranks")), *map(str, numbers), *(s.address for s in running)]
            pipe = subprocess.PIPE
            process = stack.enter_context(
                subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
            )
            stack.callback(process.kill)
            return process

        leader = start(0, 1)
        assert leader.stdout
        join_info = leader.stdout.readline()
        for first in range(1, ranks, RANKS_TO_A_PROCESS):
            others = start(first, min(RANKS_TO_A_PROCESS, ranks - first))
            print(join_info, file=others.stdin, flush=True)

        pids = [leader.pid, *(server.pid for server in running)]
        readings = []
        for steps in (WARM_UP, STEPS):
            if not all(leader.stdout.readline() for _ in range(steps)):
                raise RuntimeError("rank 0 has failed; its error is above")
            readings.append([loopback_bytes() / 1e6, *map(cpu_ms, pids)])
        counts = list(map(threads, pids))
    megabytes, leader_ms, *server_ms = ((b - a) / STEPS for a, b in zip(*readings, strict=True))
    return Cost(megabytes, leader_ms, max(server_ms), counts[0], max(counts[1:]))


def rows_for(replicas: int) -> list[Row]:
    small = measure(SERVERS // SMALLER, RANKS // SMALLER, replicas)
    full = measure(SERVERS, RANKS, replicas)
    rows = []
    growths = []
    for what, field, unit, target in (
        ("Control traffic", "megabytes", "MB", TARGET_MB),
        ("CPU time of rank 0", "leader_ms", "ms", TARGET_MS),
        ("CPU time of the busiest server", "server_ms", "ms", TARGET_MS),
    ):
        value, before = getattr(full, field), getattr(small, field)
        growths.append(value / before)
        detail = f"{before:.1f} {unit} with {SERVERS // SMALLER} servers, {RANKS // SMALLER} ranks"
        measure_name = f"{what} a step, replicas={replicas}"
        rows.append(Row(measure_name, value, unit, f"< {target} {unit}", value < target, detail))
    detail = (
        f"threads of rank 0: {small.leader_threads} to {full.leader_threads}; "
        f"of a server: {small.server_threads} to {full.server_threads}"
    )
    name = f"Their largest growth for {SMALLER}x the servers and ranks, replicas={replicas}"
    return [*rows, Row(name, max(growths), "x", f"<= {SMALLER}x", max(growths) <= SMALLER, detail)]


def run() -> list[Row]:
    if len(list(Path("/sys/class/net").glob("e*"))) > 0:
        raise SystemExit("this benchmark needs a network namespace of its own; use ./dev bench")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    return rows_for(1) + rows_for(2)
