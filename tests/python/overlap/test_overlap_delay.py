"""The update that reaches the model one step late."""

import copy
import math

import pytest
import torch

import farstep
from devices import also_on_gpu
from overlapping import Net, Weighted, loss_of, train
from reference import Reference
from tensors import assert_identical, assert_state, clones, snapshot

OPTIONS = {"lr": 0.02, "weight_decay": 0.1, "max_grad_norm": 0.1}


class Late:
    """The schedule written out: a plain optimizer on copies, which the model takes a step late."""

    def __init__(self, model, make_optimizer, delay_after):
        self.model, self.delay_after, self.steps = model, delay_after, 0
        self.newest = clones(model.parameters())
        self.optimizer = make_optimizer(self.newest)

    def step(self):
        for p, newest in zip(self.model.parameters(), self.newest, strict=True):
            newest.grad, p.grad = p.grad, None
        self.synchronize()
        self.optimizer.step()
        self.steps += 1
        if self.steps <= self.delay_after:
            self.synchronize()

    def synchronize(self):
        for p, newest in zip(self.model.parameters(), self.newest, strict=True):
            p.data.copy_(newest)


@pytest.fixture
def delayed(adamw, valve):
    def make(model, delay_after=0, **options):
        opt = adamw(model.named_parameters(), servers=valve.address, **options)
        farstep.overlap(model, opt, delay_after=delay_after)
        return opt

    return make


@also_on_gpu()
@pytest.mark.parametrize(
    ("delay_after", "reentrant", "route"),
    [(0, None, (0, 1, 2)), (2, False, (0, 1, 2)), (1, True, (0, 1, 0, 2))],
)
def test_it_gives_the_bits_of_the_schedule_written_out(
    adamw, delayed, monkeypatch, device, delay_after, reentrant, route
):
    monkeypatch.setattr("farstep._overlap.gradient_pusher.BATCH_BYTES", 1)
    model = Net(route, reentrant).to(device)
    late = Late(copy.deepcopy(model), lambda params: adamw(params, **OPTIONS), delay_after)
    opt = delayed(model, delay_after, **OPTIONS)
    for step in range(7):
        ((loss, _),) = train(model, opt, [step])
        expected = loss_of(late.model, step)
        expected.backward()
        late.step()
        assert loss == expected.item(), f"step {step}"
        if step in (4, 6):
            opt.synchronize()
            late.synchronize()
    assert_identical(snapshot(opt), snapshot(late.optimizer))


def test_the_state_matches_pytorchs_on_the_stale_gradients(delayed):
    model = Net()
    seen = clones(model.parameters())
    for p, twin in zip(model.parameters(), seen, strict=True):
        p.register_hook(lambda gradient, twin=twin: setattr(twin, "grad", gradient.clone()))
    reference = Reference(seen, **OPTIONS)
    opt = delayed(model, 1, **OPTIONS)
    for step in range(5):
        ((_, norm),) = train(model, opt, [step])
        assert norm == pytest.approx(reference.step(), rel=1e-6)
    opt.synchronize()
    reference.masters = dict(zip(model.parameters(), reference.masters.values(), strict=True))
    reference.assert_matches(opt)


def step(model, opt, *gradients):
    """Returns the weight that each forward pass saw."""
    seen = []
    for gradient in gradients:
        seen.append(round(model(1).item() / 512, 1))
        model(gradient).backward()
    opt.step()
    opt.zero_grad()
    return seen


def test_nothing_waits_for_weights_until_the_next_step(delayed, valve):
    model = Weighted()
    opt = delayed(model)
    with valve.shut():
        assert step(model, opt, 1) == [1]
        loss = model(1)
        loss.backward()
    assert loss == 512
    opt.step()
    assert (model.weight == 0.9).all()


def test_all_micro_batches_of_a_step_see_the_same_weights(delayed):
    model = Weighted()
    opt = delayed(model)
    # The short step is the end of an epoch.
    seen = [step(model, opt, *[1 / count] * count) for count in (4, 4, 2, 4, 4)]
    assert seen == [[1] * 4, [1] * 4, [0.9] * 2, [0.8] * 4, [0.7] * 4]


def test_an_unexpected_micro_batch_sees_the_newer_weights_whole(delayed):
    model = Weighted()
    opt = delayed(model)
    seen = [step(model, opt, *[1 / count] * count) for count in (1, 2, 2)]
    assert seen == [[1], [1, 0.9], [0.9, 0.9]]
    opt.synchronize()
    assert_state(opt, model.weight, master=0.7, exp_avg=0.271)


def test_an_unexpected_pass_over_an_older_graph_is_an_error(delayed):
    model = Weighted()
    opt = delayed(model)
    step(model, opt, 1)
    first, second = model(1), model(1)
    first.backward()
    with pytest.raises(farstep.UsageError, match="no_sync"):
        second.backward()


def test_backward_never_reads_weights_that_are_being_replaced(delayed, monkeypatch):
    monkeypatch.setattr("farstep._overlap.gradient_pusher.BATCH_BYTES", 1)
    model = Weighted()
    opt = delayed(model)
    step(model, opt, 1)
    earlier = (torch.ones(512, requires_grad=True) * model.weight.detach()).sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (earlier + model(1)).backward()


def test_a_skipped_step_lets_the_model_catch_up(delayed):
    model = Weighted()
    opt = delayed(model, loss_scale="dynamic")
    seen = [step(model, opt, gradient) for gradient in (1, math.inf, 1, 1, 1)]
    assert seen == [[1], [1], [0.9], [0.9], [0.8]]


@pytest.mark.parametrize("drain", ["synchronize", "close"])
def test_the_delay_is_drained(delayed, drain):
    model = Weighted()
    opt = delayed(model)
    step(model, opt, 1)
    assert (model.weight == 1).all()
    getattr(opt, drain)()
    assert (model.weight == 0.9).all()


@pytest.mark.parametrize("then", ["synchronize", "step"])
def test_an_edit_before_the_delay_is_drained_is_an_error_and_is_kept(delayed, then):
    model = Weighted()
    opt = delayed(model)
    step(model, opt, 1)
    model.weight.data.fill_(5)
    with pytest.raises(farstep.UsageError, match=r"'weight'.*synchronize\(\)"):
        opt.synchronize() if then == "synchronize" else step(model, opt, 1)
    opt.zero_grad()
    step(model, opt, 1)
    opt.synchronize()
    assert_state(opt, model.weight, master=4.9)
