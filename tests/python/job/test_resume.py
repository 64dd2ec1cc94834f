"""Named jobs, which outlive their trainers."""

import math
from functools import partial

import pytest
import torch

import farstep
from overlapping import Net, Weighted, train
from servers import addresses, run_command
from tensors import assert_identical, assert_state, ones, snapshot, step_with


@pytest.fixture
def named(adamw, three_servers):
    servers = ",".join(addresses(three_servers))
    yield partial(adamw, servers=servers, job="run 7")
    run_command("job", "rm", "run 7", "--servers", servers)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_resumed_run_is_bit_identical_after_one_pull(adamw, named, overlap):
    def start(make, seed, **options):
        torch.manual_seed(seed)
        model = Net()
        optimizer = make(model.named_parameters(), max_grad_norm=0.1, **options)
        if overlap:
            farstep.overlap(model, optimizer)
        return model, optimizer

    model, undisturbed = start(adamw, 1)
    train(model, undisturbed, range(6))
    train(*start(named, 1), range(3))
    model, heir = start(named, 2, resume=True)
    assert heir.resumed
    size = sum(p.nbytes for p in model.parameters())
    traffic = heir._session.handle.job.traffic()
    assert (traffic.pushed, traffic.pulled) == (0, size)
    train(model, heir, range(3, 6))
    assert_identical(snapshot(heir), snapshot(undisturbed))


def test_resuming_drains_a_delayed_update(named):
    model = Weighted()
    optimizer = named(model.named_parameters())
    farstep.overlap(model, optimizer, delay_after=0)
    model(1).backward()
    optimizer.step()
    assert (model.weight == 1).all()

    model = Weighted()
    heir = named(model.named_parameters(), resume=True)
    farstep.overlap(model, heir, delay_after=0)
    assert (model.weight == 0.9).all()
    model(1).backward()
    heir.step()
    assert (model.weight == 0.9).all()
    heir.synchronize()
    assert (model.weight == 0.8).all()
    assert_state(heir, model.weight, master=0.8, exp_avg=0.19)
    with pytest.raises(farstep.AbortedError):
        optimizer.close()


def test_the_masters_come_back_and_not_just_the_weights(named):
    for resume in (False, True):
        p = ones(3)
        with named([p], lr=1e-4, resume=resume) as optimizer:
            for _ in range(10):
                step_with(optimizer, 1)
            master = optimizer.read_state(p)["master"]
    torch.testing.assert_close(master, torch.full([3], 0.998))


def test_options_the_loss_scale_and_user_state_are_those_of_the_last_step(named):
    first = named([ones(3)], loss_scale=farstep.LossScale(initial=8))
    first.param_groups[0].update(lr=0.05, betas=(0.8, 0.9))
    step_with(first, 8)
    first.user_state = b"\n\x00 at the skipped step"
    step_with(first, math.inf)
    first.user_state, first.param_groups[0]["lr"] = b"never committed", 9.0

    heir = named([ones(3)], loss_scale=farstep.LossScale(initial=8), resume=True)
    assert (heir.user_state, heir.loss_scale) == (b"\n\x00 at the skipped step", 4)
    assert (heir.param_groups[0]["lr"], heir.param_groups[0]["betas"]) == (0.05, (0.8, 0.9))


def test_user_state_is_bytes_up_to_its_limit(named):
    optimizer = named([ones(3)])
    optimizer.user_state = largest = bytes(range(256)) * (32 << 10)
    for value, words in (("text", "must be bytes"), (largest + b"x", "8,388,608 bytes")):
        with pytest.raises(farstep.UsageError, match=words):
            optimizer.user_state = value
    step_with(optimizer, 1)
    assert named([ones(3)], resume=True).user_state == largest


def test_a_zombie_can_neither_step_nor_delete_the_job(named):
    zombie = named([ones(3)])
    step_with(zombie, 1)
    p = ones(3)
    heir = named([p], resume=True)
    for attempt in (partial(step_with, zombie, 100), partial(zombie.close, delete=True)):
        with pytest.raises(farstep.AbortedError, match="fenced"):
            attempt()
    step_with(heir, 1)
    assert_state(heir, p, step=2, master=0.8, exp_avg=0.19)


def test_a_taken_name_says_how_to_resume_or_remove_it(named):
    first = named([ones(3)])
    step_with(first, 1)
    with pytest.raises(farstep.UsageError, match=r"'run 7', at step 1.*resume=True.*job rm"):
        named([ones(3)])
    step_with(first, 1)
    first.close(delete=True)
    assert not named([ones(3)]).resumed


def test_auto_says_that_it_starts_afresh_and_true_never_does(named, caplog):
    with pytest.raises(farstep.JobLostError, match="'run 7' cannot be resumed"):
        named([ones(3)], resume=True)
    assert not named([ones(3)], resume="auto").resumed
    assert "no job 'run 7' to resume" in caplog.text


@pytest.mark.parametrize("resume", [True, "auto"])
def test_a_server_that_restarted_empty_is_named_and_nothing_starts_from_zero(
    adamw, start_server, resume
):
    servers = [start_server(), start_server()]
    make = partial(adamw, servers=addresses(servers), job="run")
    with make([ones(3), ones(3)]) as optimizer:
        step_with(optimizer, 1)
    servers[1].kill()
    start_server(listen=servers[1].address)
    with pytest.raises(farstep.JobLostError, match=f"missing from {servers[1].address}"):
        make([ones(3), ones(3)], resume=resume)


def test_another_model_is_refused_and_the_job_stays(named):
    step_with(named([("w", ones(3))]), 1)
    for params, words in (([("v", ones(3))], "no tensor 'v'"), ([("w", ones(4))], "'w'")):
        with pytest.raises(farstep.UsageError, match=words):
            named(params, resume=True)
    p = ones(3)
    assert_state(named([("w", p)], resume=True), p, step=1, master=0.9)


def test_a_tensor_that_is_frozen_at_first_gets_its_weights_back(named):
    step_with(named([("a", ones(3)), ("b", ones(3))]), 1)
    a, b = ones(3), ones(3).requires_grad_(False)
    assert_state(named([("a", a), ("b", b)], resume=True), b, step=1, master=0.9)


def test_a_name_needs_servers_and_a_resume_needs_a_name(adamw, server):
    with pytest.raises(farstep.UsageError, match="farstep serve"):
        adamw([ones(3)], job="run")
    with pytest.raises(farstep.UsageError, match="pass job="):
        adamw([ones(3)], servers=server.address, resume=True)
