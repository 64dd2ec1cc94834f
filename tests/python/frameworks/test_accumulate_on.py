"""Where the integrations sum micro-batches: what "auto" chooses, says and keeps."""

import logging
import uuid
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from loops import FRAMEWORKS, Plan, checkpoint_of, spawn, train, world
from torch.utils.checkpoint import checkpoint

import farstep
from devices import also_on_gpu
from overlapping import Weighted
from released import stored
from tensors import assert_state

GIB = 1 << 30
each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)


def free_memory(size):
    return patch.object(farstep._native, "available_memory", lambda: size)


def as_before_the_record():
    return patch("farstep._frameworks.run.KEY", "nothing of the kind")


@contextmanager
def listening():
    """Gives a list of Farstep's lines on accumulation."""
    lines, handler, logger = [], logging.Handler(), logging.getLogger("farstep")
    handler.addFilter(lambda record: record.module == "accumulation")
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)


def pushes(record):
    """How often the last step has pushed the gradient."""
    pushed = torch.tensor(record.reports[-1].bytes_pushed, device=record.model.device)
    if world()[1] > 1:
        torch.distributed.all_reduce(pushed)
    size = sum(p.numel() * p.itemsize for p in record.model.parameters() if p.requires_grad)
    return pushed.item() / size


def assert_same_bits(record, oracle):
    torch.testing.assert_close(record.state(), oracle.state(), rtol=0, atol=0)


def has_the_servers_bits_in_fp32(plan):
    """Nothing is rounded there. The epoch's six batches make a step of four and one of two."""
    name = (
        "accumulate_grad_batches"
        if plan.framework == "lightning"
        else "gradient_accumulation_steps"
    )
    plan = replace(plan, steps=3, arguments={name: 4})
    oracle = train(replace(plan, options={**plan.options, "accumulate_on": "servers"}))
    assert pushes(oracle) == 4
    for chosen in ({}, {"accumulate_on": "gpu"}):
        with listening() as lines:
            record = train(replace(plan, options=plan.options | chosen))
        assert_same_bits(record, oracle)
        assert pushes(record) == 1
        assert len(lines) == (not chosen and world()[0] == 0)
        assert all("in fp32 on the host" in line for line in lines)


@also_on_gpu(framework=["trainer"], variant=["fsdp"])
@pytest.mark.parametrize(
    ("framework", "variant", "ranks", "options"),
    [
        ("trainer", "fsdp", 2, {}),
        ("accelerate", "", 2, {"device_memory": "1MiB"}),
        ("lightning", "", 1, {}),
    ],
)
def test_the_default_pushes_once(framework, variant, ranks, options, rank_servers, tmp_path):
    plan = Plan(framework, tmp_path, variant=variant, options=options)
    spawn(has_the_servers_bits_in_fp32, ranks, rank_servers, plan=plan)


def keeps_its_choice(plan):
    # The Trainer's default schedule depends on the number of steps, of which the start has fewer.
    arguments = {"lr_scheduler_type": "constant"} if plan.framework == "trainer" else {}
    plan = replace(plan, precision="bf16", steps=3, arguments=arguments)
    oracles = {
        place: train(replace(plan, options={"accumulate_on": place}))
        for place in ("host", "servers")
    }
    with pytest.raises(AssertionError):
        assert_same_bits(*oracles.values())
    # Each resume has the memory that would make it choose the other place.
    for place, first, then in (
        ("host", free_memory(2 * GIB), free_memory(GIB)),
        ("servers", free_memory(GIB), free_memory(2 * GIB)),
        ("servers", as_before_the_record(), free_memory(2 * GIB)),
    ):
        given = {"accumulate_on": place} if first.attribute == "KEY" else {}
        job, folder = uuid.uuid4().hex, plan.folder / uuid.uuid4().hex
        named = replace(plan, folder=folder, options={"job": job, "resume": "auto"})
        with first:
            start = replace(named, steps=2, save_every=2, options=named.options | given)
            train(start).optimizer.close()
        saved = replace(plan, checkpoint=checkpoint_of(plan.framework, folder, 2))
        for resume in (named, saved):
            with then, listening() as lines:
                record = train(resume)
            assert_same_bits(record, oracles[place])
            assert ["keep the bits" in line for line in lines] == [True]
            record.optimizer.close(delete=True)


