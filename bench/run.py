"""Run the benchmarks and print one table of results against their targets."""

import argparse
import importlib
import json
import os
import platform
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from harness import Row
from processes import OWN_DEVICES

# These make links of their own, in a network namespace that ends with them.
NETWORKED = (
    *("overlap", "accumulation", "many_servers", "slow_link", "plan", "streaming"),
    *("smaller_pushes", "readers", "replicas", "control_plane"),
)
BENCHMARKS = (
    *("rules", "smaller_state"),
    *("kernel", "embedded_step", "push", "many_tensors", "peak_memory", "scaling", "start_up"),
    *("slow_update", "phases", "deltas", "checkpoints", "slow_disk", "resume", "spill"),
    *("streamed_spill", *NETWORKED, "held_out_loss"),
)


def describe_cpu() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {len(os.sched_getaffinity(0))} logical cores"


def run_isolated(name: str) -> list[Row] | None:
    """Returns a benchmark's rows, or None if it failed.

    Each gets its own process, so that none inherits another's heap or thread pools.
    """
    with tempfile.NamedTemporaryFile("r") as rows:
        command = [sys.executable, __file__, name, "--rows-to", rows.name]
        if name in NETWORKED:
            command = ["unshare", "--map-root-user", "--net", *OWN_DEVICES, *command]
        # Libraries log to stdout, which is kept for the table.
        if subprocess.run(command, stdout=sys.stderr, check=False).returncode != 0:
            return None
        return [Row(**fields) for fields in json.load(rows)]


def format_table(rows: list[Row]) -> str:
    cells = [("Measure", "Result", "Target", "", "Detail")]
    for row in rows:
        result = f"{row.value:,.2f} {row.unit}"
        cells.append((row.measure, result, row.target, "met" if row.met else "MISSED", row.detail))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Exits with 1 if a benchmark fails or misses its target."
    )
    parser.add_argument("names", nargs="*", help=f"of {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--rows-to", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    for name in args.names:
        if name not in BENCHMARKS:
            parser.error(f"no benchmark is named {name}; choose from {', '.join(BENCHMARKS)}")

    if args.rows_to:
        # Otherwise the embedded cases would run on the user's servers.
        for name in ("SERVERS", "REPLICAS", "SPARES", "TRANSPORT"):
            os.environ.pop(f"FARSTEP_{name}", None)
        measured = importlib.import_module(args.names[0]).run()
        args.rows_to.write_text(json.dumps([asdict(row) for row in measured]))
        return 0

    rows: list[Row] = []
    failed = []
    for name in args.names or BENCHMARKS:
        print(f"Running {name}", file=sys.stderr, flush=True)
        result = run_isolated(name)
        if result is None:
            failed.append(name)
        else:
            rows += result
    print(f"\nCPU: {describe_cpu()}\n\n{format_table(rows)}")
    if failed:
        print(f"\nFailed, with the errors above: {', '.join(failed)}")
    return 1 if failed or not all(row.met for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
