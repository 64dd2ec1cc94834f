"""Runs Farstep over real verbs, on Soft-RoCE in a QEMU guest. Run by `./dev test-rdma`.

The guest has no disk and no network device of the host's: its whole file system is an initramfs
with BusyBox, the kernel's modules, the programs under test and their libraries.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")
MODULES = ["crc32_generic", "dummy", "rdma_rxe"]
PROGRAMS = ["bin/farstep", "tests/server_test", "tests/client_test"]
SECONDS = 1200


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def place(source: Path, root: Path, target: Path | None = None) -> None:
    path = root / (target or source).relative_to("/")
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, path)


def place_with_libraries(program: Path, root: Path, target: Path | None = None) -> None:
    place(program, root, target)
    for library in re.findall(r"(?:=> |^\s+)(/.+) \(0x", output_of("ldd", program), re.MULTILINE):
        place(Path(library), root)


def place_modules(kernel: Path, root: Path) -> None:
    """Numbers them in the order in which they must be loaded."""
    (version,) = (kernel / "lib/modules").iterdir()
    output_of("depmod", "--basedir", kernel, version.name)
    query = ["--dirname", str(kernel), "--set-version", version.name, "--show-depends", "--all"]
    paths = re.findall(r"^insmod (.+\.ko)", output_of("modprobe", *query, *MODULES), re.MULTILINE)
    for number, path in enumerate(dict.fromkeys(paths)):
        place(Path(path), root, Path(f"/modules/{number:02}.ko"))


def fill(root: Path, build: Path, kernel: Path) -> None:
    place(Path("/bin/busybox"), root)
    place(Path(__file__).with_name("rdma_guest.sh"), root, Path("/init"))
    place(Path("/etc/libibverbs.d/rxe.driver"), root)
    place_modules(kernel, root)
    for program in (Path(shutil.which("rdma") or "rdma"), *(build / name for name in PROGRAMS)):
        place_with_libraries(program, root, Path("/bin", program.name))
    # These are loaded on demand, so ldd does not list them.
    for pattern in ("libucp.so.0", "ucx/libuct_ib.so.0", "libibverbs/librxe-*.so"):
        (library,) = LIBRARIES.glob(pattern)
        place_with_libraries(library, root)
    place(LIBRARIES / "ucx/libuct_ib.so.0", root, Path("/lib/x86_64-linux-gnu/ucx/libuct_ib.so.0"))


def boot(kernel: Path, initramfs: Path) -> bool:
    (image,) = kernel.glob("boot/vmlinuz-*")
    machine = "-accel tcg -cpu max -smp 2 -m 4G -nic none -nographic -no-reboot"
    command = ["timeout", "--foreground", str(SECONDS), "qemu-system-x86_64", *machine.split()]
    command += ["-kernel", str(image), "-initrd", str(initramfs)]
    command += ["-append", "console=ttyS0 quiet panic=-1"]
    passed = False
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as guest:
        assert guest.stdout is not None
        for raw in guest.stdout:
            # Without the firmware's escape sequences, which would clear the terminal.
            line = re.sub(r"\x1b(c|\[[\d;?]*\w)", "", raw.decode(errors="replace")).rstrip()
            print(line, flush=True)
            passed |= line == "RDMA TEST PASSED"
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="CMake's build folder")
    parser.add_argument("--kernel", type=Path, required=True, help="an unpacked kernel package")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root, initramfs = Path(scratch, "root"), Path(scratch, "initramfs")
        fill(root, args.build, args.kernel)
        with initramfs.open("wb") as archive:
            names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
            pack = ["busybox", "cpio", "-o", "-H", "newc"]
            subprocess.run(pack, input=names.encode(), stdout=archive, cwd=root, check=True)
        if not boot(args.kernel, initramfs):
            sys.exit("the RDMA test has failed; the guest's console is above")


if __name__ == "__main__":
    main()
