"""Where a job lives, how it shares servers, and when it ends."""

import gc
import math
import os
import re
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch

import farstep
from servers import (
    CHUNK,
    MIB,
    PATIENCE,
    TIED_TO_PARENT,
    addresses,
    parameters_on,
    read_line,
    status,
    wait_until,
)
from tensors import assert_state, fill_gradients, ones, step_with

UNITS = {"B": 1, "bytes": 1, "MB": 1e6, "GB": 1e9, "MiB": 2**20, "GiB": 2**30}

TRAINER = """
import os, sys, torch, farstep
p = torch.nn.Parameter(torch.ones(12345))
opt = farstep.AdamW([p], servers=sys.argv[1])
if (child := os.fork()) == 0:
    sys.exit(0)
assert os.waitpid(child, 0)[1] == 0
p.grad = torch.ones_like(p)
opt.step()
print("stepped", flush=True)
sys.stdin.read()
"""


@contextmanager
def trainer_process(server):
    """A trainer whose forked child has exited normally. It exits when its stdin closes."""
    command = [*TIED_TO_PARENT, sys.executable, "-c", TRAINER, server.address]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        try:
            assert read_line(process) == "stepped\n"
            yield process
        finally:
            process.kill()


def open_sockets():
    targets = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            targets.add(str(descriptor.readlink()))
    return {target for target in targets if target.startswith("socket:")}


def sizes_in(message):
    found = re.findall(rf"(\d[\d,]*(?:\.\d+)?) ?({'|'.join(UNITS)})\b", message)
    return [float(number.replace(",", "")) * UNITS[unit] for number, unit in found]


def too_large():
    return torch.nn.Parameter(torch.empty(100_000_000, dtype=torch.bfloat16))


def test_an_embedded_server_opens_no_socket(adamw):
    before = open_sockets()
    p = ones(CHUNK)
    opt = adamw([p])
    step_with(opt, 1.0)
    assert open_sockets() <= before
    assert_state(opt, p, master=0.9)


@pytest.mark.parametrize("separator", [None, ",", ", "], ids=["list", "commas", "spaces"])
def test_chunks_are_dealt_evenly_over_equal_servers(adamw, three_servers, separator):
    every = addresses(three_servers)
    adamw([ones(6 * CHUNK)], servers=separator.join(every) if separator else every)
    assert parameters_on(three_servers) == [2 * CHUNK] * 3


def test_chunks_are_dealt_in_proportion_to_free_memory(adamw, start_server):
    servers = [start_server(memory="256MiB"), start_server(memory="768MiB")]
    adamw([ones(16 * CHUNK)], servers=addresses(servers))
    assert parameters_on(servers) == [4 * CHUNK, 12 * CHUNK]


def test_servers_come_from_the_environment_unless_given(adamw, three_servers, monkeypatch):
    monkeypatch.setenv("FARSTEP_SERVERS", ",".join(addresses(three_servers[:2])))
    adamw([ones(2 * CHUNK)])
    adamw([ones(7)], servers=three_servers[2].address)
    assert parameters_on(three_servers) == [CHUNK, CHUNK, 7]


def test_a_server_listed_twice_is_refused(adamw, server):
    with pytest.raises(farstep.UsageError, match=re.escape(server.address)):
        adamw([ones(2 * CHUNK)], servers=[server.address, server.address])
    assert server.jobs() == []


def test_jobs_with_equal_tensor_names_do_not_mix(adamw, server):
    a, b = ones(5), ones(5)
    fast = adamw([("weight", a)], lr=0.1, servers=server.address)
    slow = adamw([("weight", b)], lr=0.01, servers=server.address)
    step_with(fast, 1.0)
    step_with(slow, 1.0)
    assert_state(fast, a, master=0.9)
    assert_state(slow, b, master=0.99)

    with pytest.warns(farstep.FarstepWarning):
        step_with(fast, math.nan)
    step_with(slow, 1.0)
    assert_state(fast, a, master=0.9, step=1)
    assert_state(slow, b, master=0.98, step=2)


def test_a_job_that_does_not_fit_is_refused_and_harms_no_other(adamw, start_server):
    small = start_server(memory="256MiB")
    p = ones(4 * CHUNK)
    resident = adamw([p], servers=small.address)
    step_with(resident, 1.0)
    before = small.status()

    with pytest.raises(farstep.OutOfMemoryError) as refusal:
        adamw([too_large()], servers=small.address)
    sizes = sizes_in(str(refusal.value))
    assert pytest.approx(1.4e9, rel=0.04) in sizes, refusal.value
    assert pytest.approx(before["memory_free"], rel=0.01) in sizes, refusal.value
    assert small.status() == before
    step_with(resident, 1.0)
    assert_state(resident, p, master=0.8)


def test_a_refused_job_leaves_nothing_on_any_server(adamw, start_server):
    servers = [start_server(memory="256MiB"), start_server(memory="512MiB")]
    before = status(servers)
    with pytest.raises(farstep.OutOfMemoryError):
        adamw([too_large()], servers=addresses(servers))
    assert status(servers) == before


