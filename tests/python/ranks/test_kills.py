"""A real trainer under SIGKILL and SIGSTOP, against a run without faults."""

import itertools
import os
import random
import signal
import time
from pathlib import Path

import pytest
import torch
from launch import context

import farstep
from servers import CHUNK, MIB, PATIENCE, addresses
from tensors import assert_identical, snapshot

OPTIONS = {"lr": 1e-3, "weight_decay": 0.1, "max_grad_norm": 1.0}


def make_parameters():
    return [
        torch.nn.Parameter((torch.arange(size) % 61 - 30).bfloat16() / 32)
        for size in (CHUNK + 9, 7)
    ]


def take_step(params, optimizer, step):
    for p in params:
        p.grad = p.detach() * (step % 5 - 1.5)
    optimizer.user_state = b"%d" % (step + 1)
    optimizer.step()


def train(servers, environment, pipe, acknowledged):
    """Until it is killed or fenced."""
    os.environ.update(environment)
    torch.set_num_threads(1)
    params = make_parameters()
    pipe.send("opening")
    try:
        optimizer = farstep.AdamW(
            params, **OPTIONS, servers=servers, job="run", resume="auto", delta=True
        )
        first = int(optimizer.user_state or 0)
        assert first >= acknowledged.value, "a committed step was lost"
        for step in itertools.count(first):
            take_step(params, optimizer, step)
            acknowledged.value = max(acknowledged.value, step + 1)
            if step == first:
                pipe.send("training")
    except farstep.AbortedError as error:
        pipe.send(str(error))


def resident(server):
    return int(Path(f"/proc/{server.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


@pytest.mark.parametrize("faults", [8, pytest.param(270, marks=pytest.mark.large)])
def test_no_kill_or_stop_changes_a_bit_or_leaks_memory(
    adamw, start_server, transport, seed, faults
):
    servers, generator = [start_server(), start_server()], random.Random(seed)
    acknowledged = context.Value("q", 0, lock=False)
    processes, zombie, memory = [], None, []

    def hear(pipe):
        assert pipe.poll(PATIENCE)
        return pipe.recv()

    try:
        # Of each four: a kill in recovery, a stop in training, and two kills in training.
        for fault in range(faults):
            pipe, theirs = context.Pipe(duplex=False)
            process = context.Process(
                target=train, args=(addresses(servers), transport.environment, theirs, acknowledged)
            )
            process.start()
            processes.append(process)
            theirs.close()
            assert hear(pipe) == "opening"
            if fault % 4 != 0:
                assert hear(pipe) == "training"
            if zombie:
                os.kill(zombie[0].pid, signal.SIGCONT)
                assert "fenced" in hear(zombie[1])
                zombie = None
            time.sleep(generator.uniform(0, 0.03))
            if fault % 4 == 1:
                os.kill(process.pid, signal.SIGSTOP)
                zombie = process, pipe
            else:
                process.kill()
                process.join()
                assert process.exitcode == -signal.SIGKILL
            memory.append(sum(map(resident, servers)))
    finally:
        for process in processes:
            process.kill()
            process.join()

    heir = adamw(make_parameters(), **OPTIONS, servers=addresses(servers), job="run", resume=True)
    steps = int(heir.user_state)
    assert steps >= acknowledged.value >= faults // 2
    params = make_parameters()
    undisturbed = adamw(params, **OPTIONS)
    for step in range(steps):
        take_step(params, undisturbed, step)
    assert_identical(snapshot(heir), snapshot(undisturbed))
    assert max(memory[faults // 2 :]) < max(memory[: faults // 2]) + 32 * MIB
