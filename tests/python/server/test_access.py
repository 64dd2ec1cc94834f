"""Tokens, TLS and mutual TLS, with certificates that openssl makes."""

import json
import subprocess
import threading

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

import farstep
from access import READ_TOKEN, TOKEN, flags, identity, sides
from servers import CHUNK, PATIENCE, run_command
from tensors import assert_state, ones, step_with

NO_PROXY = [("grpc.enable_http_proxy", 0)]
REFLECTION = [
    f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
    for version in ("v1", "v1alpha")
]


def call_without_a_message(channel, path, metadata=()):
    """Returns a call that the server has ended while its request was still to come."""
    ended = threading.Event()
    call = channel.stream_unary(path).future(iter(ended.wait, True), PATIENCE, metadata)
    call.exception()
    ended.set()
    return call


@pytest.mark.parametrize("mode", ["token", "tls", "mutual tls", "mutual tls and a token"])
def test_a_trainer_and_the_command_get_in_with_credentials_and_not_without(
    adamw, start_server, files, mode
):
    own, client = sides(files, mode)
    server = start_server(*flags(own))
    p = ones(3 * CHUNK)
    opt = adamw([p], servers=server.address, job="run", credentials=farstep.Credentials(**client))

    refusal = farstep.AccessError if mode == "token" else farstep.UnavailableError
    with pytest.raises(refusal, match=f"{server.address}.*(FARSTEP_TOKEN_FILE|TLS settings)"):
        adamw([ones(1)], servers=server.address, job="run", resume=True, timeout=1)
    removal = "job", "rm", "run", f"--servers={server.address}"
    assert run_command(*removal, "--timeout=0.5").returncode == 1

    step_with(opt, 1)
    assert_state(opt, p, master=0.9)
    assert run_command(*removal, *flags(client)).returncode == 0
    assert TOKEN not in server.log()


@pytest.mark.parametrize("flaw", ["no certificate", "stranger", "other authority", "other address"])
def test_mutual_tls_checks_both_sides(adamw, start_server, files, flaw):
    own, client = sides(files, "mutual tls")
    own |= identity(files, "elsewhere" if flaw == "other address" else "server")
    client |= {
        "no certificate": {"tls_cert": None, "tls_key": None},
        "stranger": identity(files, "stranger"),
        "other authority": {"tls_ca": files / "other-ca.pem"},
    }.get(flaw, {})
    address = start_server(*flags(own)).address
    with pytest.raises(farstep.UnavailableError, match="TLS settings"):
        adamw([ones(1)], servers=address, credentials=farstep.Credentials(**client), timeout=1)


def test_every_method_and_reflection_want_the_whole_token_before_any_message(
    server, start_server, files
):
    with grpc.insecure_channel(server.address, NO_PROXY) as channel:
        pool = DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
        service = pool.FindServiceByName("farstep.v1.Optimizer")
    paths = [f"/{service.full_name}/{method.name}" for method in service.methods]
    guarded = start_server(*flags(sides(files, "token")[0]))
    with grpc.insecure_channel(guarded.address, NO_PROXY) as channel:
        for path in (*paths, *REFLECTION, "/no.such/Method"):
            for token in (None, "", TOKEN[:-1], TOKEN[:-1] + "?", TOKEN + "x"):
                metadata = [] if token is None else [("authorization", f"Bearer {token}".strip())]
                error = call_without_a_message(channel, path, metadata).exception()
                assert error.code() == grpc.StatusCode.UNAUTHENTICATED, (path, token)

        metadata = [("authorization", f"Bearer {TOKEN}")]
        assert channel.unary_unary(f"/{service.full_name}/Describe")(b"", PATIENCE, metadata)
        error = call_without_a_message(channel, "/no.such/Method", metadata).exception()
        assert error.code() == grpc.StatusCode.UNIMPLEMENTED
        questions = [{"list_services": ""}, {"file_containing_symbol": "absent"}]
        for path in REFLECTION:
            reflect = channel.stream_stream(
                path,
                ServerReflectionRequest.SerializeToString,
                ServerReflectionResponse.FromString,
            )
            requests = (ServerReflectionRequest(**question) for question in questions)
            listed, absent = reflect(requests, PATIENCE, metadata)
            assert [s.name for s in listed.list_services_response.service] == [service.full_name]
            assert absent.error_response.error_code == grpc.StatusCode.NOT_FOUND.value[0]