@each_framework
def test_a_resume_keeps_the_choice_and_the_bits(framework, rank_servers, tmp_path):
    spawn(keeps_its_choice, 1, rank_servers, plan=Plan(framework, tmp_path))


def follows_accelerates_other_ways(plan):
    from accelerate.utils import GradientAccumulationPlugin

    from farstep.accelerate import Accelerator

    each = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    assert pushes(train(replace(plan, steps=1, arguments={"accelerator_config": each}))) == 1

    # A loop that counts for itself gives no sign of which pass is the last.
    accelerator = Accelerator(cpu=True, gradient_accumulation_plugin=GradientAccumulationPlugin(1))
    model = Weighted()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    with listening() as lines:
        for _ in range(3):
            for gradient in (3, -2):
                accelerator.backward(model(gradient))
            optimizer.step()
            optimizer.zero_grad()
    assert ["pushed 2 backward passes" in line for line in lines] == [True]
    assert_state(accelerator.farstep, model.weight, exp_avg=1 - 0.9**3)


def test_passes_outside_no_sync(rank_servers, tmp_path):
    spawn(follows_accelerates_other_ways, 1, rank_servers, plan=Plan("trainer", tmp_path))


# 256 + 1 + 1 + 1 is 256 in bf16, 259 in fp32, and 260 if that is rounded once.
MOMENTS = {"trainer": 25.6, "servers": 25.9, "host": 26}


def engine_for(stage=2, passes=4, model=None, **options):
    config = {
        "optimizer": {"type": "AdamW", "params": {"lr": 0.1}},
        "zero_optimization": {"stage": stage},
        "gradient_accumulation_steps": passes,
        "gradient_clipping": 0,
    }
    return farstep.from_deepspeed_config(model or Weighted(), config, **options)


def place_of(engine):
    """Takes a step, and tells from its bits where it has summed."""
    before = engine.optimizer.read_state(engine.weight)["exp_avg"][0].item()
    for gradient in (256, 1, 1, 1):
        engine.backward(engine(gradient), scale_wrt_gas=False)
        engine.step()
    added = engine.optimizer.read_state(engine.weight)["exp_avg"][0].item() - 0.9 * before
    (place,) = (place for place, moment in MOMENTS.items() if abs(added - moment) < 0.01)
    return place


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_every_stage_sums_on_the_host_unless_told_otherwise(stage):
    for options, place in (
        ({}, "host"),
        ({"accumulate_on": "gpu"}, "host"),
        ({"accumulate_on": "servers"}, "servers"),
        ({"accumulate_on": "trainer"}, "trainer"),
        ({"overlap": False}, "trainer"),
    ):
        engine = engine_for(stage, **options)
        with engine.optimizer:
            assert place_of(engine) == place


@pytest.mark.parametrize(("spare", "place"), [(0, "host"), (-1, "servers")])
def test_auto_leaves_room_to_spare_and_says_so_once(spare, place):
    with free_memory(GIB + 6 * 512 + spare), listening() as lines:
        engine = engine_for(stage=1)
        with engine.optimizer:
            assert [place_of(engine), place_of(engine)] == [place, place]
    (line,) = lines
    assert place in line
    assert "1.00 GiB that are free" in line


def choose_together():
    rank, _ = world()
    # The two partitions are one whole, and the rank with the least memory counts.
    for spare, place in ((0, "host"), (-1, "servers")):
        with free_memory(GIB + 6 * 512 + spare if rank else 9 * GIB):
            engine = engine_for()
            assert place_of(engine) == place
    with pytest.raises(farstep.UsageError, match=r"disagree.*accumulate_on='gpu'"):
        engine_for(accumulate_on=("auto", "gpu")[rank])


def test_all_ranks_take_one_choice(rank_servers):
    spawn(choose_together, 2, rank_servers)


