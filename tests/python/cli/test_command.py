"""The `farstep` command: serve, status and --version."""

import json
import os
import platform
import re
import shutil
import signal
from pathlib import Path

import pytest

from reference import Reference
from servers import CHUNK, MIB, PATIENCE, addresses, run_command, status, wait_until
from tensors import DTYPES, ones, randn, randomize_gradients, step_with

X86 = platform.machine() == "x86_64"
ANY_PORT = ("--listen", "127.0.0.1:0")


def assert_updates_like_pytorch(adamw, server):
    params = [randn(1001, dtype=dtype) for dtype in DTYPES]
    options = {"lr": 0.01, "weight_decay": 0.1, "max_grad_norm": 1.0}
    reference = Reference(params, **options)
    opt = adamw(params, **options, servers=server.address)
    for _ in range(3):
        randomize_gradients(params)
        opt.step()
        reference.step()
    reference.assert_matches(opt)


@pytest.fixture
def old_cpu(server):
    """The command on a CPU with SSE4 but no AVX."""
    if not X86 or shutil.which("qemu-x86_64") is None:
        pytest.skip("needs an x86-64 build and qemu-user")
    return ("qemu-x86_64", "-cpu", "Nehalem", server.executable())


def test_the_version_is_the_one_that_servers_report(server):
    result = run_command("--version")
    assert result.returncode == 0
    assert re.search(r"\d+\.\d+\.\d+", result.stdout)[0] == server.status()["version"]


def test_a_server_logs_its_kernel_and_threads(three_servers):
    entry, log = three_servers[2].status(), three_servers[2].log()
    assert entry["threads"] == 3
    assert "3 threads" in log
    assert f"kernel: {entry['isa']}" in log


def test_threads_ignore_omp_num_threads(start_server):
    counts = {start_server(env={"OMP_NUM_THREADS": n}).status()["threads"] for n in ("1", "999")}
    (count,) = counts
    assert 1 <= count <= len(os.sched_getaffinity(0))


def test_threads_follow_the_affinity_mask(start_server):
    cpu = str(max(os.sched_getaffinity(0)))
    assert start_server(program=("taskset", "-c", cpu, "farstep")).status()["threads"] == 1


def test_the_server_allocates_with_jemalloc(start_server):
    # The report is jemalloc's own, and counts only what was allocated through it.
    server = start_server(env={"MALLOC_CONF": "stats_print:true"})
    server.process.terminate()
    server.process.wait(PATIENCE)
    assert int(re.search(r"Allocated: (\d+)", server.log())[1]) > 0


@pytest.mark.parametrize(("size", "expected"), [("1.5GiB", 3 << 29), ("0.25 gb", 250_000_000)])
def test_a_budget_may_be_written_as_status_prints_it(start_server, size, expected):
    assert start_server(memory=size).status()["memory_budget"] == expected


def test_the_default_budget_is_within_the_hosts_memory(start_server):
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cgroup = Path("/sys/fs/cgroup/memory.max")
    if cgroup.exists() and cgroup.read_text().strip() != "max":
        limit = min(limit, int(cgroup.read_text()))
    assert 0 < start_server(memory=None).status()["memory_budget"] < limit


def test_a_reserve_comes_out_of_the_default_budget_only(start_server):
    def budget(*flags, memory=None):
        # A limit on data makes what is available independent of other programs.
        program = ("prlimit", f"--data={2048 * MIB}", "farstep")
        server = start_server("--threads=1", *flags, memory=memory, program=program)
        return server.status()["memory_budget"]

    assert budget() - budget("--reserve=768MiB") == pytest.approx(512 * MIB, abs=32 * MIB)
    assert budget("--reserve=768MiB", memory="64MiB") == 64 * MIB
    result = run_command(
        "serve", *ANY_PORT, "--reserve=1TiB", program=("prlimit", f"--data={2048 * MIB}", "farstep")
    )
    assert "leaves nothing" in result.stderr


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--memory", "plenty"),
        ("--memory", "-1GiB"),
        ("--memory", "99999999999999999999GiB"),
        ("--threads", "-1"),
        ("--isa", "mmx"),
        ("--memory", "200"),
        ("--memory", "2 parsecs"),
        ("--abandon-after", "-1"),
        ("--abandon-after", "nan"),
    ],
)
def test_a_bad_flag_is_refused_by_name(flag, value):
    result = run_command("serve", *ANY_PORT, f"{flag}={value}")
    assert result.returncode > 0
    assert flag in result.stderr or value in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["srve", "--threads=1"], "no command 'srve'; the commands are serve, status"),
        (["job", "remove", "run"], "no command 'remove'; the commands are rm, move"),
        ([], "a command is missing; the commands are serve"),
    ],
)
def test_a_wrong_command_is_refused_with_the_choices(args, said):
    result = run_command(*args)
    assert result.returncode > 0
    assert said in result.stderr


def test_a_bad_transport_variable_stops_only_bench(start_server):
    env = {"FARSTEP_TRANSPORT": "rdma"}
    server = start_server(env=env)
    assert run_command("plan", "7B", env=env).returncode == 0
    bench = ("bench", f"--servers={server.address}", "--size=1MiB", "--rounds=1")
    assert "FARSTEP_TRANSPORT: rdma" in run_command(*bench, env=env).stderr
    assert "grpc" in run_command(*bench, "--transport=grpc", env=env).stdout
    assert "grpc" in run_command(*bench, env={"FARSTEP_TRANSPORT": "grpc"}).stdout


