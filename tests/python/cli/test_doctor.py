"""`farstep doctor`, on made-up /proc and /sys trees and with real servers."""

import json
import subprocess
import tempfile
from pathlib import Path

import pytest

from farstep import _native
from servers import run_command

THP = "sys/kernel/mm/transparent_hugepage/enabled"
PORT = "sys/class/infiniband/mlx5_0/ports/1"
LIMITS = "Max open files  1024  {}  files\nMax locked memory  {}  unlimited  bytes\n"
HEALTHY = {
    "proc/meminfo": "MemAvailable: 134217728 kB\nHugePages_Free: 0\nHugepagesize: 2048 kB\n",
    "proc/self/limits": LIMITS.format(524288, 8 << 20),
    THP: "always [madvise] never\n",
}
RDMA = {f"{PORT}/state": "4: ACTIVE\n", f"{PORT}/rate": "200 Gb/sec", "dev/infiniband/uverbs0": ""}
# So that the host's own do not count.
UNSET = ("env", "-uCUDA_VISIBLE_DEVICES", "-uCUDA_DEVICE_ORDER", "-uUCX_NET_DEVICES")
NO_CUDA = "gpus warning this build has no CUDA path"


def cgroup(limit):
    return {
        "proc/self/cgroup": "0::/\n",
        "proc/self/mountinfo": "1 0 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n",
        "sys/fs/cgroup/memory.current": "0",
        "sys/fs/cgroup/memory.max": str(limit),
    }


def gpus(*models, driver="580.65.06"):
    files = {
        "proc/driver/nvidia/version": f"NVRM version: UNIX x86_64 Kernel Module  {driver}  Sun"
    }
    for n, model in enumerate(models):
        text = f"Model: \t\t {model}\nIRQ:   \t\t 16\nGPU UUID: \t GPU-{n}abc\n"
        files[f"proc/driver/nvidia/gpus/0000:0{n}:00.0/information"] = text
    return files


def package(name, version):
    return {f"site/{name}-{version}.dist-info/METADATA": f"Name: {name}\nVersion: {version}\n"}


