"""The payload that gRPC and UCX carry over a simulated link, against plain TCP."""

import os
import socket
import statistics
import sys
from collections import defaultdict

import plain_tcp
from harness import Row
from links import distant_server
from processes import phase_seconds, running

BITS_PER_SECOND = 2e9
BYTES = 128 << 20
ROUNDS = 3
TARGET = 90


def measure(delay: float) -> list[Row]:
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    with distant_server(BITS_PER_SECOND, delay, ucx=True) as server:
        far_end = ["nsenter", "-t", str(server.pid), "--net", sys.executable, plain_tcp.__file__]
        host = server.address.partition(":")[0]
        with running(far_end), socket.create_connection((host, plain_tcp.PORT)) as connection:
            plain_tcp.exchange(connection, BYTES, BYTES)
            for _ in range(ROUNDS):
                times["tcp", "push"].append(plain_tcp.exchange(connection, BYTES, 1))
                times["tcp", "pull"].append(plain_tcp.exchange(connection, 0, BYTES))
                for transport in ("grpc", "ucx"):
                    for phase, seconds in phase_seconds(server.address, transport, BYTES).items():
                        times[transport, phase].append(seconds)

    rate = {case: 8 * BYTES / statistics.median(samples) / 1e9 for case, samples in times.items()}
    link = f"2 Gb/s, {delay * 1e3:g} ms each way" if delay else "2 Gb/s"
    rows = []
    for transport in ("grpc", "ucx"):
        percent = min(100 * rate[transport, way] / rate["tcp", way] for way in ("push", "pull"))
        detail = ", ".join(
            f"{way} {rate[transport, way]:.2f} against {rate['tcp', way]:.2f} Gb/s"
            for way in ("push", "pull")
        )
        name = f"Payload against plain TCP, {transport}, simulated {link}"
        rows.append(Row(name, percent, "%", f">= {TARGET}%", percent >= TARGET, detail))
    return rows


def run() -> list[Row]:
    # UCX would otherwise find that both ends share a host's memory.
    os.environ["UCX_TLS"] = "tcp"
    return measure(0) + measure(0.001)
