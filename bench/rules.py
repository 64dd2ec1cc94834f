"""Each update rule against the speed of memory, and smaller moments against fp32 Adam."""

import ctypes
import os
import statistics
from collections import defaultdict
from typing import NamedTuple

from harness import Row, built

PARAMETERS = 64 << 20
ROUNDS = 7
# The roof is the best of these prefetch distances, in elements.
ROOF_DISTANCES = (0, 128, 512, 1024)
# In the order of kernels::Rule and kernels::MomentFormat.
RULES = ("Adam", "Adam with amsgrad", "SGD", "SGD with momentum", "Lion", "Adagrad")
FORMATS = ("fp32", "bf16", "int8")
INSTRUCTION_SETS = ("avx512", "avx2", "sse4", "neon", "scalar")
LEAST_AGAINST_FP32 = {"bf16": 1.25, "int8": 1.0}


class Case(NamedTuple):
    rule: str
    moments: str = "fp32"
    average: bool = False


CASES = (
    *(Case(rule) for rule in RULES),
    Case("Adam", average=True),
    *(Case("Adam", moments) for moments in LEAST_AGAINST_FP32),
)


def load_library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(built("librules_bench.so")))
    library.RulesBenchNew.restype = ctypes.c_void_p
    library.RulesBenchUpdate.restype = library.RulesBenchRoof.restype = ctypes.c_double
    library.RulesBenchForce.restype = ctypes.c_bool
    return library


def measure(library: ctypes.CDLL, threads: int) -> dict[Case, tuple[float, float]]:
    """Returns each case's millions of parameters per second, and its roof's."""
    bench = ctypes.c_void_p(library.RulesBenchNew(ctypes.c_int64(PARAMETERS), threads))
    if not bench:
        raise MemoryError(f"no room for the state of {PARAMETERS} parameters")
    seconds: dict[tuple[Case, int | None], list[float]] = defaultdict(list)
    try:
        for case in CASES * ROUNDS:
            layout = RULES.index(case.rule), FORMATS.index(case.moments), case.average
            library.RulesBenchPrepare(bench, *layout)
            seconds[case, None].append(library.RulesBenchUpdate(bench))
            for ahead in ROOF_DISTANCES:
                seconds[case, ahead].append(library.RulesBenchRoof(bench, ctypes.c_int64(ahead)))
    finally:
        library.RulesBenchDelete(bench)
    rates = {key: PARAMETERS / 1e6 / statistics.median(times) for key, times in seconds.items()}
    return {c: (rates[c, None], max(rates[c, d] for d in ROOF_DISTANCES)) for c in CASES}


def run() -> list[Row]:
    threads = len(os.sched_getaffinity(0))
    library = load_library()
    chosen = next(name for name in INSTRUCTION_SETS if library.RulesBenchForce(name.encode()))
    rates = measure(library, threads)
    rows = []
    for case, (ours, roof) in rates.items():
        if case.moments == "fp32":
            name = f"{case.rule}{' and an average' * case.average} against the speed of memory"
            theirs, least, note = roof, 0.9, ""
        else:
            name = f"{case.rule} with {case.moments} moments against fp32"
            theirs, least = rates[Case(case.rule)][0], LEAST_AGAINST_FP32[case.moments]
            note = f"; memory allows {roof / theirs:.2f}x"
        detail = f"{ours:,.0f} against {theirs:,.0f} M parameters/s ({chosen}, {threads} threads)"
        ratio = ours / theirs
        rows.append(Row(name, ratio, "x", f">= {least:g}x", ratio >= least, detail + note))
    return rows
