"""move() and `farstep job move`, with real servers."""

import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import farstep
from overlapping import Net, Weighted, train
from relay import Relay
from servers import CHUNK, addresses, parameters_on, run_command
from tensors import assert_identical, assert_state, ones, snapshot, step_with


@pytest.fixture
def cluster(start_server):
    return [start_server() for _ in range(3)]


def move_command(old, new, *flags):
    lists = ("--servers", ",".join(addresses(old)), "--to", ",".join(new))
    return run_command("job", "move", "run", *lists, *flags)


@pytest.mark.usefixtures("transport")
def test_moving_drains_a_delayed_update_and_the_old_server_can_stop(adamw, cluster):
    model = Weighted(2 * CHUNK)
    optimizer = adamw(model.named_parameters(), servers=cluster[0].address)
    farstep.overlap(model, optimizer, delay_after=0)
    model(1).backward()
    optimizer.step()
    assert (model.weight == 1).all()
    assert optimizer.move(addresses(cluster[:2])) == CHUNK
    assert (model.weight == 0.9).all()
    assert optimizer.move(addresses(cluster[1:])) == CHUNK
    cluster[0].kill()
    optimizer.zero_grad()
    model(1).backward()
    with pytest.raises(farstep.UsageError, match="gradients have been pushed"):
        optimizer.move(cluster[2].address)
    optimizer.step()
    optimizer.synchronize()
    assert_state(optimizer, model.weight, step=2, master=0.8, exp_avg=0.19)


@pytest.mark.parametrize("overlap", [False, True])
def test_an_operator_moves_a_job_under_its_trainer(adamw, cluster, dead_address, overlap):
    model, twin = Net(), Net()
    twin.load_state_dict(model.state_dict())
    optimizer = adamw(
        model.named_parameters(), servers=addresses(cluster[:2]), job="run", timeout=2
    )
    if overlap:
        farstep.overlap(model, optimizer)
    steps = 0
    for target, code, said in [
        ([dead_address], 1, dead_address),
        (addresses(cluster[2:]), 0, "is on"),
    ]:
        with ThreadPoolExecutor() as pool:
            command = pool.submit(move_command, cluster[:2], target)
            while not command.done():
                train(model, optimizer, [steps])
                steps += 1
        result = command.result()
        assert (result.returncode, said in result.stdout + result.stderr) == (code, True), result
    assert optimizer.servers == addresses(cluster[2:])
    assert parameters_on(cluster[:2]) == [0, 0]
    undisturbed = adamw(twin.named_parameters())
    train(twin, undisturbed, range(steps))
    optimizer.synchronize()
    assert_identical(snapshot(optimizer), snapshot(undisturbed))


def test_an_operator_moves_an_idle_job_and_its_old_address_still_finds_it(adamw, cluster):
    with adamw([ones(3)], servers=cluster[0].address, job="run") as optimizer:
        optimizer.user_state = b"kept"
        step_with(optimizer, 1)
        late = move_command(cluster[:1], addresses(cluster[1:]), "--wait", "0.2")
        assert "the request is withdrawn" in late.stderr
        command = ["farstep", "job", "move", "run", "--servers", cluster[0].address, "--to"]
        with subprocess.Popen([*command, cluster[1].address], stderr=subprocess.PIPE) as waiting:
            assert b"waiting" in waiting.stderr.readline()
            waiting.send_signal(signal.SIGINT)
            assert b"the request is withdrawn" in waiting.stderr.read()
        step_with(optimizer, 1)
        assert optimizer.servers == addresses(cluster[:1])
    assert move_command(cluster[:1], addresses(cluster[1:2])).returncode == 0
    assert f"has moved to {cluster[1].address}" in move_command(cluster[:1], ["a:1"]).stderr
    p = ones(3)
    heir = adamw([p], servers=cluster[0].address, job="run", resume="auto")
    assert (heir.servers, heir.user_state) == ([cluster[1].address], b"kept")
    assert_state(heir, p, step=2, master=0.8)

    heir.close()
    cluster[1].kill()
    options = {"servers": cluster[0].address, "job": "run", "resume": "auto", "timeout": 0.5}
    with pytest.raises(farstep.UnavailableError, match=f"has moved.*{cluster[1].address}"):
        adamw([p], **options)
    assert (
        "now forgotten" in run_command("job", "rm", "run", "--servers", cluster[0].address).stderr
    )
    assert not adamw([p], **options).resumed


def test_a_new_server_that_is_killed_midway_leaves_the_job_on_the_old(adamw, start_server):
    old, new = start_server("--no-shm"), start_server()
    p = ones(16 * CHUNK)
    with closing(Relay(old.address)) as relay:
        optimizer = adamw([p], servers=relay.address, timeout=2)
        step_with(optimizer, 1)
        relay.after("pull", 24 * CHUNK, new.kill)
        with pytest.raises(farstep.UnavailableError, match=f"has not moved.*{new.address}"):
            optimizer.move([relay.address, new.address])
        assert new.process.returncode is not None
        step_with(optimizer, 1)
        assert_state(optimizer, p, step=2, master=0.8)
        assert parameters_on([old]) == [p.numel()]
        optimizer.close()


def test_an_embedded_job_cannot_move(adamw):
    with pytest.raises(farstep.UsageError, match="embedded"):
        adamw([ones(1)]).move("127.0.0.1:1")
