"""Saves and loads against the disk's own speed, their memory, and a background save's stall.

The disk's speed is the better of one and four streams of direct transfers: writes of random blocks
with a sync, and reads of the checkpoint's own files. Each stream has one block, which stays in the
cache, and a virtual disk is fastest so. One row compares with reads that fill as much memory as a
load does.
"""

import mmap
import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import farstep
from harness import Row, disk_folder, interleave
from processes import local_server, peak_memory, reset_peak_memory
from workload import MI, make_parameters, seconds

SIZES = [4 * MI] * 64
BYTES = 12 * sum(SIZES)
BLOCK = 4 * MI
ROUNDS = 3
SPEED_TARGET = 80
MEMORY_TARGET = 5
STALL_TARGET = 20


def new_block(size: int = BLOCK) -> mmap.mmap:
    """In huge pages, like Farstep's buffers, since small ones slow a virtual disk down."""
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    block.madvise(mmap.MADV_HUGEPAGE)
    return block


def clear(folder: Path) -> None:
    """Waits for the disk, so that no case pays for a removal."""
    shutil.rmtree(folder, ignore_errors=True)
    os.sync()


def raw_write(folder: Path, streams: int) -> float:
    """Direct writes of random blocks, with no other work."""

    def write(path: Path, block: mmap.mmap) -> None:
        file = os.open(path, os.O_DIRECT | os.O_WRONLY | os.O_CREAT)
        for offset in range(0, BYTES // streams, BLOCK):
            os.pwritev(file, [block], offset)
        os.fsync(file)
        os.close(file)

    folder.mkdir()
    paths = [folder / f"raw-{index}" for index in range(streams)]
    blocks = [new_block() for _ in paths]
    for block in blocks:
        block.write(os.urandom(BLOCK))
    with ThreadPoolExecutor(streams) as pool:
        elapsed = seconds(lambda: list(pool.map(write, paths, blocks)))
    clear(folder)
    return elapsed


def raw_read(folder: Path, streams: int) -> float:
    """Direct reads of a checkpoint's own files, so that any cache below the system has both."""

    def read(path: Path) -> None:
        file, block = os.open(path, os.O_DIRECT | os.O_RDONLY), new_block()
        for offset in range(0, path.stat().st_size, BLOCK):
            os.preadv(file, [block], offset)
        os.close(file)

    with ThreadPoolExecutor(streams) as pool:
        return seconds(lambda: list(pool.map(read, folder.glob("*.safetensors"))))


def filling_read(folder: Path, memory: mmap.mmap) -> float:
    """As raw_read with four streams, but each block has a place of its own."""
    places = iter(range(0, len(memory), BLOCK))

    def read(path: Path) -> None:
        file = os.open(path, os.O_DIRECT | os.O_RDONLY)
        for offset in range(0, path.stat().st_size, BLOCK):
            os.preadv(file, [memoryview(memory)[next(places) :][:BLOCK]], offset)
        os.close(file)

    with ThreadPoolExecutor(4) as pool:
        return seconds(lambda: list(pool.map(read, folder.glob("*.safetensors"))))


class Trainer:
    """Also notes the most memory that a save or a load adds to it and its server together."""

    def __init__(self, address: str, server: int) -> None:
        self._pids = (server, os.getpid())
        self._make = partial(farstep.AdamW, make_parameters(SIZES), servers=address)
        self.optimizer = self._make()
        self.extra = 0
        self.steady = peak_memory(server)

    def _measure(self, work: Callable[[], object]) -> float:
        for pid in self._pids:
            reset_peak_memory(pid)
        before = sum(map(peak_memory, self._pids))
        elapsed = seconds(work)
        self.extra = max(self.extra, sum(map(peak_memory, self._pids)) - before)
        return elapsed

    def save(self, folder: Path) -> float:
        clear(folder)
        self.optimizer.step()
        return self._measure(lambda: self.optimizer.save(folder))

    def load(self, folder: Path, fresh: bool) -> float:
        if fresh:
            self.optimizer.close()
            self.optimizer = self._make()
        return self._measure(lambda: self.optimizer.load(folder))

    def step(self, compute: float, folder: Path | None) -> float:
        """The time from one step's end to the next one's, apart from the compute."""
        if folder:
            shutil.rmtree(folder)
        start = time.perf_counter()
        pending = self.optimizer.save(folder, wait=False) if folder else None
        time.sleep(compute)
        self.optimizer.step()
        elapsed = time.perf_counter() - start - compute
        if pending:
            pending.wait()
        return elapsed


def speed_row(measure: str, elapsed: float, disk: float, target: int = SPEED_TARGET) -> Row:
    share = 100 * disk / elapsed
    detail = f"{BYTES / elapsed / 1e9:.2f} against {BYTES / disk / 1e9:.2f} GB/s"
    return Row(measure, share, "%", f">= {target}%" if target else "", share >= target, detail)


def run() -> list[Row]:
    with disk_folder() as root, local_server([f"--data-dir={root}/data"]) as server:
        trainer = Trainer(server.address, server.pid)
        shared, elsewhere = root / "data/saved", root / "saved"
        writes: dict[str, Callable[[], float]] = {
            "write 1": partial(raw_write, root / "raw", 1),
            "save": partial(trainer.save, shared),
            "write 4": partial(raw_write, root / "raw", 4),
            "streamed save": partial(trainer.save, elsewhere),
        }
        times = interleave(writes, ROUNDS)
        reads: dict[str, Callable[[], float]] = {
            **{f"read {n}": partial(raw_read, shared, n) for n in (1, 4)},
            # The last block of each file is partly empty.
            "filling read": partial(filling_read, shared, new_block(BYTES + 32 * BLOCK)),
            "load": partial(trainer.load, shared, True),
            "streamed load": partial(trainer.load, elsewhere, True),
            "checked load": partial(trainer.load, shared, False),
        }
        times |= interleave(reads, ROUNDS)
        compute = 1.25 * times["save"]
        steps: dict[str, Callable[[], float]] = {
            "plain": partial(trainer.step, compute, None),
            "saving": partial(trainer.step, compute, shared),
        }
        times |= interleave(steps, ROUNDS)
        trainer.optimizer.close()

    write, read = (min(times[f"{way} {n}"] for n in (1, 4)) for way in ("write", "read"))
    extra = 100 * trainer.extra / trainer.steady
    stall = 100 * (times["saving"] - times["plain"]) / times["save"]
    return [
        speed_row("Save by the server, against the disk", times["save"], write),
        speed_row("Save through the trainer", times["streamed save"], write),
        speed_row("Load by the server, against the disk", times["load"], read),
        speed_row(
            "The same, against reads that fill memory", times["load"], times["filling read"], 0
        ),
        speed_row("Load through the trainer", times["streamed load"], read),
        speed_row("Load over a trained job, which reads twice", times["checked load"], read, 0),
        Row(
            measure="Most extra memory of a save or load, on server and trainer",
            value=extra,
            unit="%",
            target=f"<= {MEMORY_TARGET}%",
            met=extra <= MEMORY_TARGET,
            detail=f"{trainer.extra / 1e6:,.0f} MB, of the server's {trainer.steady / 1e6:,.0f} MB",
        ),
        Row(
            measure="Stall of a background save, against its write time",
            value=stall,
            unit="%",
            target=f"<= {STALL_TARGET}%",
            met=stall <= STALL_TARGET,
            detail=f"a write of {times['save']:.2f} s, and {compute:.2f} s of simulated compute",
        ),
    ]
