"""Micro-batches that a rank sums in fp32, on the host or on its GPU, and pushes once."""

import copy
import math
import os
import threading
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import devices
import farstep
import streamed
from devices import also_on_gpu, little_memory, only_on_gpu, only_simulated
from farstep._job import sums
from overlapping import Net, Weighted, loss_of
from servers import CHUNK, MIB, PATIENCE, wait_until
from tensors import DTYPES, assert_identical, assert_state, snapshot

each_place = pytest.mark.parametrize("place", ["host", "gpu"])


@pytest.fixture
def overlapped(adamw, server):
    def make(model=None, delay_after=None, gradient_memory=None, **options):
        model = Weighted() if model is None else model
        opt = adamw(model.named_parameters(), **{"servers": server.address, **options})
        farstep.overlap(model, opt, delay_after, gradient_memory=gradient_memory)
        return model, opt

    return make


def accumulate(opt, loss_for, batches, place="host"):
    for index, batch in enumerate(batches, 1):
        with opt.no_sync(accumulate_on=place) if index < len(batches) else nullcontext():
            opt.scale(loss_for(batch)).backward()


def sum_by_hand(model, loss_for, batches):
    """Leaves the fp32 sum, rounded once, in p.grad."""
    totals = {}
    for batch in batches:
        loss_for(batch).backward()
        for p in (p for p in model.parameters() if p.grad is not None):
            totals[p] = totals[p] + p.grad if p in totals else p.grad.float()
        model.zero_grad()
    for p, total in totals.items():
        p.grad = total.to(p.dtype)


@also_on_gpu(dtype=[torch.bfloat16], reentrant=[None])
@each_place
@pytest.mark.parametrize(
    ("dtype", "reentrant"), [*((dtype, None) for dtype in DTYPES), (torch.bfloat16, True)]
)
def test_the_sum_is_rounded_once_and_pushed_once(adamw, overlapped, place, dtype, reentrant):
    plain = Net(reentrant=reentrant).to(devices.current(), dtype)
    model, opt = overlapped(copy.deepcopy(plain), max_grad_norm=0.1)
    reference = adamw(plain.named_parameters(), max_grad_norm=0.1)

    def losses(net):
        def loss_for(batch):
            net.route = batch[1]
            return loss_of(net, batch[0])

        return loss_for

    # Blocks that the first, a middle or the last pass lacks, a short step, and a single pass.
    for routes in ([(0, 1), (1, 2), (0, 2), (1,)], [(0, 0, 1), (2,)], [(0, 1)], [(2,)] * 3):
        batches = list(enumerate(routes))
        accumulate(opt, losses(model), batches, place)
        sum_by_hand(plain, losses(plain), batches)
        for each in (opt, reference):
            each.step()
            each.zero_grad()
        assert opt.last_step.grad_norm == reference.last_step.grad_norm > 0.1
        assert opt.last_step.bytes_pushed == reference.last_step.bytes_pushed
    assert_identical(snapshot(opt), snapshot(reference))