def test_a_job_too_large_for_one_server_fits_on_two(adamw, start_server):
    servers = addresses([start_server(memory="64MiB") for _ in range(2)])
    p = ones(6 * MIB)
    with pytest.raises(farstep.OutOfMemoryError):
        adamw([p], servers=servers[0])
    opt = adamw([p], servers=servers)
    step_with(opt, 1.0)
    assert_state(opt, p, master=0.9)


def test_unfreezing_more_than_fits_is_refused_and_changes_nothing(adamw, start_server):
    small = start_server(memory="64MiB")
    p, frozen = ones(5), ones(8 * MIB).requires_grad_(False)
    opt = adamw([p, frozen], servers=small.address)
    frozen.requires_grad_(True)
    with pytest.raises(farstep.OutOfMemoryError):
        step_with(opt, 1.0)
    frozen.requires_grad_(False).grad = None
    opt.step()
    assert_state(opt, p, master=0.9, exp_avg=0.1, step=1)


def test_close_frees_the_job_and_keeps_the_weights(adamw, three_servers):
    before = status(three_servers)
    p = ones(3 * CHUNK, dtype=torch.float32)
    opt = adamw([p], servers=addresses(three_servers))
    step_with(opt, 1.0)
    opt.close()
    opt.close()
    assert status(three_servers) == before
    torch.testing.assert_close(p.detach(), torch.full_like(p, 0.9))


def test_a_closed_optimizer_refuses_work(adamw):
    p = ones(5)
    opt = adamw([p])
    step_with(opt, 1.0)
    saved = opt.state_dict()
    opt.close()
    for call in (
        opt.step,
        opt.synchronize,
        opt.state_dict,
        lambda: opt.read_state(p),
        lambda: opt.load_state_dict(saved),
    ):
        with pytest.raises(farstep.UsageError, match="closed"):
            call()


def test_leaving_a_with_block_frees_the_job(server):
    with farstep.AdamW([ones(5)], servers=server.address) as opt:
        step_with(opt, 1.0)
        assert len(server.jobs()) == 1
    assert server.jobs() == []


def test_garbage_collection_frees_the_job(server):
    opt = farstep.AdamW([ones(5)], servers=server.address)
    step_with(opt, 1.0)
    del opt
    gc.collect()
    assert server.jobs() == []


def test_interpreter_exit_frees_the_job(start_server):
    patient = start_server("--abandon-after", "3600")
    with trainer_process(patient) as trainer:
        assert [job["step"] for job in patient.jobs()] == [1]
        trainer.stdin.close()
        assert trainer.wait(PATIENCE) == 0
    assert patient.jobs() == []


@pytest.mark.usefixtures("transport")
def test_a_killed_trainers_job_is_freed_but_an_idle_ones_is_not(adamw, start_server):
    hasty = start_server("--abandon-after", "1")
    p = ones(5)
    idle = adamw([p], servers=hasty.address)
    with trainer_process(hasty) as trainer:
        assert parameters_on([hasty]) == [12345 + 5]
        trainer.kill()
    wait_until(lambda: parameters_on([hasty]) == [5], "only the idle trainer's job is left")
    step_with(idle, 1.0)
    assert_state(idle, p, master=0.9)


def test_forked_data_loader_workers_come_and_go(adamw, servers):
    p = ones(5)
    opt = adamw([p], servers=servers)
    loader = torch.utils.data.DataLoader(
        torch.ones(2, 5), None, num_workers=2, multiprocessing_context="fork", timeout=PATIENCE
    )
    for _ in range(2):
        for gradient in loader:
            p.grad = gradient.bfloat16()
            opt.step()
    opt.step()
    assert_state(opt, p, master=0.5, step=5)


def test_a_forked_child_does_not_keep_a_dead_trainers_job(start_server):
    server = start_server("--abandon-after=0")
    # The child lives until its standard input closes.
    program = TRAINER + "os.fork() and os.kill(os.getpid(), 9)\nprint(flush=True)\nsys.stdin.read()"
    command = [sys.executable, "-c", program.replace("sys.stdin.read()", "", 1), server.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        assert [trainer.stdout.readline() for _ in range(2)] == [b"stepped\n", b"\n"]
        assert trainer.wait(PATIENCE) == -9
        wait_until(lambda: not server.jobs(), "the job is freed")


def test_a_forked_child_can_neither_use_nor_end_the_job(adamw, servers):
    p = ones(5)
    opt = adamw([p], servers=servers)
    fill_gradients([p], 1.0)

    def in_child():
        with pytest.raises(farstep.UsageError, match="fork"):
            opt.step()
        with suppress(farstep.UsageError):
            opt.close()

    child = torch.multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(PATIENCE)
    assert child.exitcode == 0
    opt.step()
    assert_state(opt, p, master=0.9, step=1)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_its_parents_grpc(adamw, server):
    p = ones(3)
    opt = adamw([p], servers=server.address)
    if (child := os.fork()) == 0:
        try:
            farstep.AdamW([ones(3)], servers=server.address)
        except farstep.UsageError as error:
            os._exit(int("spawn" not in str(error)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    step_with(opt, 1)
    assert_state(opt, p, master=0.9)
