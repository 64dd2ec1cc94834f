"""Servers that are missing, stalled, dead or restarted, and Ctrl-C."""

import itertools
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager

import pytest
import torch

import farstep
from overlapping import Valve, Weighted
from relay import Relay
from servers import CHUNK, MIB, PATIENCE, addresses
from tensors import assert_state, fill_gradients, ones, step_with

# Far more than socket buffers hold, so a transfer cannot finish once its server has stopped.
LARGE = 24 * MIB


@contextmanager
def ctrl_c_while_stalled(server, relay, direction):
    """Stops the server part of the way through a transfer, then presses Ctrl-C."""
    returned, stuck = threading.Event(), threading.Event()

    def press():
        server.pause()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        if not returned.wait(PATIENCE):
            stuck.set()
            server.resume()

    relay.after(direction, MIB, press)
    # A shell starts background jobs with SIGINT ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        returned.set()
        server.resume()
        signal.signal(signal.SIGINT, handler)
    assert not stuck.is_set(), "Ctrl-C took effect only once the server answered"


def test_a_missing_server_is_named_and_the_others_keep_nothing(adamw, server, dead_address):
    with pytest.raises(farstep.UnavailableError, match=re.escape(dead_address)) as error:
        adamw([ones(2 * CHUNK)], servers=[server.address, dead_address], timeout=1)
    assert server.address not in str(error.value)
    assert error.value.reason is None
    assert server.jobs() == []


@pytest.mark.usefixtures("transport")
def test_a_stalled_server_is_named_and_the_step_can_be_tried_again(adamw, start_server):
    server = start_server()
    stalled = start_server()
    p = ones(2 * CHUNK)
    opt = adamw([p], servers=addresses([server, stalled]), timeout=2)
    stalled.pause()
    with pytest.raises(farstep.UnavailableError, match=re.escape(stalled.address)):
        step_with(opt, 7.0)
    assert (p == 1).all()
    stalled.resume()
    step_with(opt, 1.0)
    assert_state(opt, p, master=0.9, exp_avg=0.1, step=1)


@pytest.mark.usefixtures("transport")
def test_a_stall_that_ended_before_the_step_is_no_error(adamw, start_server):
    server, model = start_server(), Weighted()
    opt = adamw(model.named_parameters(), servers=server.address, timeout=1)
    farstep.overlap(model, opt)
    model(1).backward()
    opt.step()
    opt.zero_grad()
    loss = model(1)
    server.pause()
    loss.backward()
    time.sleep(2.5)  # The push times out, with nobody waiting for it.
    server.resume()
    opt.step()
    opt.synchronize()
    assert_state(opt, model.weight, master=0.8, exp_avg=0.19, step=2)


def test_a_stall_that_ended_before_the_weights_were_needed_is_no_error(adamw, server, tmp_path):
    with closing(Valve(server.address)) as valve:
        model = Weighted()
        options = {"timeout": 1, "timeline": tmp_path / "trace.json"}
        with adamw(model.named_parameters(), servers=valve.address, **options) as opt:
            farstep.overlap(model, opt)
            model(1).backward()
            with valve.shut():
                opt.step()
                time.sleep(2)  # The pull times out, with nobody waiting for it.
            assert model(1).item() == 512 * torch.tensor(0.9).bfloat16().item()


@pytest.mark.usefixtures("transport")
def test_a_dead_server_is_named_and_the_others_do_not_step(adamw, start_server):
    server = start_server()
    doomed = start_server()
    p = ones(2 * CHUNK)
    opt = adamw([p], servers=addresses([server, doomed]), timeout=2)
    step_with(opt, 1.0)
    weights = p.detach().clone()
    doomed.kill()
    with pytest.raises(farstep.UnavailableError, match=re.escape(doomed.address)):
        step_with(opt, 1.0)
    assert (p == weights).all()
    assert [job["step"] for job in server.jobs()] == [1]
    opt.close()
    assert server.jobs() == []


@pytest.mark.usefixtures("transport")
def test_a_server_that_restarted_empty_is_an_error_never_a_fresh_start(adamw, start_server):
    server = start_server()
    doomed = start_server()
    p = ones(2 * CHUNK)
    opt = adamw([p], servers=addresses([server, doomed]), timeout=PATIENCE)
    step_with(opt, 1.0)
    weights = p.detach().clone()
    doomed.kill()
    restarted = start_server(listen=doomed.address)
    for _ in range(2):
        with pytest.raises(farstep.JobLostError, match=re.escape(doomed.address)) as error:
            step_with(opt, 1.0)
        assert error.value.reason == "restarted"
    assert (p == weights).all()
    assert restarted.jobs() == []


