"""`farstep serve --spill-dir`, with real processes. tests/server/spill*.cc go into the details."""

import json
import os
import resource
from pathlib import Path

import pytest
import torch

import farstep
from servers import CHUNK, MIB, addresses, run_command, wait_until
from tensors import assert_identical, ones, randn, snapshot, step_with

PAGE = 12 * CHUNK


@pytest.fixture
def spilling(start_server, tmp_path):
    def start(*flags, memory="14MiB", **options):
        return start_server(f"--spill-dir={tmp_path / 'spill'}", *flags, memory=memory, **options)

    return start


def model():
    torch.manual_seed(torch.initial_seed())
    return [
        randn(5, CHUNK + 3),
        randn(CHUNK + 4096, dtype=torch.float32),
        randn(9001, 31, dtype=torch.float16),
        randn(7),
    ]


def train(opt, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for p in opt.param_groups[0]["params"]:
            p.grad = torch.randn(p.shape, generator=generator).to(p.dtype)
        opt.step()


def undisturbed(steps):
    with farstep.AdamW(model(), lr=0.1, weight_decay=0, max_grad_norm=1) as opt:
        train(opt, range(steps))
        return snapshot(opt)


def spill_file(server, tmp_path):
    links = Path(f"/proc/{server.pid}/fd").glob("*")
    return next(link for link in links if str(tmp_path / "spill") in os.path.realpath(link))


def test_state_is_the_same_through_a_save_a_kill_and_a_move(adamw, spilling, tmp_path):
    options = {"job": "run", "max_grad_norm": 1, "checkpoint": farstep.Checkpoints(tmp_path, 2)}
    server = spilling(f"--data-dir={tmp_path}")
    opt = adamw(model(), servers=server.address, **options)
    train(opt, range(3))
    opt.close()
    assert server.jobs()[0]["spilled"] > 5 * PAGE
    server.kill()
    assert not list((tmp_path / "spill").iterdir())

    servers = [spilling(listen=server.address), spilling(memory="11MiB")]
    opt = adamw(model(), servers=servers[0].address, resume=True, **options)
    assert_identical(snapshot(opt), undisturbed(2))
    train(opt, [2])
    opt.move(addresses(servers))
    train(opt, [3])
    assert all(server.jobs()[0]["spilled"] > 0 for server in servers)
    assert_identical(snapshot(opt), undisturbed(4))


def test_a_flipped_bit_is_named_and_the_job_restores(adamw, spilling, tmp_path):
    options = {"job": "run", "max_grad_norm": 1, "checkpoint": farstep.Checkpoints(tmp_path, 1)}
    servers = [spilling(memory="10MiB"), spilling(memory="10MiB")]
    opt = adamw(model(), servers=addresses(servers), **options)
    train(opt, [0])
    opt.close()
    opt = adamw(model(), servers=addresses(servers), resume=True, **options)
    with spill_file(servers[1], tmp_path).open("r+b", buffering=0) as file:
        byte = file.read(1)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), 0)
        os.fsync(file.fileno())
    named = (
        rf"{servers[1].address}: job 'run' is lost: chunk \d of tensor .*/spill/#\d+' is damaged"
    )
    with pytest.raises(farstep.JobLostError, match=named):
        train(opt, [1])
    assert (servers[1].status()["spill_errors"], servers[1].jobs()) == (1, [])

    opt = adamw(model(), servers=addresses(servers), resume=True, **options)
    assert opt.restored_from
    train(opt, [1])
    assert_identical(snapshot(opt), undisturbed(2))


def test_a_job_four_times_the_memory_fits_as_planned_and_status_shows_it(adamw, spilling):
    flags = ("--server-memory=288MiB", "--server-spill=1GiB", "--json")
    plan = json.loads(run_command("plan", str(34 * CHUNK), *flags).stdout)
    assert plan["servers"]["count"] == 1
    assert plan["seconds"]["update"] == pytest.approx(2 * plan["memory"]["server_disk"] / 3e9)
    budget = 32 * MIB - 288 * MIB // 100
    assert plan["memory"]["server_state"] > 4 * budget

    server = spilling("--spill=1GiB", memory=str(budget))
    p = ones(34 * CHUNK)
    step_with(adamw([p], servers=server.address), 1.0)
    assert torch.equal(p, torch.full_like(p, 0.9))
    used = server.status()["spill_used"]
    assert used == pytest.approx(plan["memory"]["server_disk"], abs=PAGE)
    wait_until(lambda: server.status()["spill_written"] == 2 * used, "the step is on disk")
    status = server.status()
    assert (status["spill_read"], status["spill_free"]) == (used, 1024 * MIB - used)
    assert status["memory_free"] < PAGE
    table = run_command("status", "--servers", server.address).stdout
    assert "DISK OF" in table
    assert f"+ {used / MIB:.1f} MiB on disk" in table


def test_a_full_disk_refuses_a_job_and_the_others_go_on(adamw, spilling):
    server = spilling()
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (3 * PAGE, 3 * PAGE))
    p = ones(3 * CHUNK)
    opt = adamw([p], servers=server.address)
    before = server.status()
    with pytest.raises(farstep.OutOfMemoryError, match=r"cannot reserve .*/spill/#"):
        adamw([ones(6 * CHUNK)], servers=server.address)
    step_with(opt, 1.0)
    assert torch.equal(p, torch.full_like(p, 0.9))
    assert all(server.status()[key] == before[key] for key in ("memory_used", "spill_used"))


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--spill=1GiB"], "--spill needs --spill-dir"),
        (["--spill-dir=/dev/shm"], "'/dev/shm' has no direct I/O"),
        (["--spill-dir=TMP", "--memory=4MiB"], "pool of buffers for spilling: needs 6.0 MiB"),
    ],
)
def test_a_server_that_cannot_spill_does_not_start(flags, said, tmp_path):
    flags = [flag.replace("TMP", str(tmp_path)) for flag in flags]
    result = run_command("serve", "--listen=127.0.0.1:0", *flags)
    assert (result.returncode, result.stdout) == (1, "")
    assert said in result.stderr


def test_an_embedded_server_spills(tmp_path):
    spill = farstep.Spill(tmp_path / "a b", memory="14MiB")
    with farstep.AdamW(model(), lr=0.1, weight_decay=0, max_grad_norm=1, spill=spill) as opt:
        train(opt, range(3))
        assert_identical(snapshot(opt), undisturbed(3))
        (file,) = (path for path in Path("/proc/self/fd").iterdir() if "a b" in str(path.resolve()))
        assert file.stat().st_size >= 4 * PAGE


def test_a_spill_that_cannot_work_is_refused(tmp_path):
    (tmp_path / "file").touch()
    for options, error, message in (
        ({"spill": tmp_path, "servers": "127.0.0.1:1"}, farstep.UsageError, "--spill-dir"),
        ({"spill": 7}, farstep.UsageError, "spill must be a path"),
        ({"spill": farstep.Spill(tmp_path, "much")}, farstep.UsageError, "memory must be bytes"),
        ({"spill": farstep.Spill(tmp_path, "1MiB")}, farstep.OutOfMemoryError, "pool of buffers"),
        ({"spill": tmp_path / "file"}, farstep.UsageError, "spill: .*file"),
    ):
        with pytest.raises(error, match=message):
            farstep.AdamW(model(), **options)
