"""Trains with the installed package, embedded and through its command.

`./dev test-install` and `./dev test-wheel` run it. The order of imports is under test, so every
third-party one is inside a function.
"""

import argparse
import ctypes
import importlib
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

COMMAND = Path(sys.prefix, "bin", "farstep")
# Each carries its own gRPC, Protobuf or Abseil.
NEIGHBOURS = ("grpc", "google.protobuf.struct_pb2", "pyarrow", "pyarrow.flight", "pyarrow.parquet")
BUNDLED = re.compile(r"lib(grpc|gpr|protobuf|absl|hwloc|hwy|jemalloc|spdlog|fmt|prometheus|uring)")


def require(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(f"check_install: {problem}")


def check_bare_system() -> None:
    compilers = [name for name in ("cc", "c++", "gcc", "g++", "clang") if shutil.which(name)]
    require(not compilers, f"this system has {compilers}")
    libraries = [str(path) for path in Path("/usr").rglob("lib*.so*") if BUNDLED.match(path.name)]
    require(not libraries, f"this system has {libraries}")


def loaded_by(process: str) -> set[Path]:
    maps = Path("/proc", process, "maps").read_text().splitlines()
    return {Path(line.split()[-1]) for line in maps}


def check_own_libraries(process: str) -> None:
    paths = {path for path in loaded_by(process) if BUNDLED.match(path.name)}
    require(any("grpc" in path.name for path in paths), f"process {process} has loaded no gRPC")
    foreign = [str(path) for path in paths if not path.is_relative_to(sys.prefix)]
    require(not foreign, f"process {process} has loaded {foreign}")


def check_own_symbols() -> None:
    """The module must neither offer nor take these by the names that other libraries have."""
    module = next(p for p in loaded_by("self") if p.match("farstep/_native*.so"))
    # This searches the module and all that it needs.
    library = ctypes.CDLL(str(module))
    for name in ("__cxa_throw", "_ZSt4cout", "grpc_init", "SSL_new", "hwloc_topology_init"):
        require(not hasattr(library, name), f"the wheel has {name} under its usual name")
        require(hasattr(library, f"{name}.farstep"), f"the wheel has no {name} of its own")


def check_handover() -> None:
    """The command must find this environment's Python, which is not on the PATH."""
    command = [str(COMMAND), "checkpoint", "import", "--help"]
    result = subprocess.run(command, env={"PATH": "/usr/bin"}, capture_output=True, check=False)
    usage = b"usage: farstep checkpoint import"
    require(result.returncode == 0 and usage in result.stdout, f"{result}")


@contextmanager
def serve() -> Iterator[tuple[str, int]]:
    """Yields the server's address and process id."""
    command = [str(COMMAND), "serve", "--listen=127.0.0.1:0", "--memory=256MiB"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            line = server.stdout.readline() if server.stdout else ""
            require(line.startswith("listening on "), f"farstep serve printed {line!r}")
            yield line.split()[-1], server.pid
        finally:
            server.terminate()
    require(server.returncode == 0, f"farstep serve ended with status {server.returncode}")


def use_neighbours(address: str) -> None:
    """Puts their gRPC clients, servers and Protobuf to work, on our server too."""
    modules: list[Any] = [importlib.import_module(name) for name in NEIGHBOURS]
    grpc, messages, arrow, flight, parquet = modules

    with grpc.insecure_channel(address) as channel:
        health = channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=60)
    require(health == b"\x08\x01", f"the health check answered {health!r}, and not SERVING")

    echo = grpc.unary_unary_rpc_method_handler(lambda request, _: request)
    handler = grpc.method_handlers_generic_handler("Test", {"Echo": echo})
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    sent = messages.Value(string_value=address)
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        reply = channel.unary_unary("/Test/Echo")(sent.SerializeToString(), timeout=60)
    server.stop(grace=60).wait()
    require(messages.Value.FromString(reply) == sent, "a message has changed on its way")

    table = arrow.table({"token": range(1000)})
    with tempfile.NamedTemporaryFile() as file:
        parquet.write_table(table, file.name)
        require(parquet.read_table(file.name) == table, "a table has changed in a Parquet file")
    methods = {"do_get": lambda *_: flight.RecordBatchStream(table)}
    with (
        type("Tables", (flight.FlightServerBase,), methods)("grpc://127.0.0.1:0") as tables,
        flight.connect(f"grpc://127.0.0.1:{tables.port}") as client,
    ):
        received = client.do_get(flight.Ticket(b"")).read_all()
    require(received == table, "a table has changed in Arrow Flight")


def steps(**options: Any) -> Iterator[None]:
    """Pauses after each step, which must match PyTorch's. Ends with a checkpoint."""
    import torch

    import farstep

    location = Path(farstep.__file__)
    require(location.is_relative_to(sys.prefix), f"farstep comes from {location}")
    ours = torch.nn.Parameter(torch.linspace(-1, 1, 1000))
    theirs = torch.nn.Parameter(ours.detach().clone())
    reference = torch.optim.AdamW([theirs], lr=0.01)
    with farstep.AdamW([ours], lr=0.01, **options) as optimizer:
        for step in range(3):
            for parameter, stepper in ((ours, optimizer), (theirs, reference)):
                parameter.grad = torch.linspace(1, 2 + step, 1000)
                stepper.step()
            torch.testing.assert_close(ours, theirs)
            yield
        with tempfile.TemporaryDirectory() as folder:
            optimizer.save(Path(folder, "saved"))
            optimizer.load(Path(folder, "saved"))
        torch.testing.assert_close(ours, theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains with the installed package.")
    parser.add_argument("--bare", action="store_true", help="require that no gRPC is installed")
    parser.add_argument(
        "--neighbours",
        choices=("never", "first", "last"),
        default="never",
        help="when grpcio, protobuf and pyarrow are imported",
    )
    parser.add_argument(
        "--loads", type=Path, action="append", default=[], help="a file that the trainer must load"
    )
    arguments = parser.parse_args()
    if arguments.bare:
        check_bare_system()
    check_handover()

    with serve() as (address, server):
        if arguments.neighbours == "first":
            # As PyTorch does. Its symbols then come before those of anything that is loaded later.
            ctypes.CDLL("libstdc++.so.6", ctypes.RTLD_GLOBAL)
            use_neighbours(address)
        elif arguments.neighbours == "last":
            importlib.import_module("farstep")
            early = [name for name in NEIGHBOURS if name in sys.modules]
            require(not early, f"importing farstep has already imported {early}")
        for transport in ("auto", "grpc", "shm"):
            for _ in steps(servers=None if transport == "auto" else address, transport=transport):
                if arguments.neighbours != "never":
                    use_neighbours(address)
        if arguments.bare:
            check_own_libraries("self")
            check_own_libraries(str(server))
            check_own_symbols()
    unused = set(arguments.loads) - loaded_by("self")
    require(not unused, f"the trainer has not loaded {unused}")
    print(
        f"Steps match torch.optim.AdamW, embedded and served (neighbours: {arguments.neighbours})"
    )


if __name__ == "__main__":
    main()
