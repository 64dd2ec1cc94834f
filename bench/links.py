"""Servers behind slow links, each in a network namespace of its own."""

import itertools
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from processes import OWN_DEVICES, Server, local_server, running

_numbers = itertools.count(1)


@contextmanager
def distant_server(bits_per_second: float, delay: float = 0, ucx: bool = False) -> Iterator[Server]:
    """The link has a token bucket at each end, and takes `delay` seconds each way."""
    number = next(_numbers)
    if number == 1 and any(
        name.startswith(("en", "eth", "wl")) for _, name in socket.if_nameindex()
    ):
        raise SystemExit("this benchmark needs a network namespace of its own; use ./dev bench")
    near, far = f"near{number}", f"far{number}"
    with ExitStack() as stack:
        # UCX looks for devices as the server starts, so the namespace comes first.
        holder = ["unshare", "--net", "sh", "-c", "echo ready; exec sleep infinity"]
        pid, _ = stack.enter_context(running(holder))
        if delay:
            line = Path(__file__).with_name("delay_line.py")
            stack.enter_context(running([sys.executable, str(line), near, far, str(delay)]))
            _run(f"ip link set {far} netns {pid}")
        else:
            _run(f"ip link add {near} type veth peer name {far} netns {pid}")
        _bring_up(number, pid, bits_per_second, mtu=65000 if delay else 9000)
        flags = ["--insecure", *["--ucx"] * ucx]
        launcher = ["nsenter", "-t", str(pid), "--net", *OWN_DEVICES]
        # Its namespace has only these links.
        server = stack.enter_context(local_server(flags, "0.0.0.0:7070", launcher))
        yield Server(f"10.70.{number}.2:7070", server.pid)


def another_link(server: Server, bits_per_second: float) -> str:
    """Returns the address of a distant server over a new link, which lasts as long as that."""
    number = next(_numbers)
    _run(f"ip link add near{number} type veth peer name far{number} netns {server.pid}")
    _bring_up(number, server.pid, bits_per_second, mtu=9000)
    return f"10.70.{number}.2:7070"


def join_links(servers: Iterable[Server]) -> None:
    """Lets distant servers call each other, out over the one's link and in over the other's."""
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")  # Of the benchmark's own namespace.
    for server in servers:
        near = server.address.rpartition(".")[0] + ".1"
        _run(f"nsenter -t {server.pid} --net ip route add 10.70.0.0/16 via {near}")


def bytes_received(server: Server) -> int:
    """Over a distant server's links."""
    devices = (
        line.split() for line in Path(f"/proc/{server.pid}/net/dev").read_text().splitlines()
    )
    return sum(int(fields[1]) for fields in devices if fields[0].startswith("far"))


def _bring_up(number: int, far_pid: int, bits_per_second: float, mtu: int) -> None:
    enter = f"nsenter -t {far_pid} --net "
    for host, device, prefix in ((1, f"near{number}", ""), (2, f"far{number}", enter)):
        _run(f"{prefix}ip address add 10.70.{number}.{host}/24 dev {device}")
        _run(f"{prefix}ip link set {device} mtu {mtu} up")
        bucket = f"rate {bits_per_second:.0f}bit burst 1mb latency 50ms"
        _run(f"{prefix}tc qdisc add dev {device} root tbf {bucket}")
    time.sleep(1.1)  # The kernel takes up to a second to call a device running.


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)
