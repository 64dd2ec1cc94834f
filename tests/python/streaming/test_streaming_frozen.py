"""A streamed job's frozen weights, in moves, removal, checkpoints and resumes."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import farstep
from servers import addresses, run_command
from streamed import Model, assert_same, size_of, start, train


def mostly_frozen():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8))).bfloat16()
    for layer in model:
        layer.weight.requires_grad_(False)
    return model


def assert_train_alike(first, second, steps=range(2)):
    assert train(*first, steps) == train(*second, steps)
    assert_same(first, second)


@pytest.fixture
def run(start_server):
    """Makes a model and its optimizer, which is closed before the servers stop."""
    opened = []

    def make(share=None, kind=Model, **options):
        model = kind()
        opened.append(start(model, share, **options))
        return model, opened[-1]

    yield make
    for optimizer in opened:
        optimizer.close()


def test_they_cost_a_server_little_and_end_with_their_job(start_server, run):
    server = start_server()
    model, optimizer = run(0.25, mostly_frozen, servers=server.address)
    assert size_of(model) < server.status()["memory_used"] < 1.05 * size_of(model)
    optimizer.close()
    assert server.status()["memory_used"] == 0

    run(0.25, mostly_frozen, servers=server.address, job="lora")
    assert [job["name"] for job in server.jobs()] == ["lora"]
    assert run_command("job", "rm", "lora", "--servers", server.address).returncode == 0
    assert (server.jobs(), server.status()["memory_used"]) == ([], 0)


@pytest.mark.parametrize("mover", ["trainer", "operator"])
def test_a_move_takes_them_along(start_server, run, mover):
    old, new = start_server(), start_server()
    oracle, streamed = run(), run(0.25, servers=old.address, job="lora")
    assert_train_alike(oracle, streamed)
    if mover == "trainer":
        streamed[1].move(new.address)
    else:
        with ThreadPoolExecutor() as pool:
            lists = ("--servers", old.address, "--to", new.address)
            command = pool.submit(run_command, "job", "move", "lora", *lists)
            while not command.done():
                assert train(*oracle, [0]) == train(*streamed, [0])
        assert command.result().returncode == 0
    assert old.status()["memory_used"] == 0
    old.kill()
    assert_train_alike(oracle, streamed)


def test_a_move_with_no_room_for_them_moves_nothing(start_server, run):
    old, small = start_server(), start_server(memory="8MiB")
    model, optimizer = run(0.25, mostly_frozen, servers=old.address)
    with pytest.raises(farstep.OutOfMemoryError, match="has not moved"):
        optimizer.move(small.address)
    assert (optimizer.servers, small.jobs()) == ([old.address], [])
    small.kill()
    inputs = torch.ones(1, 1024).bfloat16()
    assert torch.equal(model(inputs), mostly_frozen()(inputs))


def test_a_resume_with_other_layers_reuses_their_room(start_server, run):
    server = start_server(memory="28MiB")
    options = {"servers": server.address, "job": "tight", "resume": "auto"}
    run(0.25, mostly_frozen, **options)[1].step()
    used = server.status()["memory_used"]
    with pytest.raises(farstep.OutOfMemoryError, match=r"no room for 16,\d+,\d+ bytes of frozen"):
        run(0.25, mostly_frozen, servers=server.address)
    assert run(0.9, mostly_frozen, **options)[1].resumed
    assert [job["memory"] <= used for job in server.jobs() if job["name"] == "tight"] == [True]


@pytest.mark.parametrize("share", [None, 0.1, 2])
def test_a_resume_may_stream_in_another_way_or_not_at_all(start_server, run, share, caplog):
    options = {"servers": start_server().address, "job": "lora", "resume": "auto"}
    oracle = run()
    assert_train_alike(oracle, run(0.25, **options))
    assert_train_alike(oracle, run(share, **options))
    assert "not in the optimizer" not in caplog.text


def test_a_resume_that_has_sent_them_and_taken_no_step_can_be_taken_over(start_server, run):
    options = {"servers": start_server().address, "job": "lora", "resume": "auto"}
    oracle = run()
    assert_train_alike(oracle, run(0.25, **options))
    run(0.25, **options)
    assert_train_alike(oracle, run(0.25, **options))


@pytest.mark.parametrize("servers_write", [False, True])
def test_checkpoints_leave_them_out_and_alone(start_server, run, tmp_path, servers_write):
    flags = ["--data-dir", str(tmp_path)] if servers_write else []
    cluster = [start_server(*flags) for _ in range(2)]
    runs = run(), run(0.25, servers=addresses(cluster), timeout=5)
    for model, optimizer in runs:
        # A tensor that is registered after the frozen ones.
        model.late = nn.Parameter(torch.arange(5.0))
        optimizer.add_param_group({"params": [("late", model.late)]})
    assert_train_alike(*runs)
    folders = [tmp_path / "whole", tmp_path / "streamed"]
    for (model, optimizer), folder in zip(runs, folders, strict=True):
        optimizer.save(folder)
        with torch.no_grad():  # This would wait for a snapshot that had not ended.
            model.blocks[2].up.weight.mul_(2)
    manifests = [json.loads((folder / "manifest.json").read_text()) for folder in folders]
    assert manifests[0]["tensors"] == manifests[1]["tensors"]
    assert_train_alike(*runs)
    for (_, optimizer), folder in zip(runs, reversed(folders), strict=True):
        optimizer.load(folder)
    assert_train_alike(*runs)


def test_a_job_is_restored_after_its_servers_death(start_server, run, tmp_path):
    server = start_server()
    options = {"job": "lora", "resume": "auto", "checkpoint": tmp_path}
    oracle, streamed = run(), run(0.25, servers=server.address, **options)
    assert_train_alike(oracle, streamed)
    streamed[1].save()
    streamed[1].close()
    server.kill()
    assert_train_alike(oracle, run(0.25, servers=start_server().address, **options))
