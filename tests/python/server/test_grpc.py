"""The server as any gRPC client sees it: standard services, and requests that make no sense."""

import random
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from servers import CHUNK, MIB, PATIENCE, run_command
from tensors import assert_identical, assert_state, ones, snapshot, step_with

SERVICE = "farstep.v1.Optimizer"
Code = grpc.StatusCode


@pytest.fixture
def target(start_server):
    return start_server()


@pytest.fixture
def channel(target):
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_send_message_length", -1)]
    with grpc.insecure_channel(target.address, options) as channel:
        yield channel


@pytest.fixture
def methods(channel):
    pool = DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
    names = [method.name for method in pool.FindServiceByName(SERVICE).methods]
    assert names
    return names


@pytest.fixture
def bystander(adamw, target):
    """A job that must come through the test untouched and able to step."""
    p = ones(CHUNK + 1)
    opt = adamw([p], servers=target.address, timeout=10)
    step_with(opt, 1.0)
    state, status = snapshot(opt), target.status()
    yield
    assert target.status() == status
    assert_identical(snapshot(opt), state)
    step_with(opt, 1.0)
    assert_state(opt, p, master=0.8, step=2)


def send(channel, method, message):
    """Sends one raw message and returns the status. On the wire every method is a stream."""
    call = channel.stream_stream(f"/{SERVICE}/{method}")(iter([message]), timeout=PATIENCE)
    try:
        list(call)
    except grpc.RpcError as error:
        return error.code(), error.details()
    return Code.OK, ""


def test_the_health_service_reports_serving(channel):
    stub = health_pb2_grpc.HealthStub(channel)
    reply = stub.Check(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
    assert reply.status == health_pb2.HealthCheckResponse.SERVING


def test_reflection_lists_the_service(channel):
    assert SERVICE in ProtoReflectionDescriptorDatabase(channel).get_services()


def test_a_reason_comes_in_the_standard_trailer_beside_the_same_code_and_message(channel):
    pool = DescriptorPool(ProtoReflectionDescriptorDatabase(channel))

    def parse(name, data):
        return GetMessageClass(pool.FindMessageTypeByName(name)).FromString(data)

    with pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary(f"/{SERVICE}/Hold")(b"", timeout=PATIENCE)
    trailers = dict(caught.value.trailing_metadata())
    status = parse("farstep.v1.RpcStatus", trailers["grpc-status-details-bin"])
    assert status.code == Code.NOT_FOUND.value[0]
    assert status.message.decode() == caught.value.details()
    (packed,) = status.details
    detail = parse(packed.type_url.removeprefix("type.googleapis.com/"), packed.value)
    reasons = pool.FindEnumTypeByName("farstep.v1.Reason").values_by_name
    assert detail.reason == reasons["REASON_RESTARTED"].number


@pytest.mark.usefixtures("bystander")
@pytest.mark.parametrize(
    "message",
    [
        pytest.param(b"\xff" * 64, id="endless varint"),
        pytest.param(b"\x0a\x20abc", id="truncated field"),
        pytest.param(b"\x12\xff\xff\xff\xff\xff\xff\xff\xff\x7f", id="enormous length"),
        pytest.param(b"\x7a\xff\xff\xff\x7fabc", id="truncated payload"),
    ],
)
def test_a_malformed_request_is_refused(channel, methods, message):
    codes = {method: send(channel, method, message)[0] for method in methods}
    assert set(codes.values()) <= {Code.INVALID_ARGUMENT, Code.INTERNAL}, codes


@pytest.mark.usefixtures("bystander")
def test_a_request_that_names_no_job_is_refused_with_a_reason(channel, methods):
    for method in methods:
        code, details = send(channel, method, b"")
        # Leaving or removing a job that is gone succeeds, so that both can be repeated.
        if method not in ("Describe", "Drain", "Leave", "Remove"):
            # These two name a transport instead.
            unknown = {Code.UNIMPLEMENTED} if method in ("Connect", "Tether") else set()
            refusals = {Code.INVALID_ARGUMENT, Code.NOT_FOUND, Code.FAILED_PRECONDITION}
            assert code in (unknown or refusals), method
            assert details, method


@pytest.mark.usefixtures("bystander")
def test_an_oversized_request_is_refused(channel, methods):
    message = bytes(65 * MIB)
    codes = {method: send(channel, method, message)[0] for method in methods}
    assert set(codes.values()) == {Code.RESOURCE_EXHAUSTED}, codes


@pytest.mark.usefixtures("bystander")
def test_random_bytes_always_get_an_answer(channel, methods, seed):
    generator = random.Random(seed)
    for method in methods:
        for _ in range(30):
            message = generator.randbytes(generator.choice([1, 2, 8, 300]))
            code, _ = send(channel, method, message)
            assert code not in (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED), (method, message)


def test_a_stream_that_is_removed_is_tried_again():
    calls = []

    def describe(_, context):
        calls.append(1)
        if len(calls) == 1:
            context.abort(Code.UNKNOWN, "Stream removed")
        context.abort(Code.INTERNAL, "the second try")

    methods = {"Describe": grpc.unary_unary_rpc_method_handler(describe)}
    handler = grpc.method_handlers_generic_handler("farstep.v1.Optimizer", methods)
    with ThreadPoolExecutor(1) as pool:
        mock = grpc.server(pool, [handler])
        port = mock.add_insecure_port("127.0.0.1:0")
        mock.start()
        result = run_command("status", f"--servers=127.0.0.1:{port}")
        mock.stop(None).wait()
    assert "the second try" in result.stderr
