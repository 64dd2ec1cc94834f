"""Where Accelerate's loaders go on after a resume, in loops of the shapes that users write."""

import uuid
from itertools import chain, islice

import pytest
import torch
from loops import spawn
from torch import nn
from torch.utils.data import DataLoader

import farstep
from farstep.accelerate import Accelerator

EPOCHS = 3


class StoppedError(Exception):
    pass


def run(shape, folder, stop_at=0, load=False, **options):
    """Returns the samples of each step. Six batches of one make an epoch, and two a step."""
    torch.manual_seed(0)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, **options)
    model = nn.Linear(1, 1)
    order = torch.Generator().manual_seed(1)
    loader = DataLoader(torch.arange(6.0)[:, None], shuffle=True, generator=order)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), loader
    )
    if load:
        accelerator.load_state(folder)
    steps, batches = [], []

    def look():
        with torch.no_grad():
            assert len(list(loader)) == 6

    def stop_if(due):
        if due and len(steps) == stop_at > 0:
            accelerator.save_state(folder)
            raise StoppedError

    first = accelerator.epoch
    if shape == "peeks" and (load or accelerator.run.replay):
        next(iter(loader))
    try:
        for _ in range(first, EPOCHS):
            for batch in islice(loader, 4) if shape == "capped" else loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch).sum())
                    optimizer.step()
                    optimizer.zero_grad()
                batches.append(int(batch))
                if accelerator.sync_gradients:
                    steps.append(batches)
                    batches = []
                stop_if(shape != "capped" and accelerator.sync_gradients != (shape == "midway"))
            stop_if(shape == "capped")
            if shape == "evaluates":
                look()
    except StoppedError:
        accelerator.farstep.close()
    else:
        accelerator.farstep.close(delete=True)
    # A loop that was left would go on telling Accelerate when to step.
    accelerator.gradient_state._reset_state()
    return steps


def goes_on(shape, folder):
    oracle = run(shape, folder)
    for stop_at in (2, 4):
        job = {"job": uuid.uuid4().hex, "resume": "auto"}
        run(shape, folder, stop_at, **job)
        assert run(shape, folder, load=True) == oracle[stop_at:]
        live = run(shape, folder, **job)
        if shape != "capped":  # Such a loop counts its batches afresh.
            assert live == oracle[stop_at - 1 :]


@pytest.mark.parametrize("shape", ["peeks", "evaluates", "capped", "midway"])
def test_the_same_samples_follow(shape, rank_servers, tmp_path):
    spawn(goes_on, 1, rank_servers, shape=shape, folder=tmp_path)


def finds_its_own_place(folder):
    run("plain", folder, 1)
    accelerator, model = Accelerator(cpu=True), nn.Linear(1, 1)
    prepared = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), DataLoader(range(6))
    )
    accelerator.load_state(folder)
    assert len(list(prepared[2])) == 6
    assert (accelerator.epoch, len(list(prepared[2]))) == (0, 4)


def test_a_loop_that_does_not_ask_is_not_moved(rank_servers, tmp_path):
    spawn(finds_its_own_place, 1, rank_servers, folder=tmp_path)


def start(loaders=1, **options):
    accelerator, model = Accelerator(cpu=True, **options), nn.Linear(1, 1)
    data = (DataLoader(torch.ones(5, 1)) for _ in range(loaders))
    model, optimizer, *data = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), *data
    )

    def step(*batches):
        for batch in batches:
            accelerator.backward(model(batch).sum())
        optimizer.step()
        optimizer.zero_grad()

    return accelerator, step, *data


def takes_its_batches_first(job):
    accelerator, step, loader = start(job=job)
    for _ in range(2):
        batches = iter(loader)
        while window := list(islice(batches, 2)):
            step(*window)
    accelerator.farstep.close()
    accelerator, _, loader = start(job=job, resume=True)
    assert (accelerator.epoch, len(list(loader))) == (1, 1)
    accelerator.farstep.close(delete=True)


def test_a_loop_may_take_a_steps_batches_first(rank_servers):
    spawn(takes_its_batches_first, 1, rank_servers, job=uuid.uuid4().hex)


def counts_on(folder):
    for expected in (2, 4):
        accelerator, step, loader = start()
        if expected > 2:
            accelerator.load_state(folder)
        for batch in (batch for _ in range(2) for batch in loader):
            step(batch)
        accelerator.save_state(folder)
        accelerator.load_state(folder)
        assert accelerator.epoch == expected


def test_epochs_count_on_through_a_resume_that_did_not_ask(rank_servers, tmp_path):
    spawn(counts_on, 1, rank_servers, folder=tmp_path)


def trains_in_turns(folder):
    accelerator, step, first, second = start(2)
    for batch in chain(first, islice(second, 2)):
        step(batch)
    accelerator.save_state(folder)
    accelerator.load_state(folder)
    with pytest.raises(farstep.UsageError, match="same prepared loaders fed every step"):
        _ = accelerator.epoch
    assert (accelerator.completed_steps, len(list(second))) == (7, 5)


def test_loaders_that_train_in_turns_have_no_epoch(rank_servers, tmp_path):
    spawn(trains_in_turns, 1, rank_servers, folder=tmp_path)