def test_a_read_only_token_shows_status_but_neither_trains_nor_operates(
    adamw, start_server, files, tmp_path
):
    config = tmp_path / "server.toml"
    config.write_text(f"token-file = '{files}/token'\nread-token-file = '{files}/read token'\n")
    server = start_server(f"--config={config}")
    full, reading = ({"token_file": files / name} for name in ("token", "read token"))
    p = ones(3)
    opt = adamw([p], servers=server.address, job="run", credentials=farstep.Credentials(**full))
    step_with(opt, 1)

    def command(*words, paths=reading):
        return run_command(*words, f"--servers={server.address}", *flags(paths))

    (described,) = json.loads(command("status", "--json").stdout)["servers"]
    assert [job["name"] for job in described["jobs"]] == ["run"]
    for words in (["rm", "run"], ["save", "run", tmp_path / "saved"]):
        result = command("job", *words)
        assert result.returncode == 1
        assert "token is read-only" in result.stderr
    for options in ({}, {"job": "run", "resume": True}):
        credentials = farstep.Credentials(**reading)
        with pytest.raises(farstep.AccessError, match=r"read-only.*the server's --token-file"):
            adamw([ones(3)], servers=server.address, credentials=credentials, **options)

    report = command("doctor").stdout
    assert ("read-only" in report, "refuses" in report) == (True, False), report
    assert "read-only" not in command("doctor", paths=full).stdout
    with grpc.insecure_channel(server.address, NO_PROXY) as channel:
        for token in ("", READ_TOKEN[:-1], READ_TOKEN + "x"):
            metadata = [("authorization", f"Bearer {token}".strip())]
            call = call_without_a_message(channel, "/farstep.v1.Optimizer/Describe", metadata)
            assert call.exception().code() == grpc.StatusCode.UNAUTHENTICATED

    step_with(opt, 1)
    assert_state(opt, p, step=2, master=0.8)
    assert READ_TOKEN not in server.log()


def test_the_health_check_needs_no_token_and_reads_no_message(start_server, files):
    server = start_server(*flags(sides(files, "token")[0]))
    with grpc.insecure_channel(server.address, NO_PROXY) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), PATIENCE)
        assert reply.status == health_pb2.HealthCheckResponse.SERVING
        call = call_without_a_message(channel, "/grpc.health.v1.Health/Check")
        assert call.result() == reply.SerializeToString()


def test_credentials_come_from_the_environment_unless_given(
    adamw, start_server, files, monkeypatch
):
    own, client = sides(files, "mutual tls and a token")
    address = start_server(*flags(own)).address
    for name, path in client.items():
        monkeypatch.setenv(f"FARSTEP_{name.upper()}", str(path))
    for servers in (address, None):
        p = ones(1)
        step_with(opt := adamw([p], servers=servers), 1)
        assert_state(opt, p, master=0.9)
    assert run_command("status", f"--servers={address}").returncode == 0

    wrong = {**client, "token_file": files / "wrong token"}
    with pytest.raises(farstep.AccessError, match="the token is wrong"):
        adamw([ones(1)], servers=address, credentials=farstep.Credentials(**wrong))
    assert "refused" in run_command("status", f"--servers={address}", *flags(wrong)).stdout


def test_files_as_a_windows_editor_saves_them(start_server, files, tmp_path):
    own, client = sides(files, "mutual tls and a token")
    for name, path in own.items():
        own[name] = tmp_path / name
        own[name].write_text(path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    address = start_server(*flags(own)).address
    assert run_command("status", f"--servers={address}", *flags(client)).returncode == 0


@pytest.mark.parametrize("mode", ["nothing", "tls"])
def test_an_address_beyond_loopback_needs_a_way_to_keep_strangers_out(files, mode):
    result = run_command("serve", "--listen=0.0.0.0:0", *flags(sides(files, mode)[0]))
    assert (result.returncode, result.stdout) == (1, "")
    assert "--insecure" in result.stderr


@pytest.mark.parametrize(
    ("mode", "warning"), [("--insecure", "is admitted"), ("token", "unencrypted")]
)
def test_a_weaker_protection_is_accepted_with_a_warning(start_server, files, mode, warning):
    # In a network of its own, so that nothing else can reach it.
    isolated = "unshare", "--map-root-user", "--net"
    if subprocess.run([*isolated, "true"], check=False).returncode != 0:
        pytest.skip("this machine allows no network namespaces")
    given = flags(sides(files, mode)[0]) or [mode]
    server = start_server(*given, listen="0.0.0.0:0", program=(*isolated, "farstep"))
    assert warning in server.log()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--token-file", ""], "the path is empty"),
        (["--token-file", "{}/absent"], "No such file"),
        (["--token-file", "{}"], "Is a directory"),
        (["--token-file", "/dev/null"], "one word of 16"),
        (["--token-file", "/dev/zero"], "larger than 1 MiB"),
        (["--token-file", "{}/ca.pem"], "one word of 16"),
        (["--read-token-file", "{}/read token"], "needs --token-file"),
        (["--token-file", "{}/token", "--read-token-file", "{}/token"], "the same token"),
        (["--token-file", "{}/token", "--read-token-file", "/dev/null"], "one word of 16"),
        (["--tls-cert", "{}/server.pem"], "given together"),
        (["--tls-cert", "{}/server.key", "--tls-key", "{}/server.pem"], "no CERTIFICATE"),
        (["--tls-cert", "{}/server.pem", "--tls-key", "{}/client.key"], "not the certificate's"),
        (["--tls-client-ca", "{}/ca.pem"], "the server's own certificate"),
    ],
)
def test_a_server_does_not_start_with_bad_credentials(files, arguments, words):
    result = run_command("serve", "--listen=127.0.0.1:0", *(a.format(files) for a in arguments))
    assert result.returncode > 0
    assert words in result.stderr


def test_a_trainers_mistakes_are_refused_and_show_no_secret(adamw, server, files):
    for credentials, words in (
        (TOKEN, "must be a farstep.Credentials, not str$"),
        (farstep.Credentials(**identity(files, "client")), "needs the authority"),
        (farstep.Credentials(token_file=files / "absent"), "No such file"),
    ):
        with pytest.raises(farstep.UsageError, match=words):
            adamw([ones(1)], servers=server.address, credentials=credentials)
