"""Kills, live resumes and checkpoints. The oracle is a run without them, bit for bit."""

import shutil
import uuid
from dataclasses import replace

import pytest
import torch
from loops import FRAMEWORKS, Plan, checkpoint_of, spawn, tiny_gpt, train, world

import farstep
from devices import also_on_gpu

each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)
VARIANTS = [
    *((framework, "", ranks) for framework in FRAMEWORKS for ranks in (1, 2)),
    *(("trainer", "peft", 1), ("trainer", "fsdp", 2), ("accelerate", "fsdp", 2)),
]


def named(plan, **changes):
    return replace(
        plan, options={**plan.options, "job": uuid.uuid4().hex, "resume": "auto"}, **changes
    )


def uninterrupted(plan):
    options = {key: value for key, value in plan.options.items() if key not in ("job", "resume")}
    return train(replace(plan, folder=plan.folder / "oracle", options=options, checkpoint=None))


def assert_goes_on_from(record, oracle, step):
    assert record.rates == oracle.rates[step:]
    torch.testing.assert_close(record.state(), oracle.state(), rtol=0, atol=0)


def resumes_live(plan, step):
    record = train(plan)
    assert_goes_on_from(record, uninterrupted(plan), step)
    record.optimizer.close(delete=True)


def run(plan):
    train(plan)


@also_on_gpu(framework=["trainer"], variant=[""], ranks=[1])
@pytest.mark.parametrize(("framework", "variant", "ranks"), VARIANTS)
def test_a_live_job_goes_on_through_kills(framework, variant, ranks, rank_servers, tmp_path):
    plan = named(Plan(framework, tmp_path, precision="bf16", variant=variant))
    # After the first step, an epoch's last, an epoch's first, and one in between.
    for more in (1, 2, 1, 1) if ranks == 1 and not variant else (3, 2):
        spawn(run, ranks, rank_servers, expect="died", plan=replace(plan, kill_at=more))
    spawn(resumes_live, ranks, rank_servers, plan=plan, step=5)


def resumes_after_a_skip(plan):
    record, oracle = train(replace(plan, overflow_at=0)), uninterrupted(plan)
    assert_goes_on_from(record, oracle, 4)
    record.optimizer.close(delete=True)


@each_framework
def test_a_kill_after_a_skipped_step_leaves_the_scheduler(framework, rank_servers, tmp_path):
    options = {"loss_scale": farstep.LossScale(initial=1024)}
    plan = named(Plan(framework, tmp_path, precision="fp16", overflow_at=4, options=options))
    spawn(run, 1, rank_servers, expect="died", plan=replace(plan, kill_at=4))
    spawn(resumes_after_a_skip, 1, rank_servers, plan=plan)


def knows_of_its_restore(plan):
    train(replace(plan, steps=4)).optimizer.close(delete=True)
    heir = train(replace(plan, steps=4)).optimizer
    assert heir.restored_from.endswith("step-3")
    assert heir.last_step.step == 4
    heir.close(delete=True)


@each_framework
def test_a_restored_run_knows_its_checkpoint(framework, rank_servers, tmp_path):
    options = {"checkpoint": farstep.Checkpoints(tmp_path / "series", every=3)}
    plan = named(Plan(framework, tmp_path, options=options))
    spawn(knows_of_its_restore, 1, rank_servers, plan=plan)


def rewinds(plan):
    oracle = uninterrupted(plan)
    # Within an epoch, and at its end.
    for step in (2, 3):
        checkpoint = checkpoint_of(plan.framework, plan.folder, step)
        record = train(replace(plan, checkpoint=checkpoint, folder=plan.folder / f"from-{step}"))
        assert_goes_on_from(record, oracle, step)
        record.optimizer.close(delete=step == 3)


@also_on_gpu(variant=[""], ranks=[2])
@pytest.mark.parametrize(("framework", "variant", "ranks"), VARIANTS)
def test_a_checkpoint_rewinds_a_job_that_is_ahead(
    framework, variant, ranks, rank_servers, tmp_path
):
    plan = named(Plan(framework, tmp_path, precision="bf16", variant=variant, save_every=1))
    spawn(run, ranks, rank_servers, expect="died", plan=replace(plan, kill_at=5))
    spawn(rewinds, ranks, rank_servers, plan=plan)


