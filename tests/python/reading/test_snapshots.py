"""Snapshots, against the trainer's own weights."""

import weakref

import pytest
import torch
from published import Net, assert_equal, trained
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import farstep
from farstep._reading import lease
from servers import run_command


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(lease, "BATCH_BYTES", 2048)


def test_each_step_is_read_as_the_trainer_has_it(transport, start_server, start_job):
    job = start_job(servers=[start_server(), start_server()])
    reader, model = job.reader(), Net()
    for step in range(1, 4):
        weights = job.step()
        assert reader.wait(after=step - 1) == step
        with reader.snapshot() as snapshot:
            assert snapshot.step == step
            assert_equal(snapshot, weights)
        assert reader.update(model) == step
        assert_equal(trained(model), weights)


def test_a_slow_reader_gets_one_step_and_may_keep_its_tensors(start_job, small_batches, device):
    job = start_job()
    weights, kept = job.step(), {}
    with job.reader().snapshot(device=device.type) as snapshot:
        for name, tensor in snapshot:
            assert tensor.device == device
            kept[name] = tensor
            job.step()
    assert_equal(kept, weights)


def test_it_holds_two_batches_at_most(start_job, small_batches, monkeypatch):
    job = start_job(nn.ParameterList(torch.randn(256) for _ in range(20)))
    job.step()
    made, empty = [], lease.Part.empty

    def watched(part, device):
        made.append(weakref.ref(tensor := empty(part, device)))
        return tensor

    monkeypatch.setattr(lease.Part, "empty", watched)
    alive = [sum(each() is not None for each in made) for _ in job.reader().snapshot()]
    assert len(alive) == 20
    assert max(alive) == 4


@pytest.mark.parametrize("dim", [0, -1])
def test_only_a_ranks_slice_travels(start_job, dim, device):
    job = start_job()
    weights, reader = job.step(), job.reader()
    options = {"shard_dim": lambda name: dim if name.endswith("weight") else None, "device": device}
    for rank in range(3):
        before = reader.bytes_pulled
        expected = {
            name: tensor.chunk(3, dim)[rank] if name.endswith("weight") else tensor
            for name, tensor in weights.items()
        }
        with reader.snapshot(shard=(rank, 3), **options) as snapshot:
            assert snapshot.shapes == {name: tensor.shape for name, tensor in expected.items()}
            assert_equal(snapshot, expected)
        assert reader.bytes_pulled - before == sum(tensor.nbytes for tensor in expected.values())
    last = reader.snapshot(names=["embed.weight"], shard=(59, 60), **options)
    assert [tensor.numel() for _, tensor in last] == [0]


def test_a_choice_of_tensors_and_a_dtype(start_job):
    job = start_job()
    weights, reader = job.step(), job.reader()
    order = ["wide.bias", "gain"]
    assert [name for name, _ in reader.snapshot(names=order)] == order
    halves = reader.snapshot(names=lambda name: name in order, dtype=torch.float16)
    assert_equal(halves, {name: weights[name].half() for name in order})
    inner = {name: weights[f"wide.{name}"] for name in ("weight", "bias")}
    assert_equal(reader.snapshot(prefix="wide."), inner)


def test_the_average(start_job):
    job = start_job(average=0.5)
    weights = [job.step() for _ in range(3)][-1]
    with job.optimizer.averaged_weights():
        average = trained(job.model)
    assert not torch.equal(average["wide.weight"], weights["wide.weight"])
    reader, model = job.reader(), Net()
    assert_equal(reader.snapshot(average=True), average)
    for wanted in (average, weights, average):
        reader.update(model, average=wanted is average)
        assert_equal(trained(model), wanted)


def test_names_are_those_of_an_export(start_job, tmp_path):
    from safetensors.torch import load_file

    inner = Net()
    inner.wide = checkpoint_wrapper(inner.wide)
    job = start_job(nn.ModuleDict({"module": nn.ModuleDict({"_orig_mod": inner})}))
    job.step()
    job.optimizer.save(tmp_path / "saved")
    out = tmp_path / "out"
    result = run_command("checkpoint", "export", str(tmp_path / "saved"), str(out))
    assert result.returncode == 0, result.stderr
    exported = load_file(out if out.is_file() else next(out.glob("*.safetensors")))
    assert exported.keys() == trained(Net()).keys()
    assert_equal(job.reader().snapshot(), exported)


def test_a_reader_that_is_too_slow_loses_its_lease(start_job):
    job = start_job()
    snapshots = []
    for _ in range(3):
        weights = job.step()
        snapshots.append(job.reader().snapshot())
    with pytest.raises(farstep.LeaseLostError, match="lease on step 1"):
        dict(snapshots[0])
    assert_equal(snapshots[2], weights)


def test_mistakes_are_refused(start_job):
    job = start_job()
    reader = job.reader()
    with pytest.raises(farstep.UnavailableError, match="publish_every") as caught:
        reader.snapshot()
    assert caught.value.reason == "unpublished"
    job.step()
    for options, message in [
        ({"average": True}, "keeps no average"),
        ({"names": ["head.bias"]}, "only the trained"),
        ({"names": "gain"}, "a list of names"),
        ({"prefix": "model."}, "no published name begins"),
        ({"shard": (0, 2)}, "needs both"),
        ({"shard": (2, 2), "shard_dim": lambda _: None}, "number of ranks"),
        ({"shard": (0, 2), "shard_dim": lambda _: 0}, "for tensor 'gain'"),
        ({"dtype": torch.int8}, "dtype must"),
        ({"device": "abacus"}, "cannot use device"),
    ]:
        with pytest.raises(farstep.UsageError, match=message):
            reader.snapshot(**options)
    with reader.snapshot() as snapshot:
        pairs = iter(snapshot)
        next(pairs)
    with pytest.raises(farstep.UsageError, match="snapshot is closed"):
        next(pairs)
    with pytest.raises(farstep.UsageError, match="needs the job's servers"):
        farstep.Reader(job="run")
