"""A resume never finds part of an edit."""

import threading
from contextlib import closing
from functools import partial

import pytest

import farstep
from relay import Relay
from servers import CHUNK, PATIENCE, addresses
from tensors import assert_state, ones, step_with

SIZE = 4 * CHUNK


@pytest.mark.parametrize("series", [False, True])
def test_a_job_with_half_an_edit_is_lost(adamw, start_server, tmp_path, series):
    near, far = start_server(), start_server("--no-shm")
    checkpoint = farstep.Checkpoints(tmp_path, every=None) if series else None
    make = partial(adamw, job="run", checkpoint=checkpoint)
    with closing(Relay(far.address)) as relay:
        p, released = ones(SIZE), threading.Event()
        first = make([p], servers=[near.address, relay.address], timeout=2)
        step_with(first, 1)
        if series:
            first.save()
        p.data.mul_(0.5)
        first.zero_grad()
        # An edit is the first thing of any size that this step sends.
        relay.after("push", 10_000, lambda: released.wait(PATIENCE))
        with pytest.raises(farstep.UnavailableError):
            first.step()
    released.set()
    first.close()

    p = ones(SIZE)
    resume = partial(make, [p], servers=addresses([near, far]), resume="auto")
    if series:
        heir = resume()
        assert heir.restored_from.endswith("step-1")
        assert_state(heir, p, master=0.9, step=1)
    else:
        with pytest.raises(farstep.JobLostError, match="changes that no step committed"):
            resume()


@pytest.fixture
def named(adamw, start_server):
    return partial(adamw, servers=start_server().address, job="run", resume="auto")


@pytest.mark.parametrize("then", ["step", "save"])
def test_an_edit_that_was_stepped_or_saved_is_resumed(named, tmp_path, then):
    p = ones(SIZE)
    first = named([p])
    step_with(first, 1)
    p.data.fill_(0.5)
    if then == "step":
        step_with(first, 1)
    else:
        first.save(tmp_path)
    p = ones(SIZE)
    assert_state(named([p]), p, master=0.4 if then == "step" else 0.5)


def test_seeding_a_tensor_that_no_step_counts_is_no_edit(named):
    first = named([ones(3)])
    step_with(first, 1)
    first.add_param_group({"params": [ones(5)]})
    p = ones(3)
    assert_state(named([p]), p, master=0.9, step=1)
