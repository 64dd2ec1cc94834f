"""A job of four times its server's memory, under a real cap, against the disk's own rates."""

import json
import mmap
import os
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import farstep
from harness import Row, disk_folder, interleave
from processes import local_server, peak_memory
from workload import MI, make_parameters, seconds

# For the whole process. The server takes its budget from it, as it would in a container.
CAP = 2048 * MI
SIZES = [4 * MI] * 147  # At 14 bytes each, just over four times the cap.
PAGE = 3 * MI
STREAMS = (1, 4, 16)
STEPS = 2
ROUNDS = 3
TARGET = 80


def new_cgroup() -> Path | None:
    """One with a limit of CAP, below this process's own, if the system allows that."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        limit = {"memory": "memory.limit_in_bytes", "": "memory.max"}.get(controllers)
        if limit is None:
            continue
        group = Path(f"/sys/fs/cgroup/{controllers}{own}/farstep-bench-{os.getpid()}")
        try:
            group.mkdir()
        except OSError:
            continue
        if (group / limit).exists():
            (group / limit).write_text(str(CAP))
            return group
        group.rmdir()
    return None


@contextmanager
def capped() -> Iterator[tuple[str, list[str]]]:
    """Yields the kind of cap, and what runs a command under it."""
    group = new_cgroup()
    if group is None:
        yield "an rlimit", ["prlimit", f"--data={CAP}"]
        return
    try:
        yield "a cgroup", ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', str(group)]
    finally:
        group.rmdir()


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


def status(address: str) -> dict[str, int]:
    output = subprocess.check_output(["farstep", "status", "--servers", address, "--json"])
    server: dict[str, int] = json.loads(output)["servers"][0]
    return server


def run() -> list[Row]:
    with (
        disk_folder() as folder,
        capped() as (kind, launcher),
        local_server([f"--spill-dir={folder}"], launcher=launcher) as server,
    ):
        optimizer = farstep.AdamW(make_parameters(SIZES), servers=server.address, max_grad_norm=1)
        spilled = status(server.address)["spill_used"]
        raw = RawDisk(folder / "raw", spilled)

        def step() -> float:
            # One step first, so that each timed one pays for the writes that the last left behind.
            optimizer.step()
            return seconds(lambda: [optimizer.step() for _ in range(STEPS)]) / STEPS

        def settled_step() -> float:
            elapsed = step()
            while (now := status(server.address))["spill_written"] < now["spill_read"] + spilled:
                pass
            return elapsed

        cases = {
            f"{name} {streams}": partial(raw.sweep, name == "write", streams)
            for name in ("write", "read")
            for streams in STREAMS
        }
        times = interleave({**cases, "step": settled_step}, ROUNDS)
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
            f"The job's state against the server's cap, {kind}",
            state / CAP,
            "x",
            ">= 4",
            state >= 4 * CAP > 4 * peak,
            f"{spilled / MI:,.0f} of {state / MI:,.0f} MiB on disk; peak {peak / MI:,.0f} MiB",
        ),
    ]
