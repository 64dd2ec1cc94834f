"""Saves and loads on a simulated NVMe disk: this one, throttled by the kernel.

A virtual disk may be as fast as a copy in memory, and then the cores limit `checkpoints`. The
trainer, its server and the bare transfers all run under the same limits.
"""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import cgroups
from checkpoints import ROUNDS, Trainer, raw_read, raw_write, speed_row
from harness import Row, disk_folder, interleave
from processes import local_server
from spill import SLOW_READ, SLOW_WRITE


def measure(root: Path) -> dict[str, float]:
    with local_server([f"--data-dir={root}/data"]) as server:
        trainer = Trainer(server.address, server.pid)
        shared, elsewhere = root / "data/saved", root / "saved"
        cases = {
            "write": partial(raw_write, root / "raw", 4),
            "Save by the server": partial(trainer.save, shared),
            "Save through the trainer": partial(trainer.save, elsewhere),
            "read": partial(raw_read, shared, 4),
            "Load by the server": partial(trainer.load, shared, True),
            "Load through the trainer": partial(trainer.load, elsewhere, True),
        }
        times = interleave({**cases}, ROUNDS)
        trainer.optimizer.close()
    return times


def run() -> list[Row]:
    with (
        disk_folder() as root,
        cgroups.limited(cgroups.disk_rates(root, SLOW_READ, SLOW_WRITE)) as launcher,
    ):
        if launcher is None:
            print("No cgroup can slow this disk down, so that case is left out", file=sys.stderr)
            return []
        times = json.loads(subprocess.check_output([*launcher, sys.executable, __file__, root]))
    disk = {"Save": times.pop("write"), "Load": times.pop("read")}
    return [
        speed_row(f"Simulated disk: {name.lower()}", elapsed, disk[name.split()[0]])
        for name, elapsed in times.items()
    ]


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1]))))
