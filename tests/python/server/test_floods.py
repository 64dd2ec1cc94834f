"""Clients that stall or flood: each meets its limit, while another job goes on stepping."""

import os
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from servers import CHUNK, MIB, PATIENCE, wait_until
from tensors import assert_state, ones, step_with

SERVICE = "farstep.v1.Optimizer"
OWN_CONNECTION = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
CALLS_PER_CONNECTION = 128
FRAMES_PER_CALLER = 64
SPARE_THREADS = 66  # Idle ones, and gRPC's timers.
Code = grpc.StatusCode


class Client:
    """Any gRPC client, with one connection."""

    def __init__(self, channel):
        self.channel = channel
        pool = DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
        self._methods = pool.FindServiceByName(SERVICE).methods_by_name

    def encode(self, method, **fields):
        return GetMessageClass(self._methods[method].input_type)(**fields).SerializeToString()

    def start(self, method, caller=None, **fields):
        parse = GetMessageClass(self._methods[method].output_type).FromString
        stub = self.channel.unary_unary(f"/{SERVICE}/{method}", response_deserializer=parse)
        metadata = [("farstep-caller", caller)] if caller else []
        return stub.future(self.encode(method, **fields), PATIENCE, metadata)

    def refusal(self, caller=None):
        """Why the server takes no call from `caller`, or nothing."""
        error = self.start("Describe", caller).exception()
        assert error is None or error.code() == Code.UNAVAILABLE
        return error.details() if error else ""

    def create_job(self):
        """Returns the stamp of a job whose one tensor has 4 MiB of masters."""
        incarnation = self.start("Describe").result().incarnation
        stamp = {"job": 1, "incarnation": incarnation, "epoch": {"number": 1, "id": 1}}
        self.start("Create", stamp=stamp, name="rude", keep=True, ranks=1, servers=["s"]).result()
        tensor = {"name": "w", "shape": [4 * CHUNK], "dtype": "DTYPE_BF16", "placement": [0] * 4}
        self.start("Register", stamp=stamp, revision=1, tensors=[tensor]).result()
        return stamp

    def holders(self):
        jobs = self.start("Describe").result().jobs
        return next(job.holders for job in jobs if job.name == "rude")


class Deaf:
    """A connection that sends HTTP/2 and never reads, as a frozen process does."""

    def __init__(self, address):
        host, port = address.rsplit(":", 1)
        self.socket = socket.create_connection((host, int(port)), PATIENCE)
        self._stream = -1
        self.socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        # Wide windows, so that it is the socket that fills up.
        self._send(0x4, 0, 0, struct.pack("!HI", 0x4, 1 << 30))  # SETTINGS
        self._send(0x8, 0, 0, struct.pack("!I", 1 << 30))  # WINDOW_UPDATE

    def _send(self, kind, flags, stream, body):
        self.socket.sendall(
            len(body).to_bytes(3, "big") + struct.pack("!BBI", kind, flags, stream) + body
        )

    def call(self, method, message, caller=None, missing=0):
        """Sends a call whose message lacks its last `missing` bytes."""
        headers = {
            ":method": "POST",
            ":scheme": "http",
            ":path": f"/{SERVICE}/{method}",
            ":authority": "test",
            "content-type": "application/grpc",
            "te": "trailers",
        } | ({"farstep-caller": caller} if caller else {})
        block = "".join(f"\0{len(k):c}{k}{len(v):c}{v}" for k, v in headers.items()).encode()
        self._stream += 2
        self._send(0x1, 0x4, self._stream, block)  # HEADERS, all of them
        data = struct.pack("!BI", 0, len(message) + missing) + message
        self._send(0x0, 0x0 if missing else 0x1, self._stream, data)  # DATA, and perhaps the end

    def stall_pushes(self, count, caller=None):
        for _ in range(count):
            self.call("Push", bytes(100), caller, missing=2 * MIB)

    def stall_pulls(self, client, count, caller):
        pieces = [{"chunk": chunk} for chunk in range(4)]
        pull = client.encode("Pull", stamp=client.create_job(), field="FIELD_MASTER", pieces=pieces)
        for _ in range(count):
            self.call("Pull", pull, caller)


def threads(server):
    return len(list(Path(f"/proc/{server.pid}/task").iterdir()))


def resident(server):
    pages = Path(f"/proc/{server.pid}/statm").read_text().split()[1]
    return int(pages) * os.sysconf("SC_PAGE_SIZE")


def wait_for_refusal(server):
    wait_until(lambda: "busy" in server.log(), "the server logs a refusal")


@pytest.fixture
def target(start_server):
    return start_server()


@pytest.fixture
def stack(target):
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def connect(target, stack):
    return lambda: Client(
        stack.enter_context(grpc.insecure_channel(target.address, OWN_CONNECTION))
    )


@pytest.fixture
def deaf(target, stack):
    def make(server=target):
        connection = Deaf(server.address)
        stack.enter_context(connection.socket)
        return connection

    return make


@pytest.fixture
def another_job_steps(adamw, target):
    def check():
        p = ones(8 * CHUNK)
        opt = adamw([p], servers=target.address, timeout=PATIENCE)
        step_with(opt, 1.0)
        step_with(opt, 1.0)
        assert_state(opt, p, master=0.8, step=2)

    return check


