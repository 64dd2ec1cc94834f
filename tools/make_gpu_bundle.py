"""Gathers the wheel and the GPU checks in one folder. Run by `./dev gpu-bundle`."""

import argparse
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LIMIT = 50_000_000
SIMULATION = "tests/simulated_gpu"
SOURCES = ["bench/gpu_training.py", "bench/processes.py", "pyproject.toml", f"{SIMULATION}/run"]
CACHES = shutil.ignore_patterns("__pycache__")
PROGRAMS = ["tests/client/device/gpu_test", "examples/nccl/train_nccl"]
PACKAGES = ["hjson", "pytest", "pytest-timeout", "safetensors", "tqdm"]
HOST_LIBRARIES = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|cuda|nccl)\.so")


def without_gpu_tests(folder: str, names: list[str]) -> list[str]:
    """The others may need packages that the GPU's host lacks."""
    tests = (name for name in names if name.startswith("test_"))
    return ["__pycache__", *(n for n in tests if "_on_gpu" not in Path(folder, n).read_text())]


def libraries_of(program: Path) -> dict[str, Path]:
    listing = subprocess.run(["ldd", program], check=True, capture_output=True, text=True).stdout
    found = re.findall(r"(\S+) => (.+) \(0x", listing)
    return {name: Path(path) for name, path in found if not HOST_LIBRARIES.match(name)}


def pack_programs(build: Path, target: Path) -> None:
    """Puts the programs and their libraries side by side, where each finds the others."""
    files: dict[str, Path] = {}
    for program in (build / name for name in PROGRAMS):
        files |= {program.name: program, **libraries_of(program)}
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(target, "w:gz") as archive:
        for name, source in files.items():
            copy = shutil.copy(source, Path(scratch, name))
            subprocess.run(["patchelf", "--set-rpath", "$ORIGIN", copy], check=True)
            archive.add(copy, name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheel", type=Path, required=True, help="for this Python")
    parser.add_argument("--build", type=Path, required=True, help="CMake's build folder")
    args = parser.parse_args()

    bundle = ROOT / "dist/gpu-bundle"
    shutil.rmtree(bundle, ignore_errors=True)
    for name in SOURCES:
        (bundle / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, bundle / name)
    shutil.copytree(ROOT / "tests/python", bundle / "tests/python", ignore=without_gpu_tests)
    shutil.copytree(ROOT / SIMULATION / "python", bundle / SIMULATION / "python", ignore=CACHES)
    shutil.copy(args.build / SIMULATION / "libcuda.so.1", bundle / SIMULATION)
    shutil.copy(ROOT / "tools/run_gpu_bundle.py", bundle / "run")
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    pins = [f"--constraint={ROOT / name}" for name in ("requirements.txt", "requirements-dev.txt")]
    subprocess.run([*download, *pins, f"--dest={bundle / 'wheels'}", *PACKAGES], check=True)
    shutil.copy(args.wheel, bundle / "wheels")
    pack_programs(args.build, bundle / "programs.tar.gz")

    size = sum(path.stat().st_size for path in bundle.rglob("*"))
    if size > LIMIT:
        sys.exit(f"{bundle} has {size / 1e6:.1f} MB, and must stay under {LIMIT / 1e6:.0f} MB")
    print(f"{bundle}: {size / 1e6:.1f} MB. On a host with a GPU: python3.12 gpu-bundle/run")


if __name__ == "__main__":
    main()
