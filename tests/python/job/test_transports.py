"""Choosing a transport and delta pulls, through real server processes."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
import torch

import farstep
from servers import CHUNK, MIB, addresses, run_command, wait_until
from tensors import (
    DTYPES,
    assert_identical,
    assert_state,
    clones,
    ones,
    randn,
    randomize_gradients,
    snapshot,
    step_with,
)


def transport_names(server):
    return [name for job in server.jobs() for name in job["transports"]]


def lanes_of(pid):
    return Path(f"/proc/{pid}/maps").read_text().count("memfd:farstep")


@pytest.mark.parametrize("delta", [False, True])
def test_every_transport_gives_the_embedded_bits(adamw, start_server, transport, delta, capfd):
    servers = [start_server(), start_server()]
    params = [randn(2 * CHUNK + 77, dtype=dtype) for dtype in DTYPES]
    params += [randn(5), randn(3000), torch.nn.Parameter(torch.randn(90, 70).bfloat16().t())]
    twins = clones(params)
    options = {"lr": 1e-4, "max_grad_norm": 1.0}
    optimizer = adamw(params, **options, servers=addresses(servers), delta=delta)
    embedded = adamw(twins, **options, delta=False)
    for step in range(4):
        if step == 2:
            params[0].data[5] = twins[0].data[5] = 7
        randomize_gradients(params, twins)
        optimizer.step()
        embedded.step()
    assert_identical(snapshot(optimizer), snapshot(embedded))
    saved = embedded.last_step.bytes_pulled - optimizer.last_step.bytes_pulled
    assert saved > 6 * CHUNK if delta else saved == 0

    (name,) = transport_names(servers[0])
    assert name.startswith(transport.status_name)
    assert f"server {servers[0].address}: frames travel by {name}\n" in capfd.readouterr().err
    assert name in run_command("status", "--servers", servers[0].address).stdout


def test_auto_takes_shared_memory_where_it_can_and_then_no_deltas(adamw, start_server):
    servers = [start_server("--ucx"), start_server("--ucx", "--no-shm")]
    p = randn(64 * CHUNK)
    optimizer = adamw([p], lr=1e-6, servers=addresses(servers))
    for _ in range(3):
        step_with(optimizer, 1)
    assert [transport_names(server) for server in servers] == [["shm"], ["grpc"]]
    assert servers[1].status()["transports"] == ["grpc", "ucx"]
    assert optimizer.last_step.bytes_pulled >= p.nbytes // 2


@pytest.mark.parametrize(("name", "reason"), [("shm", "--no-shm"), ("ucx", "without --ucx")])
def test_a_transport_that_is_not_offered_is_refused_before_anything_is_fenced(
    adamw, start_server, name, reason
):
    server, p = start_server("--no-shm"), ones(3)
    running = adamw([p], servers=server.address, job="run")
    step_with(running, 1)
    with pytest.raises(farstep.UsageError, match=f"{server.address}.*{reason}"):
        adamw([ones(3)], servers=server.address, job="run", resume=True, transport=name)
    step_with(running, 1)
    assert_state(running, p, master=0.8)


def test_a_move_to_a_server_without_the_transport_leaves_the_job_where_it_is(adamw, start_server):
    home, p = start_server("--ucx"), ones(3)
    optimizer = adamw([p], servers=home.address, transport="ucx")
    step_with(optimizer, 1)
    with pytest.raises(farstep.UsageError, match="without --ucx"):
        optimizer.move(start_server().address)
    step_with(optimizer, 1)
    assert_state(optimizer, p, master=0.8)


def test_ucx_says_which_of_its_settings_to_look_at(adamw, start_server, monkeypatch):
    result = run_command("serve", "--listen", "127.0.0.1:0", "--ucx", env={"UCX_TLS": "rc_mlx5"})
    assert (result.returncode, result.stdout) == (1, "")
    assert "--ucx: UCX cannot open the devices that UCX_TLS" in result.stderr
    server = start_server("--ucx", env={"UCX_TLS": "tcp"})
    monkeypatch.setenv("UCX_TLS", "sm")
    with pytest.raises(farstep.UsageError, match="compare their UCX_TLS"):
        adamw([ones(3)], servers=server.address, transport="ucx")


def test_ucx_takes_no_signal_over_and_keeps_a_loopback_server_on_loopback(adamw, start_server):
    server = start_server("--ucx", program=("env", "--default-signal=HUP", "farstep"))
    adamw([ones(3)], servers=server.address, transport="ucx", timeout=1)
    sockets = run_command("-Hltnp", program=("ss",)).stdout.splitlines()
    own = [line.split()[3] for line in sockets if f"pid={server.pid}," in line]
    assert len(own) > 1
    assert all("127.0.0.1" in address for address in own)
    server.process.send_signal(signal.SIGHUP)
    assert server.process.wait(10) == -signal.SIGHUP


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transport": "rdma"}, 'transport must be "auto", "grpc", "shm" or "ucx"'),
        ({"transport": "ucx"}, "an embedded server offers no"),
        ({"delta": "on"}, 'delta must be False, True or "auto"'),
    ],
)
def test_a_mistaken_option_is_named(adamw, options, message):
    with pytest.raises(farstep.UsageError, match=message):
        adamw([ones(3)], **options)


def test_a_killed_trainer_leaves_no_buffer_behind(start_server, transport):
    server, files = start_server(), set(os.listdir("/dev/shm"))  # noqa: PTH208
    script = (
        "import farstep, os, torch\n"
        "p = torch.nn.Parameter(torch.ones(1 << 22, dtype=torch.bfloat16))\n"
        f"optimizer = farstep.AdamW([p], servers='{server.address}')\n"
        "os.kill(os.getpid(), 9)"
    )
    result = run_command("-c", script, program=(sys.executable,))
    assert result.returncode == -signal.SIGKILL
    assert f"frames travel by {transport.status_name}" in result.stderr
    wait_until(lambda: lanes_of(server.pid) == 0, "the lanes are unmapped")
    threads = ["-T", "-o", "comm", "-p", str(server.pid)]
    wait_until(
        lambda: "farstep-ucx" not in run_command(*threads, program=("ps",)).stdout,
        "the UCX connection has ended",
    )
    # Python's semaphores are those of other programs on this host.
    assert all(name.startswith("sem.") for name in set(os.listdir("/dev/shm")) - files)  # noqa: PTH208


@pytest.mark.parametrize("transports", [None, "all", "^ud"])
def test_ucx_makes_no_shared_memory_that_was_not_asked_for(
    adamw, start_server, monkeypatch, transports
):
    """A segment has a name for a moment, in which a kill would leave it behind."""
    monkeypatch.delenv("UCX_TLS", raising=False)
    if transports:
        monkeypatch.setenv("UCX_TLS", transports)
    server = start_server("--ucx")
    step_with(adamw([ones(3)], servers=server.address, transport="ucx"), 1)
    maps = Path(f"/proc/{server.pid}/maps").read_text()
    assert "ucx_shm" not in maps
    assert "/SYSV" not in maps


def test_ucx_connections_that_have_ended_keep_nothing_on_the_server(adamw, start_server):
    server = start_server("--ucx")

    def connect(times):
        for _ in range(times):
            with adamw([ones(3)], servers=server.address, transport="ucx") as optimizer:
                step_with(optimizer, 1)

    def held():
        process = Path(f"/proc/{server.pid}")
        pages = int((process / "statm").read_text().split()[1])
        return len(list((process / "fd").iterdir())), pages * os.sysconf("SC_PAGESIZE")

    connect(3)
    descriptors, memory = held()
    connect(20)
    wait_until(lambda: held()[0] <= descriptors, "the descriptors are closed")
    wait_until(lambda: held()[1] < memory + 16 * MIB, "the memory is given back")


def test_bench_reports_each_server_and_leaves_no_job(start_server, transport):
    servers = [start_server(), start_server()]
    command = ["bench", "--servers", ",".join(addresses(servers)), "--size", "4MiB", "--rounds=2"]
    report = json.loads(run_command(*command, "--json").stdout)
    assert [entry["address"] for entry in report["servers"]] == addresses(servers)
    for entry in (*report["servers"], report["together"]):
        assert entry["transport"].startswith(transport.status_name)
        assert entry["parameters"] == 2 << 20
        assert all(entry[f"{phase}_seconds"] > 0 for phase in ("push", "update", "pull"))
    assert "The bottleneck is" in run_command(*command).stdout
    assert [server.jobs() for server in servers] == [[], []]


def test_bench_that_does_not_fit_says_how_to_shrink_it(start_server):
    result = run_command("bench", "--servers", start_server(memory="64MiB").address, "--size=32MiB")
    assert result.returncode == 1
    assert "--size" in result.stderr