def test_requests_that_stall_midway_take_only_their_hosts_share_and_no_thread(
    target, connect, deaf, another_job_steps
):
    client, before = connect(), threads(target)
    connections = [deaf() for _ in range(10)]
    for connection in connections:
        connection.stall_pushes(100)
    wait_for_refusal(target)
    assert "has 256.0 MiB in flight, which is its share of 1.0 GiB" in client.refusal()
    assert threads(target) < before + FRAMES_PER_CALLER / 2
    another_job_steps()

    for connection in connections:
        connection.socket.close()
    wait_until(lambda: not client.refusal(), "the share is free again")


def test_ten_callers_that_stall_still_leave_room(connect, deaf, another_job_steps):
    client = connect()
    for caller in map(str, range(10)):
        connection = deaf()

        def stall_until_refused(connection=connection, caller=caller):
            connection.stall_pushes(16, caller)
            return "in flight" in client.refusal(caller)

        wait_until(stall_until_refused, f"caller {caller} has its share")
    another_job_steps()


def test_replies_that_nobody_reads_take_only_their_callers_share(
    target, connect, deaf, another_job_steps
):
    client, connection, before = connect(), deaf(), resident(target)
    connection.stall_pulls(client, 250, "reader")  # 1,000 MiB.

    def refused():
        connection.stall_pushes(1, "reader")  # The socket's buffer may have taken a reply.
        return "in flight" in client.refusal("reader")

    wait_for_refusal(target)
    wait_until(refused, "the reader has its share")
    another_job_steps()
    assert resident(target) - before < 500 * MIB

    connection.socket.close()
    wait_until(lambda: not client.refusal("reader"), "the share is free again")


def test_a_client_that_reads_nothing_does_not_keep_the_server_from_stopping(target, connect, deaf):
    client, before = connect(), resident(target)
    deaf().stall_pulls(client, FRAMES_PER_CALLER // 2, "reader")
    wait_until(lambda: resident(target) - before > 100 * MIB, "replies pile up")
    target.process.terminate()
    assert target.process.wait(PATIENCE) == 0


def test_a_flood_of_calls_that_block_is_refused_beyond_the_connections_limit(
    target, connect, another_job_steps
):
    flooder, observer, before = connect(), connect(), threads(target)
    stamp = flooder.create_job()
    held = []
    for _ in range(4):  # In parts, since a burst would first meet the limit on bytes.
        held += [flooder.start("Hold", stamp=stamp) for _ in range(CALLS_PER_CONNECTION // 4)]
        wait_until(lambda held=held: observer.holders() == len(held), "the calls block")
    for call in [flooder.start("Hold", stamp=stamp) for _ in range(2000)]:
        assert call.exception().code() == Code.UNAVAILABLE
        assert "this connection has its limit of 128 calls" in call.exception().details()
    assert threads(target) <= before + CALLS_PER_CONNECTION + SPARE_THREADS
    another_job_steps()

    for call in held:
        call.cancel()
    wait_until(lambda: observer.holders() == 0, "the calls end")
    wait_until(lambda: threads(target) <= before + SPARE_THREADS + 8, "their threads end")
    assert not flooder.refusal()


def test_a_trainer_that_is_refused_steps_once_there_is_room(adamw, target, connect):
    p = ones(8 * CHUNK)
    opt = adamw([p], servers=target.address, timeout=PATIENCE)
    client = connect()
    wait_until(lambda: client.start("Describe").result().jobs[0].holders, "the job is held")
    job = client.start("Describe").result().jobs[0]
    caller = f"job {job.id:016x}, epoch {job.epoch.id:016x}"
    push = client.channel.stream_unary(f"/{SERVICE}/Push")
    released = threading.Event()
    with ThreadPoolExecutor() as pool:
        try:
            # As other ranks of the job would. The trainer's Hold takes a part of the last frame.
            metadata = [("farstep-caller", caller), ("farstep-ask", "1")]
            others = [
                push.future(iter(released.wait, True), PATIENCE, metadata)
                for _ in range(FRAMES_PER_CALLER - 1)
            ]
            for call in others:
                call.initial_metadata()
            step = pool.submit(step_with, opt, 1.0)
            wait_for_refusal(target)
            assert caller in target.log()
            assert not step.done()
        finally:
            released.set()
        step.result()
    assert_state(opt, p, master=0.9, step=1)


def test_strangers_take_no_share_and_no_thread(start_server, deaf, tmp_path):
    (tmp_path / "token").write_text("a-token-of-some-length")
    server = start_server(f"--token-file={tmp_path / 'token'}")
    before = threads(server)
    for connection in [deaf(server) for _ in range(10)]:
        connection.stall_pushes(200)
        heard = b""
        while b"a token is needed" not in heard:
            heard += connection.socket.recv(MIB) or pytest.fail("the server hung up")
    assert threads(server) < before + FRAMES_PER_CALLER / 2
    assert "busy" not in server.log()


def test_connections_are_not_held_to_the_soft_limit_on_open_files(start_server, deaf):
    server = start_server(program=("prlimit", "--nofile=64:", "farstep"))
    for connection in [deaf(server) for _ in range(100)]:
        assert connection.socket.recv(1)
    assert server.jobs() == []