@also_on_gpu()
@each_place
def test_tensors_of_any_size_and_layout(adamw, overlapped, monkeypatch, place):
    monkeypatch.setattr(sums, "_SLAB", 1000)
    shapes = [(), (0,), (17,), (1000,), (CHUNK // 64 + 1,)]
    values = [torch.randn(shape).bfloat16() for shape in shapes]
    values += [torch.randn(70, 61).bfloat16().t(), torch.randn(2500), torch.randn(2500).half()]
    plain = nn.ParameterList(values).to(devices.current())
    model, opt = overlapped(copy.deepcopy(plain))
    reference = adamw(plain.named_parameters())
    assert not model[5].is_contiguous()
    batches = [[torch.randn(p.shape).to(p) for p in plain] for _ in range(3)]

    def losses(params):
        return lambda batch: sum((p * g).sum() for p, g in zip(params, batch, strict=True))

    accumulate(opt, losses(model), batches, place)
    sum_by_hand(plain, losses(plain), batches)
    opt.step()
    reference.step()
    assert_identical(snapshot(opt), snapshot(reference))


def test_only_the_last_pass_pushes_and_it_does_so_before_the_step(overlapped):
    model, opt = overlapped()
    job = opt._session.handle.job
    before = job.traffic().pushed
    for gradient in [256] + [1] * 7:
        with opt.no_sync(accumulate_on="host"):
            model(gradient).backward()
    assert job.traffic().pushed == before
    model(1).backward()
    wait_until(lambda: job.traffic().pushed == before + model.weight.nbytes, "the sum has left")
    opt.step()
    assert_state(opt, model.weight, exp_avg=26.4)


@pytest.mark.parametrize(
    ("places", "pushes"),
    [
        (["host"] * 4, 1),
        (["host", "servers", "host", "servers"], 2),
        (["servers", "host", "host", "host"], 2),
        (["host", "servers", "servers", "trainer"], 3),
        (["trainer", "host", "trainer", "servers"], 1),
    ],
)
def test_passes_of_all_kinds_are_each_counted_once(overlapped, places, pushes):
    model, opt = overlapped(Weighted(4 * CHUNK))
    for gradient, place in zip([8, -1, -2, -4], places, strict=True):
        with opt.no_sync(accumulate_on=place):
            model(gradient).backward()
    opt.step()
    assert_state(opt, model.weight, exp_avg=0.1, step=1)
    assert opt.last_step.bytes_pushed == pushes * model.weight.nbytes


@pytest.mark.parametrize("calls_the_model", [True, False])
def test_passes_that_end_within_a_reentrant_checkpoint_push_once(overlapped, calls_the_model):
    class Checkpointed(Weighted):
        def forward(self, gradient):
            given = torch.tensor(float(gradient), requires_grad=True)
            return torch.utils.checkpoint.checkpoint(super().forward, given, use_reentrant=True)

    model, opt = overlapped(Checkpointed())
    accumulate(opt, model if calls_the_model else model.forward, [256, 1, 1])
    opt.step()
    assert_state(opt, model.weight, exp_avg=25.8)
    assert opt.last_step.bytes_pushed == model.weight.nbytes


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("pushed", [False, True])
def test_zero_grad_forgets_the_sum(overlapped, set_to_none, pushed):
    model, opt = overlapped(nn.ModuleList([Weighted(), Weighted()]))
    for place in ("host", "servers" if pushed else "host"):
        with opt.no_sync(accumulate_on=place):
            (model[0](100) + model[1](100)).backward()
    opt.zero_grad(set_to_none)
    accumulate(opt, model[0], [3, -2])
    opt.step()
    assert_state(opt, model[0].weight, exp_avg=0.1, step=1)
    assert_state(opt, model[1].weight, exp_avg=0, step=int(not set_to_none))


def test_a_sum_can_be_scaled_and_added_to(overlapped):
    model, opt = overlapped()
    with opt.no_sync(accumulate_on="host"):
        model(6).backward()
    model.weight.grad.add_(torch.ones_like(model.weight), alpha=2).div_(8)
    opt.step()
    assert_state(opt, model.weight, exp_avg=0.1)


@also_on_gpu(dtype=[torch.float16])
@each_place
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_pass_that_is_not_finite_skips_its_step_and_no_other(overlapped, place, dtype):
    scale = farstep.LossScale(initial=64)
    model, opt = overlapped(Weighted(dtype=dtype), loss_scale=scale)
    for gradients in ([math.inf, 1, 1], [1, math.nan, 1], [math.inf, 1, -math.inf], [3, -1, -1]):
        accumulate(opt, model, gradients, place)
        opt.step()
        opt.zero_grad()
        assert opt.last_step.skipped == (gradients[0] != 3)
        assert opt.last_step.bytes_pushed == model.weight.nbytes
    assert opt.loss_scale == 8
    assert_state(opt, model.weight, exp_avg=0.1, step=1)


@also_on_gpu()
@each_place
def test_an_fp16_sum_beyond_the_range_is_not_an_overflow(overlapped, place):
    model, opt = overlapped(Weighted(2 * CHUNK + 5, dtype=torch.float16), loss_scale=1024)
    gradient = torch.full_like(model.weight, 2**-34, dtype=torch.float32)  # fp16's least.
    gradient[CHUNK:] = 1
    gradient[CHUNK + 7], gradient[-1] = 48, -24
    accumulate(opt, model, [gradient] * 5, place)
    opt.step()
    assert_state(opt, model.weight, exp_avg=gradient / 2, step=1)
    assert opt.last_step.bytes_pushed == 2 * (CHUNK + 4 * CHUNK + 2 * 5)


def test_tensors_that_join_later_are_summed_too(overlapped):
    layers = nn.ModuleList([Weighted(4), Weighted().requires_grad_(False)])
    _, opt = overlapped(layers)
    for gradients in ([1, 1], [0, 0], [256, 1, 1]):
        accumulate(opt, lambda gradient: layers[0](gradient) + layers[1](gradient), gradients)
        opt.step()
        opt.zero_grad()
        layers.requires_grad_(True)
    assert_state(opt, layers[1].weight, exp_avg=25.8, step=2)


@also_on_gpu()
def test_a_streamed_model_has_the_same_bits(pair):
    runs = pair()
    for model, opt in runs:
        for step in range(2):
            batches = [(streamed.tokens(10 * step + index), index % 2) for index in range(3)]
            accumulate(opt, lambda batch, model=model: model(batch[0], expert=batch[1]), batches)
            opt.step()
            opt.zero_grad()
        assert opt.last_step.bytes_pushed == sum(
            p.nbytes for p in model.parameters() if p.requires_grad
        )
    streamed.assert_same(*runs)


def test_a_delayed_update_arrives_in_the_last_pass_however_many_there_are(overlapped):
    results = []
    for place in ("trainer", "host"):
        torch.manual_seed(0)
        model, opt = overlapped(Net().float(), delay_after=1)
        for step, passes in enumerate([3, 3, 2, 4, 1, 3]):
            batches = range(10 * step, 10 * step + passes)
            accumulate(opt, lambda batch, model=model: loss_of(model, batch), batches, place)
            opt.step()
            opt.zero_grad()
        assert opt._session.schedule._passes_before[-1] == 1
        opt.synchronize()
        results.append(snapshot(opt))
    assert_identical(*results)


@pytest.fixture
def gate(monkeypatch):
    """Additions wait while it is clear."""
    opened, add = threading.Event(), sums.Sums.add

    def held(*args):
        opened.wait(PATIENCE)
        return add(*args)

    monkeypatch.setattr(sums.Sums, "add", held)
    yield opened
    opened.set()


def test_backward_runs_ahead_of_the_sum_only_by_the_window(overlapped, gate):
    model = nn.ModuleList(Weighted(MIB) for _ in range(12))
    storages, alive = [], []

    def note(p):
        storages.append(weakref.ref(p.grad.untyped_storage()))
        alive.append(sum(storage() is not None for storage in storages))
        if len(alive) == 4:
            gate.set()

    for p in model.parameters():
        p.register_post_accumulate_grad_hook(note)
    _, opt = overlapped(model, gradient_memory=4 * MIB)
    with opt.no_sync(accumulate_on="host"):
        sum(layer(1) for layer in model).backward()
    # Beyond the window: the newest to wait, the one that has just come, and one being let go.
    assert alive[3] == 4
    assert max(alive) <= 2 + 3
    opt.step()
    assert_state(opt, model[0].weight, exp_avg=0.1)


def test_a_stalled_addition_ends_the_step_and_spoils_no_other(overlapped, gate):
    model, opt = overlapped(timeout=2)
    with pytest.raises(farstep.UnavailableError, match="not been added to its sum"):
        accumulate(opt, model, [100, 100])
    gate.set()
    with pytest.raises(farstep.UsageError, match=r"lost.*zero_grad"):
        opt.step()
    opt.zero_grad()
    accumulate(opt, model, [3, -2])
    opt.step()
    assert_state(opt, model.weight, exp_avg=0.1, step=1)


@pytest.mark.parametrize("free", [[31], [100, 100, -1]], ids=["at once", "midway"])
def test_a_sum_that_does_not_fit_the_host_is_refused_before_the_pass(overlapped, monkeypatch, free):
    model, opt = overlapped(Weighted(8 * MIB))
    with monkeypatch.context() as patch:
        answers = (sums.HEADROOM + each * MIB for each in free)
        patch.setattr(farstep._native, "available_memory", answers.__next__)
        with pytest.raises(farstep.OutOfMemoryError, match=r'40 MiB.*accumulate_on="servers"'):
            accumulate(opt, model, [100, 100])
    assert model.weight.grad is None
    accumulate(opt, model, [3, -2])
    opt.step()
    assert opt.last_step.grad_norm == pytest.approx(math.sqrt(8 * MIB))


def test_a_forked_child_does_not_make_the_trainer_copy_its_sums():
    memory = sums._resident_memory(MIB)
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.read(reader, 1)
        os._exit(memory.numpy()[0])
    memory[0] = 7
    os.write(writer, b"!")
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    os.close(reader)
    os.close(writer)


def test_mistakes_name_the_fix(adamw, overlapped):
    def enter(opt, place):
        with opt.no_sync(accumulate_on=place):
            pass

    with pytest.raises(farstep.UsageError, match=r'"host" needs the overlap; call farstep\.overl'):
        enter(adamw(Weighted().parameters()), "host")
    _, opt = overlapped()
    for place in ("auto", "cpu", None, ["host"]):
        with pytest.raises(farstep.UsageError, match='must be "host", "gpu", "servers" or "train'):
            enter(opt, place)
    enter(opt, "host")
    with pytest.raises(farstep.UsageError, match="keep to either"):
        enter(opt, "gpu")


@only_on_gpu
def test_only_a_sum_on_the_gpu_takes_its_memory_and_closing_frees_that(overlapped, device):
    for place, expected in (("host", 0), ("gpu", 32 * MIB + 8 * MIB)):
        _, opt = overlapped(Weighted(8 * MIB))
        refusal = pytest.raises(farstep.OutOfMemoryError, match=r"40 MiB of the memory of cuda:\d")
        with (
            little_memory(MIB),
            refusal if expected else nullcontext(),
            opt.no_sync(accumulate_on=place),
        ):
            pass
        before = torch.cuda.memory_allocated()
        with opt.no_sync(accumulate_on=place):
            assert torch.cuda.memory_allocated() - before == expected
        opt.close()
        assert torch.cuda.memory_allocated() <= before


@only_on_gpu
@only_simulated
def test_gradients_reach_the_host_through_a_little_pinned_memory(overlapped, device):
    import simulated_gpu

    model, opt = overlapped(Weighted(8 * MIB))
    one = torch.ones((), device=device)
    names = "pinned_bytes", "runtime.pageable_copies", "runtime.bytes_down", "driver.bytes_down"
    with simulated_gpu.counting(*names) as counts:
        accumulate(opt, model, [one, one])
    assert counts["pinned_bytes"] <= 16 * MIB
    assert counts["runtime.bytes_down"] == 2 * model.weight.nbytes
    assert counts["runtime.pageable_copies"] == counts["driver.bytes_down"] == 0
    opt.step()
    assert opt.last_step.grad_norm == pytest.approx(2 * math.sqrt(8 * MIB))


@only_on_gpu
@only_simulated
@pytest.mark.parametrize("pin_memory", [False, True])
def test_the_sum_needs_no_pinned_memory(overlapped, device, monkeypatch, pin_memory):
    import simulated_gpu

    monkeypatch.setattr(sums, "_SLAB", 8 * MIB)  # More than PyTorch has in its cache.
    model, opt = overlapped(pin_memory=pin_memory)
    warning = pytest.warns(farstep.FarstepWarning, match="pinning has failed")
    with simulated_gpu.setting("pin_limit", 0), warning if pin_memory else nullcontext():
        accumulate(opt, model, [256, 1, 1])
    opt.step()
    assert_state(opt, model.weight, exp_avg=25.8)
