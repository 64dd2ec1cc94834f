"""`farstep job save` and `job export`, beside a job's trainers and after them."""

import json
import signal
import subprocess
import threading
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file

import farstep
from servers import CHUNK, PATIENCE, TIED_TO_PARENT, addresses, run_command, wait_until
from tensors import assert_identical, ones, snapshot, step_with


def job(verb, servers, *arguments):
    return run_command("job", verb, "--servers", ",".join(addresses(servers)), *arguments)


def save(servers, folder, *arguments):
    return job("save", servers, "--to", folder, *arguments)


def take_step(optimizer, step):
    optimizer.user_state = str(step).encode()
    step_with(optimizer, step % 7 - 2.5)


@contextmanager
def stepping(optimizer):
    """Steps without a pause. Yields the steps that have been taken."""
    steps, stop, errors = [], threading.Event(), []

    def train():
        try:
            while not stop.is_set():
                take_step(optimizer, len(steps) + 1)
                steps.append(len(steps) + 1)
        except farstep.Error as error:
            errors.append(error)

    thread = threading.Thread(target=train)
    thread.start()
    try:
        wait_until(lambda: steps or errors, "a step has been taken")
        yield steps
    finally:
        stop.set()
        thread.join()
    assert not errors


@pytest.mark.parametrize(("writer", "early"), [("servers", False), ("command", True)])
def test_a_stepping_job_is_saved_at_one_step_and_goes_on_unchanged(
    adamw, start_server, tmp_path, writer, early
):
    servers = [start_server(*[f"--data-dir={tmp_path}"] * (writer == "servers")) for _ in range(2)]

    def start(**options):
        return adamw([ones(CHUNK + 5), ones(3)], servers=addresses(servers), **options)

    live, saved = start(job="run", early_weights=early), {}
    with stepping(live) as steps:
        for name in "abc":
            # One of its servers is enough to find it by.
            result = job("save", servers[: 1 + (name != "a")], "run", tmp_path / name)
            assert result.returncode == 0, result.stderr
            saved[int(result.stdout.split()[2])] = tmp_path / name
            wait_until(lambda: steps[-1] > max(saved), "the trainer has gone on")

    undisturbed, loader = start(), start()
    for step in steps:
        take_step(undisturbed, step)
        if step in saved:
            loader.load(saved.pop(step))
            assert_identical(snapshot(loader), snapshot(undisturbed))
            assert loader.user_state == str(step).encode()
    assert not saved
    assert_identical(snapshot(live), snapshot(undisturbed))


def test_every_named_job_is_resumed_elsewhere_from_its_last_step(adamw, start_server, tmp_path):
    old, new, expected = [start_server(), start_server()], start_server(), {}
    options = {"checkpoint": farstep.Checkpoints(tmp_path, every=2, keep=2), "resume": "auto"}
    trainers = {}
    for name in ("a", "b"):
        trainers[name] = adamw([ones(2 * CHUNK)], servers=addresses(old), job=name, **options)
        for step in range(5):
            trainers[name].user_state = f"{name} {step}".encode()
            step_with(trainers[name], step + 1)
        expected[name] = snapshot(trainers[name])
    trainers["a"].close()
    step_with(adamw([ones(3)], servers=addresses(old)), 1)
    wait_until(lambda: list(tmp_path.glob("b/*-step-4/manifest.json")), "the last save has ended")

    assert save(old, tmp_path).stdout.count("saved step 5") == 2
    assert "is a series" in job("save", old, "b", tmp_path / "b").stderr
    trainers["b"].close()
    for name, state in expected.items():
        assert len(list((tmp_path / name).glob("*-step-*"))) == 3
        optimizer = adamw([ones(2 * CHUNK)], servers=new.address, job=name, **options)
        assert_identical(snapshot(optimizer), state)
        assert optimizer.user_state == f"{name} 4".encode()
    assert "belongs to a job that trains on" in save(old, tmp_path, "a").stderr


def test_trainers_are_stopped_only_on_request(adamw, start_server, tmp_path):
    server = start_server()
    optimizer = adamw([ones(3)], servers=server.address, job="run")
    assert "has taken no step" in save([server], tmp_path, "run").stderr
    assert save([server], tmp_path).returncode == 1
    step_with(optimizer, 1)
    assert "give either a folder" in job("save", [server], "run").stderr
    assert "give either a folder" in save([server], tmp_path, "run", tmp_path).stderr
    assert "saved step 1" in save([server], tmp_path, "run").stdout
    step_with(optimizer, 1)
    assert "saved step 2" in save([server], tmp_path, "run", "--stop-trainers").stdout
    with pytest.raises(farstep.AbortedError):
        step_with(optimizer, 1)


def test_an_unnamed_job_is_exported_by_its_id_and_nothing_else_is_left(
    adamw, start_server, tmp_path
):
    servers = [start_server(), start_server()]
    weight = ones(CHUNK + 5)
    optimizer = adamw([("w", weight)], servers=addresses(servers), average=0.5)
    for step in (1, 2):
        take_step(optimizer, step)
    name, state = servers[0].jobs()[0]["id"], optimizer.read_state(weight)
    step_with(adamw([ones(CHUNK + 5)], servers=addresses(servers)), 1)  # With the same label.

    def export(out, *flags):
        result = job("export", servers, name, f"{tmp_path / out}/", *flags)
        assert result.returncode == 0, result.stderr
        return load_file(tmp_path / out / "model.safetensors")["w"]

    assert torch.equal(export("plain"), weight)
    assert torch.equal(export("average", "--average", "--dtype=fp32"), state["average"])
    assert torch.equal(export("python", "--optimizer"), state["master"])
    assert "is not empty" in job("export", servers, name, tmp_path / "plain").stderr
    missing = job("export", servers, "none", tmp_path / "missing")
    assert (missing.returncode, "there is no job" in missing.stderr) == (1, True)
    assert "has no name" in save(servers, tmp_path, name).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["average", "plain", "python"]
    take_step(optimizer, 3)


def test_an_export_that_is_terminated_leaves_nothing(adamw, start_server, tmp_path):
    server = start_server()
    step_with(adamw([("w", ones(3))], servers=server.address, job="run"), 1)
    # Python takes long enough to start for the signal to come first.
    command = ["farstep", "job", "export", "run", tmp_path / "out", "--optimizer"]
    with subprocess.Popen([*TIED_TO_PARENT, *command, "--servers", server.address]) as process:
        wait_until(lambda: list(tmp_path.glob(".*/manifest.json")), "the job is saved")
        assert json.loads(next(tmp_path.glob(".*/manifest.json")).read_text())["job"] == "run"
        process.terminate()
        assert process.wait(PATIENCE) in (1, 128 + signal.SIGTERM)
    assert not list(tmp_path.glob(".*"))
