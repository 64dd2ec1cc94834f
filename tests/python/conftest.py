import os
import socket
from contextlib import ExitStack, closing

import pytest
import torch

import access
import devices
import farstep
import streamed
from overlapping import Valve
from servers import TRANSPORTS, Server, addresses

SEED = int(os.environ.get("FARSTEP_TEST_SEED", "0"))


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error::farstep.FarstepWarning")
    # Workers already fill the cores, and OpenMP's threads would spin while they wait for one.
    if hasattr(config, "workerinput"):
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    def wanted(item):
        cases = item.get_closest_marker("gpu") and item.get_closest_marker("gpu_cases")
        chosen = cases.kwargs.items() if cases else ()
        return all(item.callspec.params[name] in values for name, values in chosen)

    items[:] = filter(wanted, items)


def pytest_report_header():
    return f"seed: {SEED} (FARSTEP_TEST_SEED)"


@pytest.fixture(scope="session", autouse=True)
def no_servers_from_the_environment():
    credentials = ("TOKEN_FILE", "TLS_CA", "TLS_CERT", "TLS_KEY")
    for name in ("SERVERS", "REPLICAS", "SPARES", "TRANSPORT", "TIMELINE", *credentials):
        os.environ.pop(f"FARSTEP_{name}", None)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(SEED)
    return SEED


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cuda":
        devices.need_gpus(1)
    monkeypatch.setenv(devices.VARIABLE, request.param)
    yield devices.current()
    devices.assert_no_faults()


@pytest.fixture(scope="session")
def three_servers():
    """Equal in memory, so chunks are dealt in turn, but not in threads. Leave them empty.

    The first is reached by gRPC, and the others by shared memory.
    """
    with ExitStack() as stack:
        servers = []
        for flags in (("--threads=2", "--no-shm"), ("--threads=1",), ("--threads=3",)):
            servers.append(Server(*flags))
            stack.callback(servers[-1].kill)
        yield servers


@pytest.fixture(scope="session")
def rank_servers():
    """The addresses of three more, since the jobs of ranks that are killed linger for a while."""
    with ExitStack() as stack:
        servers = []
        for flags in (("--no-shm",), (), ()):
            servers.append(Server(*flags))
            stack.callback(servers[-1].kill)
        yield addresses(servers)


@pytest.fixture(scope="session")
def server(three_servers):
    return three_servers[0]


@pytest.fixture(scope="session")
def layouts(three_servers):
    """Values for `servers=`."""
    every = addresses(three_servers)
    return {"embedded": None, "one_server": every[:1], "three_servers": every}


@pytest.fixture(params=["embedded", "three_servers"])
def servers(request, layouts):
    """Runs a test both embedded and sharded over servers."""
    return layouts[request.param]


@pytest.fixture(scope="session")
def valve(server):
    """A way to `server` on which weights are slow."""
    with closing(Valve(server.address)) as relay:
        yield relay


@pytest.fixture(params=TRANSPORTS)
def transport(request, monkeypatch):
    """Runs a test on each transport, which start_server's servers then offer."""
    chosen = TRANSPORTS[request.param]
    for name, value in chosen.environment.items():
        monkeypatch.setenv(name, value)
    return chosen


@pytest.fixture
def start_server():
    """Starts servers of the test's own, for special flags or rough treatment."""
    with ExitStack() as stack:

        def start(*args, **options):
            server = Server(*args, **options)
            stack.callback(server.kill)
            return server

        yield start


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """The folder of tokens and certificates, for `access.sides`."""
    return access.make_files(tmp_path_factory.mktemp("my secrets"))


@pytest.fixture
def dead_address():
    """A port that refuses connections, held so that nothing else can take it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


@pytest.fixture
def adamw(start_server):
    """Makes optimizers with lr 0.1 and no decay, so a first step takes a weight from 1 to 0.9.

    It depends on start_server so that optimizers close before their servers stop.
    """
    with ExitStack() as stack:

        def make(params, kind=farstep.AdamW, **options):
            optimizer = kind(params, **{"lr": 0.1, "weight_decay": 0.0, **options})
            stack.callback(optimizer.close)
            return optimizer

        yield make


@pytest.fixture
def pair(layouts):
    """Makes a model that is whole and one that is streamed, each with its optimizer."""
    opened = []

    def make(share=0.25, servers=layouts["three_servers"], **kind):
        whole, streaming = streamed.Model(**kind), streamed.Model(**kind)
        opened.extend([streamed.start(whole), streamed.start(streaming, share, servers=servers)])
        return (whole, opened[-2]), (streaming, opened[-1])

    yield make
    for optimizer in opened:
        optimizer.close()
