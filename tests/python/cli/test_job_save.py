"""`farstep job save`, for jobs that their trainers have left on the servers."""

import pytest

import farstep
from servers import CHUNK, addresses, run_command, wait_until
from tensors import assert_identical, ones, snapshot, step_with


def save(servers, folder, *arguments):
    listed = ",".join(addresses(servers))
    return run_command("job", "save", "--servers", listed, "--to", folder, *arguments)


def test_every_named_job_is_resumed_elsewhere_from_its_last_step(adamw, start_server, tmp_path):
    old, new, expected = [start_server(), start_server()], start_server(), {}
    options = {"checkpoint": farstep.Checkpoints(tmp_path, every=2, keep=2), "resume": "auto"}
    for name in ("a", "b"):
        optimizer = adamw([ones(2 * CHUNK)], servers=addresses(old), job=name, **options)
        for step in range(5):
            optimizer.user_state = f"{name} {step}".encode()
            step_with(optimizer, step + 1)
        expected[name] = snapshot(optimizer)
        optimizer.close()
    step_with(adamw([ones(3)], servers=addresses(old)), 1)

    wait_until(lambda: save(old, tmp_path).returncode == 0, "the jobs are saved")
    for name, state in expected.items():
        assert len(list((tmp_path / name).glob("*-step-*"))) >= 3
        optimizer = adamw([ones(2 * CHUNK)], servers=new.address, job=name, **options)
        assert_identical(snapshot(optimizer), state)
        assert optimizer.user_state == f"{name} 4".encode()


def test_trainers_are_stopped_only_on_request(adamw, start_server, tmp_path):
    server = start_server()
    optimizer = adamw([ones(3)], servers=server.address, job="run")
    assert "has taken no step" in save([server], tmp_path, "run").stderr
    assert save([server], tmp_path).returncode == 1
    step_with(optimizer, 1)
    assert "pass --stop-trainers" in save([server], tmp_path, "run").stderr
    step_with(optimizer, 1)
    assert "saved step 2" in save([server], tmp_path, "run", "--stop-trainers").stdout
    with pytest.raises(farstep.AbortedError):
        step_with(optimizer, 1)