def test_a_taken_port_is_refused(server):
    result = run_command("serve", "--listen", server.address)
    assert result.returncode > 0
    assert server.address in result.stderr
    assert result.stdout == ""


def test_sigterm_stops_a_server_cleanly_even_with_a_trainer_attached(adamw, start_server):
    server = start_server()
    step_with(adamw([ones(CHUNK)], servers=server.address, timeout=2), 1.0)
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(PATIENCE) == 0


def test_a_forced_instruction_set_is_used(adamw, start_server):
    server = start_server("--isa", "scalar")
    assert server.status()["isa"] == "scalar"
    assert_updates_like_pytorch(adamw, server)


def test_an_unavailable_instruction_set_is_refused_with_the_choices(server):
    result = run_command("serve", *ANY_PORT, "--isa", "neon" if X86 else "avx2")
    assert result.returncode > 0
    assert "scalar" in result.stderr
    assert server.status()["isa"] in result.stderr


def test_the_same_binary_runs_on_a_cpu_without_avx2(adamw, start_server, old_cpu):
    server = start_server(program=old_cpu)
    assert re.search("kernel: (sse4|scalar)", server.log())
    assert_updates_like_pytorch(adamw, server)


def test_avx2_is_refused_on_a_cpu_without_it(old_cpu):
    result = run_command("serve", *ANY_PORT, "--isa", "avx2", program=old_cpu)
    assert result.returncode > 0
    assert "avx2" in result.stderr
    assert "scalar" in result.stderr


def test_status_accounts_for_jobs_memory_and_steps(adamw, three_servers):
    opt = adamw([ones(24 * CHUNK)], servers=addresses(three_servers))
    for _ in range(2):
        step_with(opt, 1.0)
    entries = status(three_servers)
    assert [entry["address"] for entry in entries] == addresses(three_servers)
    for entry in entries:
        (job,) = entry["jobs"]
        assert set(job) >= {"name", "id", "step", "tensors", "parameters", "memory"}
        assert (job["step"], job["tensors"], job["parameters"]) == (2, 1, 8 * CHUNK)
        assert 14 * job["parameters"] <= job["memory"] <= 14.5 * job["parameters"] + 2 * MIB
        assert entry["memory_used"] == job["memory"]
        assert entry["memory_used"] + entry["memory_free"] == entry["memory_budget"] == 1024 * MIB
    assert len({entry["jobs"][0]["id"] for entry in entries}) == 1


def test_status_reads_its_servers_from_the_environment(three_servers):
    result = run_command("status", env={"FARSTEP_SERVERS": ",".join(addresses(three_servers))})
    assert result.returncode == 0
    assert all(address in result.stdout for address in addresses(three_servers))


def test_status_fails_for_a_missing_server_but_shows_the_others(server, dead_address):
    result = run_command("status", "--servers", f"{dead_address},{server.address}", "--json")
    assert result.returncode > 0
    missing, present = json.loads(result.stdout)["servers"]
    assert set(missing) == {"address", "error"}
    assert missing["address"] == dead_address
    assert present == server.status()


def test_status_counts_a_server_once_however_it_is_listed(server):
    listed = [server.address, server.address.replace("127.0.0.1", "localhost"), server.address]
    result = run_command("status", "--servers", ",".join(listed), "--json")
    assert [entry["address"] for entry in json.loads(result.stdout)["servers"]] == listed[:1]


def test_status_says_no_jobs_only_of_servers_that_answered(start_server, dead_address):
    def shown(*listed):
        return run_command("status", "--timeout=1", "--servers", ",".join(listed)).stdout

    empty = start_server().address
    assert shown(empty).endswith("\nno jobs\n")
    assert shown(empty, dead_address).endswith("\nno jobs on the servers that answered\n")
    assert "no jobs" not in shown(dead_address)


def test_a_job_that_has_lost_a_server_comes_with_advice_that_works(adamw, start_server):
    kept, lost = start_server(), start_server()
    opt = adamw([ones(2 * CHUNK)], servers=addresses([kept, lost]), job="run")
    step_with(opt, 1.0)
    opt.close()
    lost.kill()
    wait_until(lambda: kept.jobs()[0]["ranks_attached"] == 0, "the job is idle")
    # Moving an idle job resumes it first.
    moved = run_command("job", "move", "run", f"--servers={kept.address}", f"--to={kept.address}")
    assert (
        "if one is lost for good, remove the rest of the job with `farstep job rm`" in moved.stderr
    )
    assert run_command("job", "rm", "run", f"--servers={kept.address}").returncode == 0
    assert kept.jobs() == []


def test_a_web_proxy_in_the_environment_is_not_used(server, dead_address):
    proxies = dict.fromkeys(("http_proxy", "https_proxy"), f"http://{dead_address}")
    result = run_command("status", "--servers", server.address, env={**proxies, "no_proxy": ""})
    assert result.returncode == 0, result.stdout + result.stderr