def test_other_threads_run_during_remote_calls(adamw, server):
    # The relay is Python threads, so no call that kept the GIL could get an answer.
    with closing(Relay(server.address)) as relay:
        p = ones(CHUNK)
        opt = adamw([p], servers=relay.address, timeout=10)
        step_with(opt, 1.0)
        opt.load_state_dict(opt.state_dict())
        assert_state(opt, p, master=0.9)
        opt.close()
        assert server.jobs() == []


def test_other_threads_run_during_an_embedded_step(adamw):
    p = ones(LARGE)
    opt = adamw([p])
    fill_gradients([p], 1.0)
    weights = p.detach().view(-1)[:: CHUNK // 2]
    done, half_written = threading.Event(), threading.Event()

    def watch():
        while not done.is_set():
            # tolist() keeps the GIL, so it sees a mixture only while the step runs without it.
            if len(set(weights.tolist())) > 1:
                half_written.set()

    watcher = threading.Thread(target=watch)
    watcher.start()
    for _ in range(100):
        opt.step()
        if half_written.is_set():
            break
    done.set()
    watcher.join()
    assert half_written.is_set()


@pytest.mark.parametrize(("direction", "applied"), [("push", 0), ("pull", 1)])
def test_ctrl_c_returns_from_a_stalled_step_which_applies_once_or_not_at_all(
    adamw, start_server, direction, applied
):
    server = start_server("--no-shm")
    with closing(Relay(server.address)) as relay:
        p = ones(LARGE)
        opt = adamw([p], servers=relay.address)
        fill_gradients([p], 1.0)
        with ctrl_c_while_stalled(server, relay, direction):
            opt.step()
        # The call has returned, so it may no longer rely on this memory.
        opt.zero_grad()

        opt.synchronize()
        assert_state(opt, p, master=1 - 0.1 * applied, step=applied)
        step_with(opt, 1.0)
        assert opt.last_step.step == applied + 1
        assert_state(opt, p, master=0.9 - 0.1 * applied, step=applied + 1)
        opt.close()


def test_half_pulled_weights_are_not_taken_for_an_edit(adamw, start_server):
    server = start_server("--no-shm")
    with closing(Relay(server.address)) as relay:
        p = ones(LARGE)
        opt = adamw([p], servers=relay.address)
        with ctrl_c_while_stalled(server, relay, "pull"):
            step_with(opt, 1.0)
        opt.step()
        assert_state(opt, p, master=0.8, step=2)
        opt.close()


def test_a_server_that_starts_late_is_found_within_a_short_timeout(adamw, start_server):
    first = start_server()
    first.kill()
    with ThreadPoolExecutor() as pool:
        opening = pool.submit(adamw, [ones(3)], servers=first.address, timeout=4)
        assert not wait([opening], timeout=0.5).done
        start_server(listen=first.address)
        opt = opening.result()
    step_with(opt, 1)
    assert opt.last_step.step == 1


def test_ctrl_c_at_any_call_of_a_step_leaves_the_optimizer_usable(adamw):
    p = ones(3)
    opt = adamw([p], lr=1e-3)
    step_with(opt, 1)
    for moment in itertools.count(1):
        events = itertools.count(1)

        # Python handles signals where a function begins, and after a call into C.
        def press(frame, event, _, moment=moment, events=events):
            ours = "farstep" in frame.f_code.co_filename or "contextlib" in frame.f_code.co_filename
            if ours and event in ("call", "c_return") and next(events) == moment:
                raise KeyboardInterrupt

        try:
            sys.setprofile(press)
            opt._step()
            sys.setprofile(None)
        except KeyboardInterrupt:
            # While the traceback is alive, as in a handler that saves.
            steps = opt.state_dict()["state"][0]["step"].item()
        if next(events) <= moment:
            break
        assert torch.is_grad_enabled()
        opt.step()
        assert opt.last_step.step == steps + 1
        assert torch.equal(p, opt.read_state(p)["master"].bfloat16())
    assert moment > 100
