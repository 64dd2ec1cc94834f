"""`Reader.update`, against the trainer's own weights."""

import pytest
import torch
from published import Net, assert_equal, trained
from torch import nn

import farstep
from devices import keep_busy, only_on_gpu
from farstep._reading import update


def transposed():
    model = Net()
    model.wide.weight.data = model.wide.weight.data.t().contiguous().t()
    return model


@pytest.mark.parametrize("build", [Net, transposed, lambda: Net(torch.float32)])
def test_it_works_in_place_and_moves_only_the_change(start_job, build, device):
    job = start_job(lr=1e-6)
    reader, model = job.reader(), build().to(device)
    wide, bias = model.wide.weight, model.head.bias.clone()
    address, pulled = wide.data_ptr(), []
    for step in range(1, 4):
        weights = job.step()
        version, before = wide._version, reader.bytes_pulled
        assert reader.update(model) == step
        pulled.append(reader.bytes_pulled - before)
        own = trained(model)
        assert_equal(own, {name: weights[name].to(own[name].dtype) for name in weights})
        assert wide._version > version
    assert max(pulled[1:]) < pulled[0] / 8
    assert wide.data_ptr() == address
    assert model.head.weight is model.embed.weight
    assert torch.equal(model.head.bias, bias)


def test_it_repairs_edits_and_serves_two_models(start_job):
    job = start_job(lr=1e-5)
    reader = job.reader()
    with torch.inference_mode():
        models = [Net(), transposed()]
    for step in range(4):
        weights = job.step()
        for model in models[: 1 + step % 2]:
            reader.update(model)
            assert_equal(trained(model), weights)
            with torch.inference_mode():
                model.wide.weight[step, 3] = 7


@only_on_gpu
def test_it_waits_for_the_kernels_that_read_the_old_weights(start_job, device):
    job = start_job()
    reader, model = job.reader(), Net().to(device)
    old = job.step()
    reader.update(model)
    new = job.step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        seen = model.wide.weight.detach().clone()
        reader.update(model)
        copies = {}
        for name, tensor in reader.snapshot(device=device):
            keep_busy(0.02)
            copies[name] = tensor.clone()
        assert torch.equal(seen.cpu(), old["wide.weight"])
        assert_equal({name: copy.cpu() for name, copy in copies.items()}, new)


def test_either_side_may_have_wrappers(start_job):
    wrapped, bare = start_job(nn.ModuleDict({"network": Net()})), start_job()
    for job, inner in ((wrapped, wrapped.model.network), (bare, bare.model)):
        job.step()
        for wrap in (lambda m: m, lambda m: nn.ModuleDict({"module": m}), nn.Sequential):
            if job is bare or wrap is not nn.Sequential:
                job.reader().update(wrap(model := Net()))
                assert_equal(trained(model), trained(inner))
    with pytest.raises(farstep.UsageError, match="fit both"):
        bare.reader().update(nn.ModuleDict({"policy": Net(), "reference": Net()}))


def test_a_model_that_does_not_fit_is_left_untouched(start_job):
    job = start_job()
    job.step()
    reader = job.reader()
    for change, message in [
        (lambda m: delattr(m.wide, "bias"), "no place for tensor 'wide.bias'"),
        (lambda m: setattr(m.wide, "bias", nn.Parameter(torch.ones(3))), r"has shape \[3\]"),
        (lambda m: m.wide.to("meta"), "meta device"),
        (lambda m: m.wide.to(torch.float8_e4m3fn), "quantize"),
    ]:
        change(model := Net())
        before = trained(model.embed)
        with pytest.raises(farstep.UsageError, match=message):
            reader.update(model)
        assert_equal(trained(model.embed), before)
    with pytest.raises(farstep.UsageError, match="takes a module"):
        reader.update(Net().parameters())


def test_a_tie_that_the_job_lacks_is_refused(start_job):
    untied = Net()
    untied.head.weight = nn.Parameter(untied.embed.weight.detach().clone())
    job = start_job(untied)
    job.step()
    with pytest.raises(farstep.UsageError, match="tied in the model"):
        job.reader().update(Net())


def test_positional_names_need_a_dict(server):
    model, copy = nn.Linear(2, 3, bias=False), torch.zeros(3, 2)
    optimizer = farstep.AdamW(model.parameters(), servers=server.address, job="positional")
    try:
        optimizer.publish()
        with farstep.Reader(server.address, job="positional") as reader:
            with pytest.raises(farstep.UsageError, match="named_parameters"):
                reader.update(model)
            assert reader.update({"parameter 0": copy}) == 0
    finally:
        optimizer.close(delete=True)
    assert torch.equal(copy, model.weight)


@pytest.mark.parametrize("losses", [2, 4])
def test_a_lost_lease_never_leaves_a_mix_unreported(start_job, monkeypatch, losses):
    job = start_job()
    job.step()
    reader, other, model = job.reader(), job.reader(), transposed()
    batches, fired = update.batches, []

    def overtaken(parts):
        """Runs once the contiguous tensors have been written."""
        if len(fired) < losses:
            job.step()
            with other.snapshot():
                fired.append(job.step())
        return batches(parts)

    monkeypatch.setattr(update, "batches", overtaken)
    if losses == 4:
        with pytest.raises(farstep.LeaseLostError, match="parts of several steps"):
            reader.update(model)
    assert reader.update(model) == 1 + 2 * losses
    assert_equal(trained(model), fired[losses - 1])
