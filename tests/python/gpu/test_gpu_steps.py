"""One trainer on a GPU. Most tests also run on the CPU."""

import copy
import ctypes.util
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import farstep
import streamed
from devices import keep_busy, little_memory, only_on_gpu
from overlapping import Weighted
from reference import Reference
from servers import CHUNK
from tensors import DTYPES, STATE, ones

LARGE = 9 * CHUNK + 3


@pytest.fixture(params=["default", "side"])
def on_stream(request, device):
    """A context in which work goes to one stream, behind a kernel that takes about 0.2 s."""
    if device.type == "cpu" and request.param == "side":
        pytest.skip("a CPU has one stream")

    @contextmanager
    def slow_stream():
        if device.type == "cpu":
            yield
            return
        torch.cuda.synchronize()
        side = request.param == "side"
        with torch.cuda.stream(torch.cuda.Stream() if side else torch.cuda.default_stream()):
            keep_busy(0.2)
            yield

    return slow_stream


def filled(device, value, size=LARGE):
    return torch.full([size], value, dtype=torch.bfloat16, device=device)


def assert_all(values, expected):
    values = values.detach().cpu()
    torch.testing.assert_close(values, torch.full_like(values, expected), rtol=3e-6, atol=0)


@pytest.mark.parametrize("pin_memory", [True, False])
def test_steps_match_pytorch_on_fp32_masters(adamw, servers, device, pin_memory):
    shapes = [[2 * CHUNK + 3], [], [0], *([1 + i * i] for i in range(30))]
    values = [torch.randn(shape).to(DTYPES[i % 3]) for i, shape in enumerate(shapes)]
    values.append(torch.randn(40, 30).bfloat16().t())
    twins = [nn.Parameter(value) for value in values]
    params = [nn.Parameter(value.to(device, copy=True)) for value in values]
    options = {"lr": 0.01, "weight_decay": 0.1, "max_grad_norm": 1.0}
    optimizer = adamw(params, servers=servers, pin_memory=pin_memory, **options)
    reference = Reference(twins, **options)
    for _ in range(3):
        for p, twin in zip(params, twins, strict=True):
            twin.grad = torch.randn_like(twin)
            p.grad = twin.grad.to(device)
        optimizer.step()
        assert optimizer.last_step.grad_norm == pytest.approx(reference.step(), rel=1e-5)
    for p, twin in zip(params, twins, strict=True):
        twin.data.copy_(p.detach())
    own = dict(zip(twins, params, strict=True))
    reference.assert_matches(SimpleNamespace(read_state=lambda t: optimizer.read_state(own[t])))


@pytest.mark.parametrize("overlap", [False, True])
def test_every_transport_with_deltas_gives_the_hosts_bits(
    adamw, start_server, transport, device, overlap
):
    if transport.status_name.startswith("ucx") and not ctypes.util.find_library("ucp"):
        pytest.skip("this host has no UCX")
    twin = Weighted(LARGE).cpu()
    twin.weight.data.normal_(std=0.02)
    model = copy.deepcopy(twin).to(device)
    optimizer = adamw(model.parameters(), lr=1e-4, servers=start_server().address, delta=True)
    embedded = adamw(twin.parameters(), lr=1e-4)
    if overlap:
        farstep.overlap(model, optimizer)
    for factor in (1, -2, 3, 1):
        for each, stepper in ((model, optimizer), (twin, embedded)):
            each(factor).backward()
            stepper.step()
            stepper.zero_grad()
    optimizer.synchronize()
    assert torch.equal(model.weight.cpu(), twin.weight)
    assert 0 < optimizer.last_step.bytes_pulled < LARGE


def test_dense_tensors_are_never_copied_by_pytorch(adamw, device, monkeypatch):
    monkeypatch.setattr(
        "farstep._job.job_handle._pack", lambda *_: pytest.fail("a tensor was staged")
    )
    p = nn.Parameter(filled(device, 1))
    optimizer = adamw([p])
    p.grad = filled(device, 1)
    optimizer.step()
    assert_all(p, 0.9)


def test_only_an_edited_chunk_is_sent_and_it_is_adopted(adamw, device):
    p = nn.Parameter(filled(device, 1))
    optimizer = adamw([p])
    p.grad = filled(device, 1)
    for _ in range(2):
        optimizer.step()
        assert optimizer.last_step.bytes_pushed == p.nbytes
    p.data[CHUNK] = 5
    optimizer.step()
    assert optimizer.last_step.bytes_pushed == p.nbytes + 2 * CHUNK
    master = optimizer.read_state(p)["master"]
    assert_all(master[CHUNK], 4.9)
    assert_all(torch.cat([master[:CHUNK], master[CHUNK + 1 :]]), 0.7)


