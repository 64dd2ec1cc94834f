"""gradients= in each framework, against a run with exact pushes and one that is not stopped."""

from dataclasses import replace

import pytest
from loops import FRAMEWORKS, Plan, spawn, train
from test_resuming import assert_goes_on_from, named, run, uninterrupted


def resumes_with_smaller_pushes(plan):
    record, oracle = train(plan), uninterrupted(plan)
    assert_goes_on_from(record, oracle, 2)
    record.optimizer.close(delete=True)
    exact = uninterrupted(replace(plan, options={}))
    assert record.reports[-1].bytes_pushed < 0.6 * exact.reports[-1].bytes_pushed
    assert oracle.losses != exact.losses
    assert oracle.losses == pytest.approx(exact.losses, rel=0.02)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_run_pushes_less_and_goes_on_through_a_kill(framework, rank_servers, tmp_path):
    options = {"gradients": "int8"}
    plan = named(Plan(framework, tmp_path, precision="bf16", steps=4, options=options))
    spawn(run, 1, rank_servers, expect="died", plan=replace(plan, kill_at=2))
    spawn(resumes_with_smaller_pushes, 1, rank_servers, plan=plan)
