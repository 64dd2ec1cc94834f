"""What readers cost a training step, and how soon they have its weights, on simulated links."""

import multiprocessing
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import safetensors.torch
import torch

import farstep
import plain_tcp
from harness import Row, interleave
from links import another_link, distant_server
from overlap import BACKWARD_SECONDS, BITS_PER_SECOND
from processes import Server, running
from simulated import BYTES, Model
from workload import seconds

READERS = 4
ROUNDS = 5


def follow(address: str, job: str, pipe: Connection) -> None:
    """Keeps a model up to date, and reports each step that it has reached, and when."""
    torch.set_num_threads(1)
    model, step = Model(0), -1
    with farstep.Reader(address, job=job, transport="grpc") as reader:
        pipe.send(None)
        while True:
            reader.wait(after=step, timeout=600)
            step = reader.update(model)
            pipe.send((step, time.perf_counter()))


@contextmanager
def follower(address: str, job: str) -> Iterator[Callable[[int], float]]:
    """Yields a function that returns when that reader had a step, once it has."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=follow, args=(address, job, theirs), daemon=True)
    process.start()
    theirs.close()

    def reached(wanted: int) -> float:
        while True:
            step, moment = ours.recv()
            if step == wanted:
                return float(moment)

    try:
        ours.recv()
        yield reached
    finally:
        process.kill()


def step_of(optimizer: farstep.AdamW) -> int:
    assert optimizer.last_step is not None
    return optimizer.last_step.step


def cost_of_a_step(server: Server, links: list[str]) -> Row:
    """As the `overlap` benchmark with deltas. A step changes about 40% of the weights."""

    def steady_step(
        model: Model, optimizer: farstep.AdamW, readers: list[Callable[[int], float]]
    ) -> float:
        model.train_step(optimizer)
        elapsed = seconds(partial(model.train_step, optimizer))
        optimizer.synchronize()
        for reached in readers:
            reached(step_of(optimizer))
        return elapsed

    with ExitStack() as stack:
        cases: dict[str, Callable[[], float]] = {}
        for job, every in (("silent", None), ("publishing", 1)):
            model = Model(BACKWARD_SECONDS)
            optimizer = farstep.AdamW(
                model.named_parameters(),
                1e-4,
                max_grad_norm=1,
                servers=server.address,
                job=job,
                publish_every=every,
            )
            stack.callback(optimizer.close, delete=True)
            farstep.overlap(model, optimizer)
            readers = [stack.enter_context(follower(link, job)) for link in links if every]
            cases[job] = partial(steady_step, model, optimizer, readers)
        times = interleave(cases, ROUNDS)
    ratio = times["publishing"] / times["silent"]
    measure = f"Simulated step that publishes, with {READERS} readers, against one that does not"
    detail = f"{times['publishing']:.2f} s against {times['silent']:.2f} s"
    return Row(measure, ratio, "x", "<= 1.1x", ratio <= 1.1, detail)


def speed_of_a_reader(server: Server, link: str, folder: Path) -> list[Row]:
    model, copy = Model(0), Model(0)

    def by_reader() -> float:
        # Both ways begin when step() returns, and the trainer has the new weights.
        model.train_step(optimizer)
        stepped = time.perf_counter()
        return reached(step_of(optimizer)) - stepped

    def by_file() -> float:
        # The folder is in memory, and the file's bytes cross the link once.
        start = time.perf_counter()
        safetensors.torch.save_file(model.state_dict(), folder / "weights")
        plain_tcp.exchange(connection, 0, (folder / "weights").stat().st_size)
        copy.load_state_dict(safetensors.torch.load_file(folder / "weights"))
        return time.perf_counter() - start

    def read_all() -> None:
        with reader.snapshot() as snapshot:
            if sum(tensor.nbytes for _, tensor in snapshot) != BYTES:
                raise RuntimeError("the snapshot is not the whole model")

    far_end = ["nsenter", "-t", str(server.pid), "--net", sys.executable, plain_tcp.__file__]
    optimizer = farstep.AdamW(
        model.named_parameters(), 1e-6, servers=server.address, job="rollouts", publish_every=1
    )
    with (
        optimizer,
        running(far_end),
        socket.create_connection((link.partition(":")[0], plain_tcp.PORT)) as connection,
        farstep.Reader(link, job="rollouts", transport="grpc") as reader,
        follower(link, "rollouts") as reached,
    ):
        cases: dict[str, Callable[[], float]] = {
            "reader": by_reader,
            "file": by_file,
            "read": partial(seconds, read_all),
            "tcp": partial(plain_tcp.exchange, connection, 0, BYTES),
        }
        times = interleave(cases, ROUNDS)
    share, gain = 100 * times["tcp"] / times["read"], times["file"] / times["reader"]
    return [
        Row(
            "A full read against plain TCP, simulated 2 Gb/s",
            *(share, "%", ">= 90%", share >= 90),
            f"{times['read']:.2f} s against {times['tcp']:.2f} s",
        ),
        Row(
            "From step() to a reader at lr 1e-6, against safetensors over that link",
            *(gain, "x", ">= 10x", gain >= 10),
            f"{times['reader']:.3f} s against {times['file']:.2f} s",
        ),
    ]


def run() -> list[Row]:
    torch.set_num_threads(1)
    with (
        distant_server(BITS_PER_SECOND) as server,
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
    ):
        links = [another_link(server, BITS_PER_SECOND) for _ in range(READERS)]
        return [cost_of_a_step(server, links), *speed_of_a_reader(server, links[0], Path(folder))]