def test_a_step_waits_for_a_slow_kernel_queued_first(adamw, device, on_stream):
    p = nn.Parameter(filled(device, 1))
    optimizer = adamw([p])
    p.grad, seen = filled(device, 100), filled(device, 0)
    with on_stream():
        p.grad.fill_(2)
        seen.copy_(p.detach())
        p.data.fill_(5)
        optimizer.step()
    assert_all(p, 4.9)
    assert_all(seen, 1)
    assert_all(optimizer.read_state(p)["exp_avg"], 0.2)


def test_state_is_loaded_from_the_device(adamw, device):
    params = [nn.Parameter(filled(device, 1)) for _ in range(2)]
    first, second = (adamw([p]) for p in params)
    params[0].grad = torch.randn_like(params[0])
    first.step()
    saved = first.state_dict()
    expected = {key: saved["state"][0][key] for key in STATE}
    saved["state"][0].update({key: value.to(device) for key, value in expected.items()})
    second.load_state_dict(saved)
    assert torch.equal(*params)
    for key, value in expected.items():
        assert torch.equal(second.read_state(params[1])[key], value)


@pytest.mark.parametrize("gradient_memory", [None, 0])
def test_overlap_changes_no_bit(adamw, device, on_stream, gradient_memory):
    layers = [layer for _ in range(4) for layer in (nn.Linear(768, 768), nn.Tanh())]
    plain = nn.Sequential(*layers).to(device)
    overlapped = copy.deepcopy(plain)
    batches = torch.randn(3, 4, 768).to(device)
    states = []
    for model in (plain, overlapped):
        optimizer = adamw(model.parameters(), lr=1e-3, max_grad_norm=1e-3)
        if model is overlapped:
            farstep.overlap(model, optimizer, gradient_memory=gradient_memory)
        with on_stream():
            for batch in batches:
                loss = model(batch).square().mean()
                keep_busy(0.05)  # Every hook runs before its gradient exists.
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            assert optimizer.last_step.grad_norm > 1e-3
            weights = {"weight": [p.detach().cpu() for p in model.parameters()]}
        states.append([weights, *(optimizer.read_state(p) for p in model.parameters())])
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [None, False])
def test_streaming_changes_no_bit(device, on_stream, reentrant):
    """Behind a slow kernel, a layer must not be overwritten before the work that reads it."""
    whole = streamed.Model(reentrant=reentrant).to(device)
    streaming = streamed.Model(reentrant=reentrant)
    with streamed.start(whole) as first, streamed.start(streaming, 0.25) as second:
        for step in range(3):
            for model, optimizer in ((whole, first), (streaming, second)):
                batch = streamed.tokens(step)
                with on_stream():
                    model(batch).backward()
                    optimizer.step()
                    optimizer.zero_grad()
        streamed.assert_same((whole, first), (streaming, second))


@only_on_gpu
def test_a_batch_that_is_too_large_fails_as_pytorchs_error_and_not_in_a_fetch(device):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(64))).bfloat16()
    before, budget = torch.cuda.memory_allocated(), streamed.size_of(model) // 4
    with streamed.start(model, 0.25) as optimizer:
        assert torch.cuda.memory_allocated() - before < budget + (2 << 20)
        with little_memory(16 << 20), pytest.raises(torch.OutOfMemoryError):
            model(torch.ones(1024, 512, dtype=torch.bfloat16, device=device))
        model(torch.ones(4, 512, dtype=torch.bfloat16, device=device)).sum().backward()
        optimizer.step()
        assert optimizer.last_step.step == 1


def test_a_model_starts_from_a_file_and_trains_with_a_delay(adamw, device, tmp_path):
    save_file({"weight": torch.full([LARGE], 1.001)}, tmp_path / "model.safetensors")
    model = Weighted(LARGE).to("meta")
    model.register_buffer("real", torch.ones(1), persistent=False)
    optimizer = adamw(model.parameters(), init_from=farstep.Pretrained(tmp_path, device=device))
    assert model.weight.device.type == model.real.device.type == device.type
    farstep.overlap(model, optimizer, delay_after=0)
    for seen in (1.0, 1.0, 0.901):
        assert_all(model.weight, seen)
        model(1).backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.synchronize()
    assert_all(optimizer.read_state(model.weight)["master"], 0.701)


def test_a_gpu_that_can_have_no_ring_gives_one_warning(adamw):
    channel = adamw([ones(1)])._session.handle
    with pytest.warns(farstep.FarstepWarning, match="cuda:99.*slower path") as warnings:
        channel.reserve([torch.device("cuda", 99)] * 2)
    channel.reserve([torch.device("cuda", 99)])  # Here a warning is an error.
    assert len(warnings) == 1