def refuses_mixtures(plan):
    train(plan).optimizer.close()
    early, late = (checkpoint_of(plan.framework, plan.folder, step) for step in (2, 4))

    def state(path):
        return next(path.parent.glob(f"{path.name}.farstep/*"), path / "farstep")

    if world()[0] == 0:
        shutil.copytree(state(late), state(early), dirs_exist_ok=True)
        (state(late) / "manifest.json").unlink()
    for checkpoint, message in ((early, "mixes two points in time"), (late, "never finished")):
        with pytest.raises(farstep.CheckpointError, match=message):
            train(replace(plan, checkpoint=checkpoint))

    other = FRAMEWORKS[FRAMEWORKS.index(plan.framework) - 1]
    with farstep.AdamW([{"params": []}], job=plan.options["job"], resume=True) as visitor:
        assert visitor.state_dict()["farstep"]["step"] == 6
    if plan.framework == "accelerate":  # Lightning's names for the tensors differ.
        with pytest.raises(farstep.UsageError, match="last stepped by Accelerate"):
            train(replace(plan, framework=other))
    with farstep.AdamW([{"params": []}], job=plan.options["job"], resume=True) as visitor:
        visitor.close(delete=True)


@each_framework
def test_a_mix_of_two_points_in_time_is_refused(framework, rank_servers, tmp_path):
    plan = named(Plan(framework, tmp_path, save_every=2, steps=6))
    spawn(refuses_mixtures, 2, rank_servers, plan=plan)


def takes_the_frameworks_own_checkpoint(plan):
    theirs = train(replace(plan, kind="torch"))
    # Only the Trainer finds its place in the data, and its random state, from such a one.
    plan = replace(plan, checkpoint=checkpoint_of(plan.framework, plan.folder, 3))
    if plan.framework == "accelerate":
        with pytest.raises(farstep.UsageError, match="find your place from"):
            train(plan)
    record = train(replace(plan, own_place=True))
    assert record.rates == pytest.approx(theirs.rates[3:])
    assert record.reports[0].step == 4
    if plan.framework == "trainer":
        assert record.losses == pytest.approx(theirs.losses[6:], rel=1e-4)


@each_framework
def test_a_checkpoint_of_pytorchs_adamw_is_taken_over(framework, rank_servers, tmp_path):
    plan = Plan(framework, tmp_path, save_every=3)
    spawn(takes_the_frameworks_own_checkpoint, 1, rank_servers, plan=plan)


def plain_is_not_half_resumed(plan):
    first = train(plan)
    first.optimizer.close()
    with pytest.raises(farstep.UsageError, match="the framework's step, scheduler and data"):
        train(plan)
    checkpoint = checkpoint_of(plan.framework, plan.folder, 3)
    record = train(replace(plan, checkpoint=checkpoint))
    assert [report.step for report in record.reports] == [4, 5, 6, 7, 8]
    assert record.rates == pytest.approx(first.rates[3:])
    record.optimizer.close(delete=True)

    train(replace(plan, kind="farstep", options={}, folder=plan.folder / "own"))
    checkpoint = checkpoint_of(plan.framework, plan.folder / "own", 3)
    with pytest.raises(farstep.UsageError, match="the state is in the folder"):
        train(replace(plan, options={}, checkpoint=checkpoint))


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_a_plain_optimizer_is_never_half_resumed(framework, rank_servers, tmp_path):
    plan = named(Plan(framework, tmp_path, kind="plain", save_every=3))
    spawn(plain_is_not_half_resumed, 1, rank_servers, plan=plan)


def restores_what_the_optimizer_lacks(plan):
    def build(value):
        model = tiny_gpt()
        model.spare = torch.nn.Parameter(torch.tensor(value))
        return model

    train(replace(plan, build=lambda _: build(1.0)))
    checkpoint = checkpoint_of(plan.framework, plan.folder, 2)
    assert train(replace(plan, build=lambda _: build(2.0), checkpoint=checkpoint)).model.spare == 1


@each_framework
def test_a_trainable_tensor_outside_the_optimizer_is_restored(framework, rank_servers, tmp_path):
    plan = Plan(framework, tmp_path, save_every=2, steps=3, left_out=("spare",))
    spawn(restores_what_the_optimizer_lacks, 1, rank_servers, plan=plan)
