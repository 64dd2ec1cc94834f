"""The update kernel against DeepSpeed's host passes and against the speed of memory."""

import ctypes
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module, metadata
from multiprocessing.connection import Connection

import torch

from harness import Row, built, interleave
from reflow import ReflowHost

PARAMETERS = 128 << 20
ROUNDS = 21
GRAD_SCALE = 0.5
# The roof is the best of these prefetch distances, in elements, so it does not rest on the
# kernel's own tuning.
ROOF_DISTANCES = (0, 64, 256)
CODED_RATES = (1e-5, 1e-4)


def load_library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(built("libkernel_bench.so")))
    library.KernelBenchNew.argtypes = [ctypes.c_int64, ctypes.c_int]
    library.KernelBenchNew.restype = ctypes.c_void_p
    library.KernelBenchDelete.argtypes = [ctypes.c_void_p]
    library.KernelBenchDelete.restype = None
    library.KernelBenchUpdate.argtypes = [ctypes.c_void_p, ctypes.c_bool]
    library.KernelBenchUpdate.restype = ctypes.c_double
    library.KernelBenchCoded.argtypes = [ctypes.c_void_p, ctypes.c_double]
    library.KernelBenchCoded.restype = ctypes.c_double
    library.KernelBenchRoof.argtypes = [ctypes.c_void_p, ctypes.c_int64]
    library.KernelBenchRoof.restype = ctypes.c_double
    library.KernelBenchInstructionSet.restype = ctypes.c_char_p
    return library


@contextmanager
def kernel_bench(library: ctypes.CDLL, threads: int) -> Iterator[int]:
    """The state on which the library's passes are timed."""
    bench = library.KernelBenchNew(PARAMETERS, threads)
    if bench is None:
        raise MemoryError(f"no room for the state of {PARAMETERS} parameters")
    try:
        yield bench
    finally:
        library.KernelBenchDelete(bench)


def _answer_with_updates(pipe: Connection, threads: int) -> None:
    library = load_library()
    with kernel_bench(library, threads) as bench, suppress(EOFError):
        while pipe.recv():
            pipe.send(library.KernelBenchUpdate(bench, False))


@contextmanager
def kernel_process(threads: int) -> Iterator[Callable[[], float]]:
    """Yields a function that times one update.

    It is for a process that has imported farstep, where Protobuf would refuse the library's second
    copy of the same messages.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_answer_with_updates, args=(theirs, threads))
    process.start()
    theirs.close()

    def time_update() -> float:
        ours.send(True)
        return float(ours.recv())

    try:
        yield time_update
    finally:
        ours.close()
        process.join()


class DeepSpeedHost:
    """One flat partition as ZeRO offload holds it, the gradient already widened to fp32."""

    def __init__(self) -> None:
        os.environ["DS_ACCELERATOR"] = "cpu"
        adam = import_module("deepspeed.ops.adam")
        torch.manual_seed(0)
        self.master = torch.nn.Parameter(torch.empty(PARAMETERS).normal_(std=0.02))
        self.pushed = torch.empty(PARAMETERS).normal_(std=0.01).bfloat16()
        self.gradient = self.master.grad = torch.empty(PARAMETERS)
        self.weight = torch.zeros(PARAMETERS, dtype=torch.bfloat16)
        self.optimizer = adam.DeepSpeedCPUAdam([self.master], lr=1e-5, weight_decay=0.01)

    def three_passes(self) -> float:
        """Times what stages 1 and 2 run: scale, CPU Adam, cast."""
        self.gradient.copy_(self.pushed)
        begin = time.perf_counter()
        self.gradient.mul_(GRAD_SCALE)
        self.optimizer.step()
        self.weight.copy_(self.master.data)
        return time.perf_counter() - begin

    def has_one_pass(self) -> bool:
        """Whether this release can fuse the three on this CPU. On AVX2 it cannot."""
        return hasattr(self.optimizer, "copy_supported") and self.optimizer.copy_supported()

    def one_pass(self) -> float:
        """Times the fused form, which stage 3 uses."""
        self.gradient.copy_(self.pushed)
        begin = time.perf_counter()
        self.optimizer.step(
            grad_scale=GRAD_SCALE,
            bf16_copy=(PARAMETERS, lambda *_: self.weight, lambda *_: None),
        )
        return time.perf_counter() - begin


def measure(library: ctypes.CDLL, bench: int, threads: int) -> dict[str, float]:
    """Returns each case's millions of parameters per second."""
    deepspeed = DeepSpeedHost()
    reflow = ReflowHost(PARAMETERS, threads, GRAD_SCALE)
    cases: dict[str, Callable[[], float]] = {
        "kernel": partial(library.KernelBenchUpdate, bench, False),
        "decayed": partial(library.KernelBenchUpdate, bench, True),
        **{f"coded {lr}": partial(library.KernelBenchCoded, bench, lr) for lr in CODED_RATES},
        **{f"roof {d}": partial(library.KernelBenchRoof, bench, d) for d in ROOF_DISTANCES},
        "three passes": deepspeed.three_passes,
        "reflow": reflow.two_passes,
    }
    if deepspeed.has_one_pass():
        cases["one pass"] = deepspeed.one_pass
    seconds = interleave(cases, ROUNDS)
    reflow.check_both_passes_ran()
    return {name: PARAMETERS / 1e6 / median for name, median in seconds.items()}


def run() -> list[Row]:
    threads = len(os.sched_getaffinity(0))
    # DeepSpeed's op shares PyTorch's OpenMP runtime, so this sets its threads too.
    torch.set_num_threads(threads)
    library = load_library()
    with kernel_bench(library, threads) as bench:
        rates = measure(library, bench, threads)
    setting = f"{library.KernelBenchInstructionSet().decode()}, {threads} threads"

    def row(name: str, ours: float, theirs: float, least: float, note: str = "") -> Row:
        detail = f"{ours:,.0f} against {theirs:,.0f} M parameters/s ({setting}){note}"
        return Row(name, ours / theirs, "x", f">= {least:g}x", ours / theirs >= least, detail)

    kernel = rates["kernel"]
    roof = max(rates[f"roof {d}"] for d in ROOF_DISTANCES)
    passes = rates["three passes"]
    ceiling = f"; memory allows {roof / passes:.2f}x"
    rival = f"Kernel against DeepSpeed {metadata.version('deepspeed')}'s"
    rows = [
        row(f"{rival} scale, CPU Adam and cast", kernel, passes, 2, ceiling),
        row(f"{rival} Reflow, both passes", kernel, rates["reflow"], 1.5),
        row("Kernel against the same loads and stores without arithmetic", kernel, roof, 0.95),
        # Equal speeds measure within a few percent; a slow path costs a multiple.
        row("Kernel after 1,500 zero gradients against ordinary", rates["decayed"], kernel, 0.95),
    ]
    for lr in CODED_RATES:
        name = f"Update with delta coding against the kernel, at lr {lr:g}"
        rows.append(row(name, rates[f"coded {lr}"], kernel, 0.7))
    if "one pass" in rates:
        rows.append(row(f"{rival} fused pass (ZeRO-3)", kernel, rates["one pass"], 1))
    return rows