def test_one_micro_batch_costs_no_sum_and_no_line():
    with free_memory(0), listening() as lines:
        for place in ("auto", "host", "gpu"):
            engine = engine_for(passes=1, accumulate_on=place)
            with engine.optimizer:
                engine.backward(engine(3))
                engine.step()
                assert_state(engine.optimizer, engine.weight, exp_avg=0.3)
                assert engine.optimizer._session.accumulator._sums is None
    assert not lines


@pytest.mark.parametrize(
    ("stage", "first", "then", "place"),
    [
        (1, None, "auto", "trainer"),
        (2, None, "auto", "servers"),
        (1, None, "host", "host"),
        (1, "servers", "auto", "servers"),
        (2, "trainer", "auto", "trainer"),
        (2, "gpu", "auto", "host"),
    ],
)
def test_an_engine_goes_on_as_it_began(server, tmp_path, stage, first, then, place):
    job = {"servers": server.address, "job": uuid.uuid4().hex, "resume": "auto"}
    engine = engine_for(stage, accumulate_on=first or "auto", **job)
    with engine.optimizer, as_before_the_record() if first is None else free_memory(GIB):
        place_of(engine)
        engine.save_checkpoint(tmp_path)
    for chosen in (then, "auto"):  # The second finds what the first has recorded.
        engine = engine_for(stage, accumulate_on=chosen, **job)
        assert place_of(engine) == place
        assert engine._run.accumulation.place == place
        engine.optimizer.close(delete=chosen == "auto" and engine.global_steps == 3)
    for with_state in (True, False):
        engine = engine_for(stage, accumulate_on=then)
        with engine.optimizer:
            engine.load_checkpoint(tmp_path, load_optimizer_states=with_state)
            assert place_of(engine) == (place if with_state else "host")


def test_the_releases_checkpoint_goes_on_as_its_stage_did():
    engine = stored.make_engine()
    with engine.optimizer:
        engine.load_checkpoint(stored.STORED / "engine")
        assert engine._run.accumulation.place == "trainer"


def test_a_kept_choice_that_no_longer_fits_stops_with_the_fix(tmp_path):
    engine = engine_for()
    with engine.optimizer:
        place_of(engine)
        engine.save_checkpoint(tmp_path)
    with free_memory(100 << 20):
        for options in ({}, {"accumulate_on": "host"}):
            engine = engine_for(**options)
            reason = "^summing" if options else "run that it resumes, but summing"
            with engine.optimizer:
                engine.load_checkpoint(tmp_path)
                with pytest.raises(farstep.OutOfMemoryError, match=f'{reason}.*_on="servers"'):
                    place_of(engine)
                assert engine.optimizer.last_step.step == 1
        engine = engine_for(accumulate_on="servers")
        with engine.optimizer:
            engine.load_checkpoint(tmp_path)
            assert place_of(engine) == "servers"
    engine = engine_for(overlap=False)
    with engine.optimizer, listening() as lines:
        engine.load_checkpoint(tmp_path)
        assert place_of(engine) == "trainer"
    (line,) = lines
    assert line == (
        'Farstep sums micro-batches in p.grad, and pushes once a step (accumulate_on="auto"), '
        "since overlap=False."
    )


def test_what_cannot_work_is_refused_at_set_up():
    for place in ("host", "gpu"):
        with pytest.raises(farstep.UsageError, match=f'"{place}" needs the overlap'):
            engine_for(accumulate_on=place, overlap=False)
    for place in ("cpu", "", None, True):
        with pytest.raises(farstep.UsageError, match='must be "auto", "host", "gpu", "servers" or'):
            engine_for(accumulate_on=place)


@pytest.mark.parametrize("place", ["host", "servers"])
def test_an_engine_sums_passes_that_end_within_a_reentrant_checkpoint(place):
    class Checkpointed(Weighted):
        def forward(self, gradient):
            given = torch.tensor(float(gradient), requires_grad=True)
            return checkpoint(super().forward, given, use_reentrant=True)

    engine = engine_for(model=Checkpointed(), accumulate_on=place)
    with engine.optimizer:
        assert place_of(engine) == place
