"""Makes a manylinux_2_28 wheel of one that links conda-forge's libraries. Run by `./dev wheel`.

auditwheel copies libraries into a wheel, but leaves out libstdc++, and renames only their files.
gRPC needs a newer libstdc++ than RHEL 8 has, and PyTorch has loaded the host's before Farstep is
imported. The loader binds a symbol to the first definition in the process, so it would mix the two.
The same holds for a second Abseil, Protobuf or OpenSSL. So every symbol that the Python module
brings into a process first gets a name of its own.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from licenses import CondaPackage, conda_packages, write_licenses

PLATFORM = "manylinux_2_28_x86_64"
# The platform promises these two. A process must also use only one unwinder, which is libgcc's.
FROM_THE_HOST = ("libgcc_s.so.1", "libz.so.1")
HIGHWAY = "libhwy.so.1"
JEMALLOC = "libjemalloc.so.2"
SYMBOL_SUFFIX = ".farstep"


class Runtime(NamedTuple):
    """A library of GCC's that hosts have too, but in an older version."""

    name: str
    own_name: str
    # auditwheel takes each use of its symbols' versions for a demand on the host, so they get other
    # letters. These leave a name's ELF hash as it is, and nothing else in the file has to change.
    letters: bytes
    own_letters: bytes


LIBSTDCXX = Runtime(
    "libstdc++.so.6",
    "libstdc++-farstep.so.6",
    rb"(?<=\0GLIB)CX(?=X_3\.4)|(?<=\0)CX(?=XABI_)",
    b"DH",
)
LIBGCC = Runtime("libgcc_s.so.1", "libgcc_s-farstep.so.1", rb"(?<=\0)GC(?=C_\d)", b"FS")


def run(*command: str | Path, **environment: str) -> str:
    return subprocess.check_output(command, env=os.environ | environment, text=True)


def libraries_of(binary: Path, conda: Path) -> dict[str, Path]:
    """All that the loader needs for it, by the names that it asks for."""
    listing = run("ldd", binary, LD_LIBRARY_PATH=str(conda / "lib"))
    if missing := re.findall(r"(\S+) => not found", listing):
        sys.exit(f"{binary.name} needs {min(missing)}; add its package to conda-packages.txt")
    return {name: Path(path).resolve() for name, path in re.findall(r"(\S+) => (.+) \(0x", listing)}


def symbols_of(binaries: Iterable[Path], *flags: str) -> set[str]:
    listing = run("nm", "--dynamic", "--portability", *flags, *binaries)
    # Those of type A are the names of versions.
    return set(re.findall(r"^([^\s@]+)\S* [^A] ", listing, re.MULTILINE))


def rename_symbols(binaries: Iterable[Path], new_names: dict[str, str]) -> None:
    with tempfile.NamedTemporaryFile("w") as table:
        table.writelines(f"{old} {new}\n" for old, new in new_names.items())
        table.flush()
        for binary in binaries:
            run("patchelf", "--rename-dynamic-symbols", table.name, binary)


def isolate(binaries: list[Path], symbols: set[str], runtime: Runtime) -> None:
    """Makes them define and use `symbols` under new names, and load their own `runtime`."""
    for binary in binaries:
        binary.write_bytes(re.sub(runtime.letters, runtime.own_letters, binary.read_bytes()))
        run("patchelf", "--replace-needed", runtime.name, runtime.own_name, binary)
    rename_symbols(binaries, {name: name + SYMBOL_SUFFIX for name in symbols})


def remove_paths(binary: Path, conda: Path) -> None:
    """OpenSSL, for one, would read its settings and load plug-ins from the builder's folder."""
    run("patchelf", "--remove-rpath", binary)
    folder = os.fsencode(conda)
    nowhere = b"/nonexistent".ljust(len(folder), b"/")
    binary.write_bytes(binary.read_bytes().replace(folder, nowhere))


def prepare(tree: Path, conda: Path, staging: Path) -> None:
    """Changes the unpacked wheel in `tree`, and puts the libraries that it needs in `staging`."""
    (module,) = tree.glob("farstep/_native*.so")
    (command,) = tree.glob("*.data/scripts/farstep")
    of_module = libraries_of(module, conda)
    needed = of_module | libraries_of(command, conda)
    packages = conda_packages(conda)
    owners = {path: package for package in packages for path in package.files}

    copies: dict[Path, CondaPackage] = {}
    renamed, of_host = [module], []
    for name, path in needed.items():
        if name in FROM_THE_HOST or path not in owners:
            of_host.append(path)
            continue
        copy = staging / (LIBSTDCXX.own_name if name == LIBSTDCXX.name else name)
        run("strip", "--strip-unneeded", "-o", copy, path)
        copies[copy] = owners[path]
        # Users may replace a library that is under the LGPL, so its symbols keep their names.
        if name in of_module and "LGPL" not in owners[path].license:
            renamed.append(copy)

    names = symbols_of(renamed, "--defined-only") - symbols_of(of_host) - {"PyInit__native"}
    isolate([module, command, *copies], names, LIBSTDCXX)

    # Highway converts fp16 with a function of GCC 12's libgcc. It alone gets a copy of that
    # library, which is safe since it never calls the unwinder.
    libgcc = staging / LIBGCC.own_name
    run("strip", "--strip-unneeded", "-o", libgcc, needed[LIBGCC.name])
    copies[libgcc] = owners[needed[LIBGCC.name]]
    isolate([libgcc, staging / HIGHWAY], symbols_of([libgcc], "--defined-only"), LIBGCC)

    # conda-forge's jemalloc hides this function, and its free() would crash on a block of glibc's.
    rename_symbols([staging / JEMALLOC], {"__aligned_alloc": "aligned_alloc"})

    for binary in (module, command, *copies):
        remove_paths(binary, conda)
    (info,) = tree.glob("*.dist-info")
    write_licenses(info / "licenses", set(copies.values()), packages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--conda", type=Path, required=True, help="where it was built")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the new wheel")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        staging = scratch / "libraries"
        staging.mkdir()
        run(sys.executable, "-m", "wheel", "unpack", "--dest", scratch, args.wheel)
        (tree,) = scratch.glob("farstep-*")
        prepare(tree, args.conda.resolve(), staging)
        run(sys.executable, "-m", "wheel", "pack", "--dest-dir", scratch, tree)
        repair = [sys.executable, "-m", "auditwheel", "repair", f"--plat={PLATFORM}", "--only-plat"]
        run(
            *repair,
            f"--wheel-dir={args.out}",
            scratch / args.wheel.name,
            AUDITWHEEL_LD_LIBRARY_PATH=str(staging),
        )


if __name__ == "__main__":
    main()
