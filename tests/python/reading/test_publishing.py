"""The trainers' side: `publish_every=` and `publish()`, with each other feature."""

import pytest
import torch
import torch.distributed as dist
from published import assert_equal, trained
from torch.distributed.device_mesh import init_device_mesh

import farstep
import streamed
from farstep._run.arguments import parse
from frameworks.loops import FRAMEWORKS, Plan, spawn, train
from ranks import training
from ranks.launch import on_ranks


def test_versions_come_at_multiples_and_on_request(start_job):
    job = start_job(publish_every=2)
    reader = job.reader()
    job.optimizer.publish()
    expected = {0: trained(job.model)}
    for step in range(1, 6):
        expected[step] = job.step()
        assert reader.wait() == step - step % 2
        assert_equal(reader.snapshot(), expected[step - step % 2])
    ids = set()
    for value in (3, 4):
        job.model.wide.weight.data[700] = value
        job.optimizer.publish()
        with reader.snapshot() as snapshot:
            assert snapshot.step == 5
            assert_equal(snapshot, trained(job.model))
            ids.add(snapshot.id)
    assert len(ids) == 2


@pytest.mark.parametrize("mode", ["overlap", "delay", "streaming"])
def test_with_weights_that_are_on_their_way(start_job, mode):
    model = streamed.Model()
    job = start_job(model)
    optimizer, reader = job.optimizer, job.reader()
    if mode == "streaming":
        farstep.stream_weights(model, optimizer, streamed.size_of(model) // 4, device="cpu")
    else:
        farstep.overlap(model, optimizer, 0 if mode == "delay" else None)

    def weights():
        optimizer.synchronize()
        state = model.state_dict()
        return {
            name: state[name].clone() for name, p in model.named_parameters() if p.requires_grad
        }

    optimizer.publish()
    assert_equal(reader.snapshot(), weights())
    for step in (2, 4):
        streamed.train(model, optimizer, range(2))
        assert reader.wait(after=step - 1) == step
        assert_equal(dict(reader.snapshot()), weights())
        with torch.no_grad():
            model.blocks[3].up.bias.fill_(step)
        optimizer.publish()
        assert_equal(read := dict(reader.snapshot()), weights())
        assert (read["blocks.3.up.bias"] == step).all()
    streamed.train(model, optimizer, range(1))
    optimizer.publish()
    assert_equal(dict(reader.snapshot()), weights())


@pytest.mark.parametrize(("nodes", "shard"), [((2,), False), ((1, 1), False), ((2,), True)])
@on_ranks()
def test_ranks_publish_together(rank, nodes, shard):
    model, name = training.network(), f"ranks-{len(nodes)}-{shard}"
    if shard:
        model = training.sharded(model, init_device_mesh("cpu", (2,)))
    optimizer = training.optimizer_for(model, overlap=True, job=name, publish_every=2)
    with farstep.Reader(job=name) as reader:
        for step in range(4):
            if step != 2:
                optimizer.synchronize()
                with torch.no_grad():
                    model[0].up.bias.add_(1)
                optimizer.publish()
            assert reader.wait(after=step - 1) == step
            read = dict(reader.snapshot())
            optimizer.synchronize()
            assert_equal(read, {n: training.whole(p.detach()) for n, p in model.named_parameters()})
            dist.barrier()
            training.loss_of(model, step, rank).backward()
            optimizer.step()
            optimizer.zero_grad()
        if shard:
            with pytest.raises(farstep.UsageError, match="is a DTensor"):
                reader.update(model)
    optimizer.close(delete=True)


def publishes(plan):
    record = train(plan)
    with farstep.Reader(job=plan.options["job"]) as reader:
        record.optimizer.synchronize()
        weights = trained(record.model)
        fresh = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
        assert reader.update(fresh) == 4
        assert_equal(fresh, weights)
    record.optimizer.close(delete=True)


@pytest.mark.parametrize(
    ("framework", "variant"), [*((each, "") for each in FRAMEWORKS), ("trainer", "peft")]
)
def test_the_frameworks_publish(framework, variant, rank_servers, tmp_path):
    options = {"job": f"published-{framework}{variant}", "publish_every": 2}
    plan = Plan(framework, tmp_path, precision="bf16", variant=variant, steps=4, options=options)
    spawn(publishes, 1, rank_servers, plan=plan)


def test_farstep_run_has_the_option(capsys):
    words = ["--publish-every", "5", "--servers", "host:1", "-m", "train"]
    assert parse(["--job", "run", *words]).options["publish_every"] == 5
    with pytest.raises(SystemExit):
        parse(words)
    assert "pass --job" in capsys.readouterr().err


def test_what_cannot_be_published_is_refused(adamw, server, start_job):
    params = [torch.nn.Parameter(torch.ones(3))]
    for options, message in (({}, "embedded server"), ({"servers": server.address}, "pass job=")):
        with pytest.raises(farstep.UsageError, match=message):
            adamw(params, publish_every=1, **options)
        with adamw(params, **options) as optimizer, pytest.raises(ValueError, match=message):
            optimizer.publish()
    for value in (0, True, 1.5, "2"):
        with pytest.raises(farstep.UsageError, match=r"publish_every.* must be"):
            adamw(params, publish_every=value)
    job = start_job(average=0.9)
    with job.optimizer.averaged_weights(), pytest.raises(ValueError, match="averaged_weights"):
        job.optimizer.publish()
    assert_equal(job.step(), dict(job.reader().snapshot()))
