"""A job of four times its server's memory, under a real cap, against the disk's own rates.

The disk's rates are the best of 1, 4 and 16 streams of direct transfers, in a file of the same
size. A virtual disk is fastest with one buffer that stays in the cache. A smaller pool would gain a
little there, but would leave a real disk's queues short.
"""

import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cgroups
import farstep
from harness import Row, disk_folder, interleave
from processes import local_server, peak_memory, server_status
from workload import MI, make_parameters, seconds

# For the whole process. The server takes its budget from it, as it would in a container.
CAP = 2048 * MI
SIZES = [4 * MI] * 147  # At 14 bytes each, just over four times the cap.
PAGE = 3 * MI
STREAMS = (1, 4, 16)
STEPS = 2
ROUNDS = 3
TARGET = 80
# Bytes a second of a PCIe 3 NVMe disk. The kernel limits each direction apart from the other.
SLOW_READ, SLOW_WRITE = 3_000_000_000, 2_000_000_000


class RawDisk:
    """Direct transfers of pages, with no other work, in a file as large as the server's."""

    def __init__(self, path: Path, size: int) -> None:
        self._file = os.open(path, os.O_DIRECT | os.O_RDWR | os.O_CREAT)
        self._size = size
        os.posix_fallocate(self._file, 0, size)
        # In huge pages, like the server's buffers, since small ones slow a virtual disk down.
        self._memory = mmap.mmap(-1, 4 * MI * max(STREAMS), flags=mmap.MAP_PRIVATE)
        self._memory.madvise(mmap.MADV_HUGEPAGE)
        self._memory.write(os.urandom(len(self._memory)))

    def sweep(self, write: bool, streams: int) -> float:
        def stream(index: int) -> None:
            page = memoryview(self._memory)[4 * MI * index :][:PAGE]
            for offset in range(index * PAGE, self._size, streams * PAGE):
                if (os.pwritev if write else os.preadv)(self._file, [page], offset) != PAGE:
                    raise OSError("a transfer was cut short")

        with ThreadPoolExecutor(streams) as pool:
            return seconds(lambda: list(pool.map(stream, range(streams))))


def settled_step(optimizer: farstep.AdamW, address: str) -> float:
    # One step first, so that each timed one pays for the writes that the last left behind.
    optimizer.step()
    elapsed = seconds(lambda: [optimizer.step() for _ in range(STEPS)]) / STEPS
    while (now := server_status(address))["spill_written"] < now["spill_read"] + now["spill_used"]:
        pass
    return elapsed


def on_a_slower_disk(folder: Path) -> list[Row]:
    limits = cgroups.memory(CAP) + cgroups.disk_rates(folder, SLOW_READ, SLOW_WRITE)
    with cgroups.limited(limits) as launcher:
        if launcher is None:
            print("No cgroup can slow this disk down, so that case is left out", file=sys.stderr)
            return []
        with (
            local_server([f"--spill-dir={folder}"], launcher=launcher) as server,
            farstep.AdamW(make_parameters(SIZES), servers=server.address, max_grad_norm=1) as opt,
        ):
            least = server_status(server.address)["spill_used"] / SLOW_WRITE
            step = interleave({"": partial(settled_step, opt, server.address)}, ROUNDS)[""]
    speed = 100 * least / step
    measure = "The same, simulated: against the writes alone, throttled to 2 GB/s"
    detail = f"{step:.2f} s against {least:.2f} s; reads throttled to 3 GB/s"
    return [Row(measure, speed, "%", f">= {TARGET}", speed >= TARGET, detail)]


def on_this_disk(folder: Path) -> list[Row]:
    rlimit = ["prlimit", f"--data={CAP}"]
    with (
        cgroups.limited(cgroups.memory(CAP)) as launcher,
        local_server([f"--spill-dir={folder}"], launcher=launcher or rlimit) as server,
    ):
        optimizer = farstep.AdamW(make_parameters(SIZES), servers=server.address, max_grad_norm=1)
        spilled = server_status(server.address)["spill_used"]
        raw = RawDisk(folder / "raw", spilled)
        cases = {
            f"{name} {streams}": partial(raw.sweep, name == "write", streams)
            for name in ("write", "read")
            for streams in STREAMS
        }
        step = partial(settled_step, optimizer, server.address)
        times = interleave({**cases, "step": step}, ROUNDS)
        peak = peak_memory(server.pid)
        optimizer.close()

    read, write = (min(times[f"{name} {n}"] for n in STREAMS) for name in ("read", "write"))
    speed = 100 * (read + write) / times["step"]
    state = 14 * sum(SIZES)
    rates = f"reads {spilled / read / 1e9:.2f} GB/s, writes {spilled / write / 1e9:.2f} GB/s"
    return [
        Row(
            "A spilled step against the disk's reads and writes",
            speed,
            "%",
            f">= {TARGET}",
            speed >= TARGET,
            f"{times['step']:.2f} s against {read + write:.2f} s; {rates}",
        ),
        Row(
            f"The job's state against the server's cap, {'a cgroup' if launcher else 'an rlimit'}",
            state / CAP,
            "x",
            ">= 4",
            state >= 4 * CAP > 4 * peak,
            f"{spilled / MI:,.0f} of {state / MI:,.0f} MiB on disk; peak {peak / MI:,.0f} MiB",
        ),
    ]


def run() -> list[Row]:
    with disk_folder() as folder:
        speed, size = on_this_disk(folder)
        return [speed, *on_a_slower_disk(folder), size]
