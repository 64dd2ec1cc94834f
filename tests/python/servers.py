"""Real `farstep` processes, and what tests ask of them."""

import json
import os
import select
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

CHUNK = 262_144
MIB = 1 << 20
# No passing test waits this long: it only turns a hang into a failure.
PATIENCE = 60
# The kernel kills the command if the test run dies, so none is left behind.
TIED_TO_PARENT = ["setpriv", "--pdeathsig", "KILL"]


class Transport(NamedTuple):
    environment: dict
    status_name: str  # How its name begins in `farstep status`.


TRANSPORTS = {
    "grpc": Transport({"FARSTEP_TRANSPORT": "grpc"}, "grpc"),
    "shm": Transport({"FARSTEP_TRANSPORT": "shm"}, "shm"),
    "ucx_tcp": Transport({"FARSTEP_TRANSPORT": "ucx", "UCX_TLS": "tcp"}, "ucx tcp/lo"),
    "ucx_shm": Transport({"FARSTEP_TRANSPORT": "ucx", "UCX_TLS": "sm"}, "ucx sysv/memory"),
}


def run_command(*args, program=("farstep",), env=None):
    return subprocess.run(
        [*TIED_TO_PARENT, *program, *args],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)


def read_line(process):
    ready, _, _ = select.select([process.stdout], [], [], PATIENCE)
    return process.stdout.readline() if ready else ""


def addresses(servers):
    return [server.address for server in servers]


def status(servers):
    result = run_command("status", "--servers", ",".join(addresses(servers)), "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)["servers"]


def parameters_on(servers):
    return [sum(job["parameters"] for job in entry["jobs"]) for entry in status(servers)]


class Server:
    """A `farstep serve` process that is ready for calls. `memory=None` leaves the default."""

    def __init__(self, *args, listen="127.0.0.1:0", memory="1GiB", program=("farstep",), env=None):
        descriptor, name = tempfile.mkstemp(prefix="farstep-", suffix=".log")
        self._log = Path(name)
        budget = ["--memory", memory] if memory else []
        if os.environ.get("FARSTEP_TRANSPORT") == "ucx":
            args += ("--ucx",)
        self.process = subprocess.Popen(
            [*TIED_TO_PARENT, *program, "serve", "--listen", listen, *budget, *args],
            env={**os.environ, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=descriptor,
            text=True,
        )
        os.close(descriptor)
        self.pid = self.process.pid
        line = read_line(self.process)
        if not line.startswith("listening on "):
            log = self.log()
            self.kill()
            raise AssertionError(f"the server did not start; it printed {line!r} and logged\n{log}")
        self.address = line.removeprefix("listening on ").strip()

    def log(self):
        return self._log.read_text()

    def status(self):
        return status([self])[0]

    def jobs(self):
        return self.status()["jobs"]

    def executable(self):
        """The binary itself: the command on PATH may be a launcher."""
        return Path(f"/proc/{self.pid}/exe").readlink()

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
        self._log.unlink(missing_ok=True)
