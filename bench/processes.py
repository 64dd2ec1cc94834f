"""Server processes for benchmarks, and the memory that a process uses."""

import json
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Runs a command with a /sys that shows its own network namespace, which is where UCX looks.
OWN_DEVICES = ["unshare", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "sh"]


@dataclass(frozen=True)
class Server:
    address: str
    pid: int


@contextmanager
def running(command: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yields a program's process id and its first line of output, once it has printed that."""
    # setpriv has the kernel stop it if the benchmark is killed.
    tied = ["setpriv", "--pdeathsig", "TERM", *command]
    with subprocess.Popen(tied, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            if not (line := process.stdout.readline()):
                raise RuntimeError(f"{' '.join(command)} did not start; its errors are above")
            yield process.pid, line
        finally:
            process.terminate()


@contextmanager
def local_server(
    flags: Sequence[str] = (), listen: str = "127.0.0.1:0", launcher: Sequence[str] = ()
) -> Iterator[Server]:
    with running([*launcher, "farstep", "serve", "--listen", listen, *flags]) as (pid, line):
        yield Server(line.split()[-1], pid)


def phase_seconds(address: str, transport: str, size: int, rounds: int = 1) -> dict[str, float]:
    """What `farstep bench` measures for `size` bytes of bf16 weights."""
    flags = [f"--servers={address}", f"--transport={transport}", f"--size={size}"]
    output = subprocess.check_output(["farstep", "bench", *flags, f"--rounds={rounds}", "--json"])
    together = json.loads(output)["together"]
    return {phase: together[f"{phase}_seconds"] for phase in ("push", "update", "pull")}


def server_status(address: str) -> dict[str, Any]:
    output = subprocess.check_output(["farstep", "status", "--servers", address, "--json"])
    server: dict[str, Any] = json.loads(output)["servers"][0]
    return server


def default_threads() -> int:
    """The number of workers that a server, embedded or not, uses on this machine."""
    with local_server() as server:
        return int(server_status(server.address)["threads"])


def peak_memory(pid: int) -> int:
    """The most bytes that have been resident at once."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM:"))


def reset_peak_memory(pid: int) -> None:
    """Lowers the peak to what is resident now."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
