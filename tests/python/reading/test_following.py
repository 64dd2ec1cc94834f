"""A reader through what happens to its job, and to its own process."""

import math
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from published import Net, assert_equal, trained

import farstep
from ranks.launch import context
from servers import PATIENCE, addresses


def assert_follows(reader, model, job, step):
    weights = job.step()
    assert reader.wait(after=step - 1) == step
    assert reader.update(model) == step
    assert_equal(trained(model), weights)


def test_it_outlasts_a_restart_and_a_move(start_job, start_server):
    job = start_job(lr=1e-5)
    reader, model = job.reader(), Net()
    assert_follows(reader, model, job, 1)
    job.optimizer.close()
    assert_equal(reader.snapshot(), trained(job.model))
    job.model = Net()
    job.open(resume=True)
    assert_follows(reader, model, job, 2)
    with reader.snapshot() as snapshot:
        job.optimizer.move(addresses([start_server()]))
        assert_equal(snapshot, trained(job.model))
    assert_follows(reader, model, job, 3)
    job.close()


def test_a_rewind_is_not_taken_for_newer_weights(start_job, tmp_path):
    job = start_job(lr=1e-5)
    reader, model = job.reader(), Net()
    assert_follows(reader, model, job, 1)
    job.optimizer.save(tmp_path)
    for step in (2, 3):
        assert_follows(reader, model, job, step)
    job.optimizer.load(tmp_path)
    with pytest.raises(farstep.UnavailableError, match=r"after 0\.6 s.*newest is 1") as caught:
        reader.wait(after=2, timeout=0.6)
    assert caught.value.reason == "wait_timeout"
    for step in (2, 3):
        assert_follows(reader, model, job, step)


@pytest.mark.parametrize("call", ["update", "snapshot"])
def test_a_read_waits_out_a_load(start_job, tmp_path, call):
    job = start_job(publish_every=None)
    weights, model = job.step(), Net()
    job.optimizer.save(tmp_path)
    job.step()
    job.optimizer.publish()
    reader, impatient = job.reader(), job.reader(timeout=0.3)
    assert reader.wait() == impatient.wait() == 2
    job.optimizer.load(tmp_path)
    reads = {"update": lambda r: r.update(model), "snapshot": lambda r: r.snapshot().step}
    with ThreadPoolExecutor(1) as threads:
        reading = threads.submit(reads[call], reader)
        with pytest.raises(farstep.UnavailableError, match=r"timed out.*published nothing"):
            reads[call](impatient)
        job.optimizer.publish()
        assert reading.result(PATIENCE) == 1
    assert_equal(trained(model) if call == "update" else reader.snapshot(), weights)


def dies_with_a_lease(servers, job):
    pairs = iter(farstep.Reader(servers, job=job).snapshot())
    next(pairs)
    os.kill(os.getpid(), signal.SIGKILL)


def test_killed_readers_stop_nothing(start_job):
    job = start_job()
    reader, model = job.reader(), Net()
    for step in (1, 2):
        assert_follows(reader, model, job, step)
        process = context.Process(target=dies_with_a_lease, args=(job.servers, job.name))
        process.start()
        process.join(PATIENCE)
        assert process.exitcode == -signal.SIGKILL
    for step in (3, 4, 5):
        assert_follows(reader, model, job, step)


def test_other_threads_may_read_and_close_during_a_wait(start_job):
    job = start_job()
    reader, weights = job.reader(), job.step()
    with ThreadPoolExecutor(3) as threads:
        waiting = threads.submit(reader.wait, 1, math.inf)
        for read in threads.map(lambda _: dict(reader.snapshot(names=["gain"])), range(2)):
            assert_equal(read, {"gain": weights["gain"]})
        reader.close()
        with pytest.raises(farstep.UsageError, match="reader is closed"):
            waiting.result(PATIENCE)


@pytest.mark.parametrize("call", ["wait", "update", "iterate"])
def test_ctrl_c_ends_a_call_to_a_stalled_server(start_job, start_server, call):
    server = start_server()
    job = start_job(servers=[server])
    reader, model, weights = job.reader(), Net(), job.step()
    snapshot = reader.snapshot()
    calls = {"wait": reader.wait, "update": lambda: reader.update(model)}
    server.pause()
    try:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            calls.get(call, lambda: dict(snapshot))()
    finally:
        server.resume()
    assert_equal(snapshot, weights)
    assert_follows(reader, model, job, 2)


def test_a_forked_child_is_refused_and_leaves_the_lease_alone(start_job):
    job = start_job()
    reader, weights = job.reader(), job.step()
    snapshot = reader.snapshot(names=["gain"])
    if (child := os.fork()) == 0:
        refusals = 0
        try:
            for call in (reader.wait, job.reader):
                with pytest.raises(farstep.UsageError, match="forked"):
                    call()
                refusals += 1
            snapshot.close()
            reader.close()
        finally:
            os._exit(refusals)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    for _ in range(3):
        job.step()
    assert torch.equal(dict(snapshot)["gain"], weights["gain"])
