"""A gradient push over gRPC against the same bytes over plain TCP, on loopback.

A push copies each byte three times and sums its square, where plain TCP copies it twice.
"""

import json
import subprocess

from harness import Row, built
from processes import local_server

PARAMETERS = 128 << 20
ROUNDS = 15
TARGET_PERCENT = 70


def run() -> list[Row]:
    program = built("push_bench")
    if not program.exists():
        raise SystemExit(f"{program} is missing; ./dev bench builds it")
    with local_server() as server:
        output = subprocess.check_output([program, server.address, str(PARAMETERS), str(ROUNDS)])
    result = json.loads(output)
    grpc, tcp = (result["bytes"] / result[key] / 1e9 for key in ("grpc_seconds", "tcp_seconds"))
    percent = 100 * grpc / tcp
    return [
        Row(
            measure="Push rate, gRPC against plain TCP",
            value=percent,
            unit="%",
            target=f">= {TARGET_PERCENT}%",
            met=percent >= TARGET_PERCENT,
            detail=f"{grpc:.2f} against {tcp:.2f} GB/s",
        )
    ]