@pytest.fixture
def doctor(tmp_path):
    """Returns the findings as lines of check, level, text and fix."""

    def run(files=None, *words):
        for name, text in {**HEALTHY, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        flags = [word for word in words if word.startswith("--")]
        variables = [f"PYTHONPATH={tmp_path}/site", *(word for word in words if word not in flags)]
        program = (*UNSET, *variables, "farstep")
        result = run_command("doctor", "--json", f"--root={tmp_path}", *flags, program=program)
        findings = json.loads(result.stdout)["findings"]
        assert result.returncode == any(finding["level"] == "failure" for finding in findings)
        assert all(bool(finding["fix"]) == (finding["level"] != "ok") for finding in findings)
        return [" ".join(finding.values()) for finding in findings]

    return run


def has(findings, start, *parts):
    return any(line.startswith(start) and all(part in line for part in parts) for line in findings)


def test_a_healthy_host_passes_and_no_server_is_asked(doctor):
    findings = doctor(gpus("H100", "H100"), "CUDA_VISIBLE_DEVICES=1,GPU-0a")
    of_the_build = ("cpu", NO_CUDA)
    assert {line.split()[1] for line in findings if not line.startswith(of_the_build)} == {"ok"}
    assert has(findings, "settings ok", "none for a server")
    assert has(findings, "memory ok", "128.0 GiB")
    assert has(findings, "gpus ok", "cuda:0 is GPU 1, cuda:1 is GPU 0")
    assert has(findings, "servers ok", "none asked")


@pytest.mark.parametrize(
    ("files", "variables", "start", "said"),
    [
        ({"proc/cpuinfo": "processor : 0\n" * 9000}, "", "cpu warning", "of 9000 CPUs"),
        (cgroup(4 << 30), "", "memory warning", "only 4.0 GiB of the host's free 128.0 GiB"),
        (cgroup(100 << 20), "", "memory failure", "container's memory limit"),
        ({"proc/sys/vm/overcommit_memory": "2\n"}, "", "memory warning", "overcommit"),
        (RDMA, "", "limits warning", "ulimit -l unlimited"),
        ({"proc/self/limits": LIMITS.format(1024, 0)}, "", "limits warning", "ulimit -Hn"),
        ({THP: "always madvise [never]"}, "", "huge-pages warning", "echo madvise"),
        (
            {"proc/meminfo": HEALTHY["proc/meminfo"].replace("Free: 0", "Free: 4096")},
            "",
            "huge-pages warning",
            "8.0 GiB lies idle",
        ),
        (RDMA, "", "rdma ok", "mlx5_0:1 is active, 200 Gb/sec"),
        ({f"{PORT}/state": "1: DOWN"}, "", "rdma warning", "no port is active: mlx5_0:1"),
        ({f"{PORT}/state": "4: ACTIVE"}, "", "rdma warning", "/dev/infiniband is missing"),
        (RDMA, "UCX_NET_DEVICES=mlx5_0", "rdma failure", "name one of mlx5_0:1"),
        ({}, "FARSTEP_TRANSPORT=ucx UCX_TLS=none", "rdma failure", "UCX"),
        (gpus(), "", "gpus warning", "driver 580 lists no GPU"),
        (gpus("A100", "T4"), "", "gpus warning", "CUDA_DEVICE_ORDER=PCI_BUS_ID"),
        (gpus("A100", driver="535.104.05"), "", "gpus warning", "driver 535"),
        (gpus("A100", "A100"), "CUDA_VISIBLE_DEVICES=0,2", "gpus failure", "from 0 to 1"),
        (gpus("A100", "A100"), "CUDA_VISIBLE_DEVICES=0,GPU-0abc", "gpus failure", "GPU 0 twice"),
        (gpus("A100"), "CUDA_VISIBLE_DEVICES=", "gpus warning", "hides every GPU"),
        (package("torch", "2.7.1+cu126"), "", "versions warning", "2.7.1+cu126"),
        (package("torch", "2.10.0"), "", "versions ok", "2.10.0"),
        (package("farstep", "0.0.1"), "", "versions warning", "package is 0.0.1"),
        ({}, "FARSTEP_TRANSPORT=rdma", "rdma warning", "FARSTEP_TRANSPORT is 'rdma'"),
        ({}, "FARSTEP_SERVE_UCX=true UCX_TLS=none", "rdma failure", "UCX"),
        ({}, "FARSTEP_CONFIG=absent.toml", "settings failure", "absent.toml"),
        ({}, "FARSTEP_SERVE_THREADS=0", "settings failure", "FARSTEP_SERVE_THREADS"),
        ({}, "FARSTEP_SERVE_LISTEN=0.0.0.0:0", "settings failure", "whoever can reach"),
        ({}, "FARSTEP_SERVE_ISA=mmx", "settings failure", "cannot run --isa"),
        ({}, "FARSTEP_SERVE_MEMROY=1GiB", "settings warning", "names no flag"),
        ({}, "FARSTEP_SERVE_MEMORY=1EiB", "settings warning", "is available now"),
        ({}, "FARSTEP_SERVE_DATA_DIR=/dev/null/a", "settings failure", "data-dir"),
        ({}, "FARSTEP_SERVE_SPILL_DIR=/dev/shm/a", "settings failure", "no direct I/O"),
        # The resolver refuses an empty label without asking anyone.
        ({}, "--servers=no..such:1 --timeout=0.1", "servers failure", "correct the name"),
        ({}, "FARSTEP_TOKEN_FILE=absent", "credentials failure", "'absent'"),
        ({}, "FARSTEP_SERVERS=no-port", "servers failure", "HOST:PORT"),
    ],
)
def test_a_trap_is_found_and_comes_with_its_fix(doctor, files, variables, start, said):
    findings = doctor(files, *variables.split())
    assert has(findings, start, said), findings


def test_certificates_are_checked_for_their_term_and_their_key(doctor, tmp_path):
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=x"
    for command in (
        f"{request} -days 400 -keyout ca.key -out ca.pem",
        f"{request} -days 3 -keyout brief.key -out brief.pem",
        "openssl x509 -in ca.pem -signkey ca.key -days -1 -out old.pem",
    ):
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    files = {"ca": "old.pem", "cert": "brief.pem", "key": "ca.key"}
    findings = doctor({}, *(f"--tls-{flag}={tmp_path / name}" for flag, name in files.items()))
    assert has(findings, "credentials failure", "old.pem' has expired")
    assert has(findings, "credentials warning", "brief.pem' is valid for")
    assert has(findings, "credentials failure", "key is not that of")


def test_a_readable_token_is_a_warning_unless_a_folder_protects_it(doctor):
    # Not in tmp_path, which is private itself.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        token = Path(folder, "inner/token")
        token.parent.mkdir()
        token.parent.chmod(0o755)
        token.write_text("a-token-of-some-length")
        for outer, own, warned in (
            (0o711, 0o644, True),
            (0o700, 0o644, False),
            (0o755, 0o640, False),
        ):
            Path(folder).chmod(outer)
            token.chmod(own)
            findings = doctor({}, f"--token-file={token}", f"FARSTEP_SERVE_TOKEN_FILE={token}")
            for check in ("credentials", "settings"):
                assert has(findings, f"{check} warning", "every user may read") == warned


def test_a_servers_folders_are_tried_but_not_made(doctor, tmp_path):
    text = f"data-dir = '{tmp_path}/new/data'\nspill-dir = '{tmp_path}/new/spill'\n"
    config = f"--config={tmp_path}/server.toml"
    findings = doctor({"server.toml": text}, config, "FARSTEP_CONFIG=absent")
    assert has(findings, "settings ok", "new/data' can be written")
    assert has(findings, "settings ok", "new/spill' takes direct I/O by io_uring")
    assert has(doctor({}, config, "FARSTEP_SERVE_SPILL=1EiB"), "settings warning", "lower spill")
    assert not (tmp_path / "new").exists()


def test_a_build_without_cuda_is_a_warning_only_beside_gpus(doctor):
    assert not has(doctor(), NO_CUDA)
    assert has(doctor(gpus("H100")), NO_CUDA) != _native.CUDA


def test_each_server_is_reported(doctor, start_server, server, dead_address, tmp_path):
    (tmp_path / "token").write_text("a-token-of-some-length")
    locked, scalar = start_server(f"--token-file={tmp_path}/token"), start_server("--isa=scalar")
    listed = [server.address, locked.address, dead_address, scalar.address, scalar.address]
    findings = doctor({}, f"--servers={','.join(listed)}", "--timeout=1")
    assert has(findings, "servers ok", server.address, "1.0 GiB free")
    assert has(findings, "servers failure", locked.address, "FARSTEP_TOKEN_FILE")
    assert has(findings, "servers failure", dead_address, "farstep serve")
    assert has(findings, "servers failure", scalar.address, "the same server")
    assert has(findings, "servers warning", "instruction sets differ")


def test_the_text_covers_this_host_and_gives_the_fixes():
    result = run_command("doctor", "--token-file=absent")
    assert result.returncode == 1
    assert all(word in result.stdout for word in ("cpu", "huge-pages", "failure", "fix: mend"))
