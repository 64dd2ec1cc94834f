"""`last_step` and `restored_from` describe the job, however the optimizer came by it."""

import math
from functools import partial

import pytest

import farstep
from tensors import ones, step_with


def facts(optimizer):
    report = optimizer.last_step
    return report.step, report.skipped, report.grad_norm, report.loss_scale


@pytest.mark.parametrize("lost", [False, True])
def test_a_resume_knows_the_last_step_and_where_it_came_from(adamw, start_server, tmp_path, lost):
    series = farstep.Checkpoints(tmp_path, every=2)
    make = partial(adamw, servers=start_server().address, job="run", checkpoint=series)
    first = make([ones(4)], loss_scale=8)
    for gradient in (8, 24):
        step_with(first, gradient)
    first.close(delete=lost)
    assert facts(first) == (2, False, 6, 8)

    p = ones(4)
    heir = make([p], loss_scale=8, resume=True)
    folder = str(tmp_path / "run/000001-step-2") if lost else None
    assert (facts(heir), heir.restored_from) == (facts(first), folder)
    # This makes it open the job a second time.
    heir.param_groups[0]["params"] = [ones(4)]
    step_with(heir, 8)
    assert (facts(heir), heir.restored_from) == ((3, False, 2, 8), folder)


def test_a_load_takes_the_last_step_back(adamw, tmp_path):
    optimizer = adamw([ones(4)])
    fresh = optimizer.state_dict()
    step_with(optimizer, 3)
    optimizer.save(tmp_path)
    state = optimizer.state_dict()
    step_with(optimizer, 1)
    optimizer.load(tmp_path)
    assert facts(optimizer) == (1, False, 6, 1)
    optimizer.load_state_dict(state)
    assert optimizer.last_step.step == 1
    assert math.isnan(optimizer.last_step.grad_norm)
    optimizer.load_state_dict(fresh)
    assert optimizer.last_step is None


def test_the_skip_that_raises_is_the_last_step_and_lowers_the_scale(adamw, tmp_path):
    make = partial(adamw, loss_scale=farstep.LossScale(initial=8), max_skips=1)
    optimizer = make([ones(4)])
    step_with(optimizer, 8)
    with pytest.raises(farstep.NonFiniteError):
        step_with(optimizer, math.inf)
    assert (facts(optimizer), optimizer.loss_scale) == ((1, True, math.inf, 8), 4)
    optimizer.save(tmp_path)
    heir = make([ones(4)])
    heir.load(tmp_path)
    assert facts(heir) == facts(optimizer)


def test_a_script_may_clear_it_until_the_next_step(adamw):
    param = ones(3)
    optimizer = adamw([param])
    for step in (1, 2):
        optimizer.last_step = None
        assert optimizer.last_step is None
        step_with(optimizer, 1.0)
        assert optimizer.last_step.step == step
