"""What servers send to each other, with which credentials, and what the trainer is spared."""

import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

import pytest
from replicated import SIZES

import farstep
from access import flags, sides
from servers import addresses

GRADIENT_BYTES, STATE_BYTES = 2 * sum(SIZES), 12 * sum(SIZES)
INTERNET = (socket.AF_INET, socket.AF_INET6)
BYTES_ACKED = 120  # The place of that field in the kernel's tcp_info.


def sockets():
    for entry in Path("/proc/self/fd").iterdir():
        with suppress(OSError):  # It has been closed since.
            if entry.is_socket():
                yield socket.socket(fileno=os.dup(int(entry.name)))


def bytes_sent_to(servers):
    """By this process, over the connections that it has now, as the kernel counts them."""
    total = 0
    for own in sockets():
        with own, suppress(OSError):  # It has no peer.
            host, port, *_ = own.getpeername() if own.family in INTERNET else ("", 0)
            if f"{host.removeprefix('::ffff:')}:{port}" in servers:
                info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, BYTES_ACKED + 8)
                total += struct.unpack_from("Q", info, BYTES_ACKED)[0]
    return total


def test_the_trainers_link_carries_each_gradient_once_and_no_rebuild(cluster, start_run):
    servers = cluster.start(2)
    run = start_run(servers, transport="grpc")
    run.train()
    before = bytes_sent_to(servers)
    run.train(3)
    assert 3 <= (bytes_sent_to(servers) - before) / GRADIENT_BYTES < 3.2
    assert run.optimizer.last_step.bytes_pushed == GRADIENT_BYTES

    cluster[0].kill()
    cluster.restart(0)
    run.train()
    before, steps = bytes_sent_to(servers), run.steps
    run.rebuild(servers)
    sent = bytes_sent_to(servers) - before
    assert 0 <= sent - (run.steps - steps) * GRADIENT_BYTES < STATE_BYTES / 4
    run.assert_undisturbed()


@pytest.fixture
def secured(start_server, files):
    """Returns two servers, and a Run's options for them."""

    def start(mode, peer_ca):
        own, client = sides(files, mode)
        own |= {"tls_peer_ca": files / "ca.pem"} if peer_ca else {}
        options = {"credentials": farstep.Credentials(**client), "transport": "grpc"}
        return [start_server("--no-shm", *flags(own)) for _ in range(2)], options

    return start


@pytest.mark.parametrize(
    ("mode", "peer_ca"), [("token", False), ("tls and a token", True), ("mutual tls", False)]
)
def test_servers_call_each_other_with_their_own_credentials(secured, start_run, mode, peer_ca):
    servers, options = secured(mode, peer_ca)
    run = start_run(addresses(servers), **options)
    run.train(2)
    run.train(fault=servers[0].pause)
    assert run.optimizer.servers == [servers[1].address]
    run.assert_undisturbed()


def test_replicas_are_refused_if_servers_cannot_check_each_others_certificates(secured, start_run):
    servers, options = secured("tls", peer_ca=False)
    with pytest.raises(farstep.UsageError, match="--tls-peer-ca") as caught:
        start_run(addresses(servers), **options)
    assert caught.value.reason == "no_peer"
    assert not start_run(addresses(servers), replicas=1, **options).optimizer.resumed


@pytest.mark.parametrize("peer_ca", [False, True])
def test_a_move_passes_through_the_trainer_only_where_it_must(secured, start_run, peer_ca, capfd):
    (old, new), options = secured("tls and a token", peer_ca)
    run = start_run([old.address], replicas=1, **options)
    run.train(2)
    assert run.optimizer.move(new.address) == sum(SIZES)
    share = bytes_sent_to([new.address]) / STATE_BYTES
    assert 0 < share < 0.01 if peer_ca else share >= 1
    assert ("the move passes through this process" in capfd.readouterr().err) != peer_ca
    old.kill()
    run.train()
    run.assert_undisturbed()


def test_servers_that_would_compute_differently_are_refused(cluster, start_run):
    servers = cluster.start(1) + cluster.start(1, "--isa=scalar")
    if cluster[0].status()["isa"] == "scalar":
        pytest.skip("this CPU has only one of the instruction sets")
    with pytest.raises(farstep.UsageError, match=f"{servers[1]}.*scalar.*the same --isa"):
        start_run(servers)
    assert [server.jobs() for server in cluster] == [[], []]
