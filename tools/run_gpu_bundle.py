#!/usr/bin/env python3
"""Run Farstep's GPU tests and its training benchmark.

Needs Python 3.12, PyTorch, Transformers and Accelerate, and no network. It installs nothing, and
writes only to a temporary folder. `./dev gpu-bundle` puts this file in the bundle, as `run`.

The oldest versions are PyTorch 2.11, Transformers 5.17 and Accelerate 1.15. Tests that need more
GPUs than the host has, or a package that it lacks, are skipped. By estimate the benchmark needs 48
GB on the GPU and 32 GB on the host, and two minutes more if DeepSpeed has to compile its kernel.
"""

import argparse
import ctypes
import importlib.util
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
PYTHON = (3, 12)
PR_SET_CHILD_SUBREAPER = 36
# Seconds for each. With the unpacking they stay under ten minutes.
LIMITS = {"cpp": 45, "python": 270, "benchmark": 240}


def unpack(scratch: Path) -> dict[str, str]:
    """Returns the environment in which the bundle's packages and programs are found."""
    site, programs = scratch / "site", scratch / "programs"
    for wheel in (BUNDLE / "wheels").glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    (site / "farstep.scripts/farstep").chmod(0o755)
    with tarfile.open(BUNDLE / "programs.tar.gz") as tar:
        tar.extractall(programs, filter="data")

    # The NCCL example uses the NCCL that came with PyTorch, if the system has none.
    nvidia = importlib.util.find_spec("nvidia")
    for folder in (nvidia and nvidia.submodule_search_locations) or ():
        if (nccl := Path(folder, "nccl/lib/libnccl.so.2")).exists():
            (programs / nccl.name).symlink_to(nccl)
            break

    def before(name: str, *folders: Path) -> str:
        return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))

    return {
        **os.environ,
        "PATH": before("PATH", site / "farstep.scripts", programs),
        "PYTHONPATH": before("PYTHONPATH", site),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "TORCH_EXTENSIONS_DIR": str(scratch / "extensions"),
        "SIMULATED_GPU_BUILD": str(BUNDLE),
    }


def passes(command: list[str], limit: float, environment: dict[str, str]) -> bool:
    """However the command ends, nothing that it started is left to hold the GPU."""
    # Orphans become this process's children, also those in sessions of their own.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    try:
        return subprocess.call(command, cwd=BUNDLE, env=environment, timeout=limit) == 0
    except subprocess.TimeoutExpired:
        print(f"Stopped after {limit} s")
        return False
    finally:
        while children := Path(f"/proc/self/task/{os.getpid()}/children").read_text().split():
            for child in map(int, children):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(LIMITS)} (all)")
    parser.add_argument("--simulate", action="store_true", help="rehearse on simulated GPUs")
    parser.add_argument("--cpu", action="store_true", help="run what needs no GPU")
    parser.add_argument("--limit", type=int, help="seconds for each stage")
    args = parser.parse_args()
    if unknown := set(args.stages) - set(LIMITS):
        parser.error(f"there is no stage {min(unknown)!r}; choose from {', '.join(LIMITS)}")
    if args.simulate and args.cpu:
        parser.error("give --simulate or --cpu, not both")
    if sys.version_info[:2] != PYTHON:
        parser.error(f"the wheel is for Python 3.12, and this is {sys.version.split()[0]}")
    for package in ("torch", "transformers", "accelerate"):
        if importlib.util.find_spec(package) is None:
            parser.error(f"{sys.executable} lacks the package {package}")
    # In a process of its own, so that this one holds no GPU.
    probe = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    if not args.cpu and not args.simulate and subprocess.call(probe) != 0:
        parser.error("PyTorch sees no CUDA GPU; --simulate rehearses without one")
    return args


def main() -> int:
    args = parse_arguments()
    on_card = not args.cpu and not args.simulate
    pytest = [sys.executable, "-m", "pytest", "-q", "-ppytest_timeout", "-pno:cacheprovider"]
    commands = {
        "cpp": ["gpu_test", "--gtest_brief=1"],
        "python": [*pytest, "-m", "not gpu and not large" if args.cpu else "gpu"],
        "benchmark": [sys.executable, "bench/gpu_training.py", *([] if on_card else ["--tiny"])],
    }
    prefix = ["bash", "tests/simulated_gpu/run"] if args.simulate else []
    report, failed = [], False
    with tempfile.TemporaryDirectory() as scratch:
        environment = unpack(Path(scratch))
        if not args.cpu:
            environment["FARSTEP_TEST_REQUIRE_GPU"] = "1"
        for name in args.stages or LIMITS:
            print(f"\n==> {name}", flush=True)
            start, limit = time.monotonic(), args.limit or LIMITS[name] * (1 if on_card else 10)
            passed = passes([*prefix, *commands[name]], limit, environment)
            failed |= not passed
            outcome = "passed" if passed else "FAILED"
            report.append(f"{name}: {outcome} in {time.monotonic() - start:.0f} s")
    print("", *report, *([] if on_card else ["Nothing ran on a real GPU."]), sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
