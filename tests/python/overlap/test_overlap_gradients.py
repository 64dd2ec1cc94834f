"""What overlap() does with gradients and edits, and after a failure."""

import math
import signal
import threading
import weakref
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn

import farstep
from overlapping import Net, Weighted, assert_overlap_changes_nothing, loss_of, train
from servers import MIB
from tensors import assert_state


@pytest.fixture
def overlapped(adamw, valve):
    def make(model=None, gradient_memory=None, **options):
        model = Weighted() if model is None else model
        opt = adamw(model.named_parameters(), **{"servers": valve.address, **options})
        farstep.overlap(model, opt, gradient_memory=gradient_memory)
        return model, opt

    return make


class Chain(nn.ModuleList):
    def __init__(self, layers, size):
        super().__init__(Weighted(size) for _ in range(layers))

    def loss(self, gradient):
        return sum(layer(gradient) for layer in self)


@pytest.mark.parametrize("window", [0, 4 * MIB])
def test_gradients_are_freed_during_backward(overlapped, server, window):
    model = Chain(12, MIB)
    storages, alive = [], []

    def note(p):
        storages.append(weakref.ref(p.grad.untyped_storage()))
        alive.append(sum(storage() is not None for storage in storages))

    for p in model.parameters():
        p.register_post_accumulate_grad_hook(note)
    _, opt = overlapped(model, gradient_memory=window, servers=server.address)
    model.loss(1).backward()
    # Beyond the window: the one that was sent last, and the one that has just come.
    assert max(alive) <= window // (2 * MIB) + 2
    opt.step()
    assert not any(storage() for storage in storages)
    assert_state(opt, model[0].weight, exp_avg=0.1)


@pytest.mark.parametrize("local", [0, 2, 3, 4])
def test_micro_batches_add_up_on_the_servers_or_under_no_sync(overlapped, local):
    model, opt = overlapped()
    for index, gradient in enumerate([8, -1, -2, -4]):
        with opt.no_sync() if index < local else nullcontext():
            model(gradient).backward()
    opt.step()
    assert_state(opt, model.weight, exp_avg=0.1, step=1)
    sent = max(1, 4 - local) * model.weight.nbytes
    assert opt.last_step.bytes_pushed == sent


def test_the_servers_sum_in_fp32(overlapped):
    model, opt = overlapped()
    for gradient in [256] + [1] * 8:
        model(gradient).backward()
    opt.step()
    assert_state(opt, model.weight, exp_avg=26.4)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulation_under_no_sync_gives_the_same_bits(adamw, valve, set_to_none):
    def loop(model, opt):
        for step in range(3):
            with opt.no_sync():
                loss_of(model, 10 + step).backward()
                loss_of(model, 20 + step).backward()
            loss_of(model, step).backward()
            opt.step()
            opt.zero_grad(set_to_none)
        return opt.last_step.grad_norm

    assert_overlap_changes_nothing(adamw, valve, Net(), loop)


CLEARS = {
    "optimizer": lambda model, opt: opt.zero_grad(),
    "optimizer in place": lambda model, opt: opt.zero_grad(set_to_none=False),
    "model": lambda model, opt: model.zero_grad(),
    "model in place": lambda model, opt: model.zero_grad(set_to_none=False),
    "None": lambda model, opt: setattr(model.weight, "grad", None),
    "zeros": lambda model, opt: setattr(model.weight, "grad", torch.zeros_like(model.weight)),
    "data": lambda model, opt: model.weight.grad.data.zero_(),
    "detach": lambda model, opt: model.weight.grad.detach().fill_(0),
    "foreach": lambda model, opt: torch._foreach_zero_([model.weight.grad]),
}


@pytest.mark.parametrize("clear", CLEARS)
def test_zero_grad_forgets_what_was_sent(overlapped, clear):
    model, opt = overlapped()
    for step, moment in [(1, 0.1), (2, 0.19)]:
        model(100).backward()
        CLEARS[clear](model, opt)
        model(1).backward()
        opt.step()
        assert_state(opt, model.weight, exp_avg=moment, step=step)
        CLEARS[clear](model, opt)


@pytest.mark.parametrize(("set_to_none", "steps"), [(True, 0), (False, 1)])
def test_a_step_after_zero_grad_has_no_gradient_or_a_zero_one(overlapped, set_to_none, steps):
    model, opt = overlapped()
    model(100).backward()
    opt.zero_grad(set_to_none)
    opt.step()
    assert_state(opt, model.weight, master=1, exp_avg=0, step=steps)


def test_a_forgotten_zero_grad_is_an_error(overlapped):
    model, opt = overlapped()
    model(1).backward()
    opt.step()
    for use in (model(1).backward, opt.step):
        with pytest.raises(farstep.UsageError, match=r"'weight' was used by step.*zero_grad"):
            use()
    opt.zero_grad()
    model(1).backward()
    opt.step()
    assert_state(opt, model.weight, master=0.8, step=2)


BYPASSES = {
    "assigned": (lambda p: setattr(p, "grad", torch.full_like(p, 3)), 0.3),
    "data assigned": (lambda p: setattr(p.grad, "data", torch.full_like(p, 3)), 0.3),
    "data multiplied": (lambda p: setattr(p.grad, "data", p.grad.data.mul_(3)), 0.6),
    "copied": (lambda p: p.grad.copy_(torch.tensor(3.0)), 0.3),
    "added": (lambda p: p.grad.add_(torch.ones_like(p), alpha=2), 0.4),
    "multiplied": (lambda p: p.grad.mul_(3), 0.6),
    "divided": (lambda p: p.grad.data.div_(torch.tensor(4.0)), 0.05),
    "all divided": (lambda p: torch._foreach_div_([p.grad], 4), 0.05),
}


@pytest.mark.parametrize("change", BYPASSES)
def test_a_change_after_backward_takes_effect(overlapped, change):
    model, opt = overlapped()
    model(2).backward()
    apply, moment = BYPASSES[change]
    apply(model.weight)
    opt.step()
    assert_state(opt, model.weight, exp_avg=moment)
    assert opt.last_step.grad_norm == pytest.approx(10 * moment * math.sqrt(512))


def test_a_hook_waits_for_another_of_backwards_threads(overlapped):
    model, opt = overlapped()
    loss = model(2)
    # As while another device's hook is pushing.
    with opt._session.handle.guard():
        backward = threading.Thread(target=loss.backward)
        backward.start()
        backward.join(0.2)
        assert backward.is_alive()
    backward.join()
    opt.step()
    assert_state(opt, model.weight, exp_avg=0.2)


def test_gradients_that_bypassed_the_hooks_are_collected(overlapped):
    model, opt = overlapped(Chain(2, 512))
    for _ in range(2):
        model[0](1).backward()
        (model[1].weight.grad,) = torch.autograd.grad(model[1](2), model[1].weight)
        opt.step()
        opt.zero_grad()
    assert_state(opt, model[0].weight, exp_avg=0.19)
    assert_state(opt, model[1].weight, exp_avg=0.38)


@pytest.mark.parametrize(
    "use",
    [
        lambda p: nn.utils.clip_grad_norm_([p], 1.0),
        lambda p: nn.utils.clip_grad_norm_([p], 1.0, foreach=True),
        lambda p: nn.utils.clip_grad_value_([p], 1.0),
        lambda p: p.grad.norm(),
        lambda p: p.grad * 2,
        lambda p: p.grad.mul_(torch.rand(512)),
    ],
)
def test_clipping_or_reading_a_gradient_is_an_error_that_gives_the_fix(overlapped, use):
    model, opt = overlapped()
    model(1).backward()
    with pytest.raises(farstep.UsageError, match=r"'weight'.*max_grad_norm=.*grad_norm"):
        use(model.weight)
    opt.step()
    assert_state(opt, model.weight, exp_avg=0.1)


def test_adding_to_a_scaled_gradient_is_an_error_unless_it_was_zero(overlapped):
    model, opt = overlapped()
    model(1).backward()
    model.weight.grad /= 2
    with pytest.raises(farstep.UsageError, match="scale the loss"):
        model(1).backward()
    opt.zero_grad(set_to_none=False)
    model.weight.grad /= 2
    model(1).backward()
    opt.step()
    assert_state(opt, model.weight, exp_avg=0.1)


EDITS = {
    "data": lambda model: model.weight.data.fill_(5),
    "load_state_dict": lambda model: model.load_state_dict({"weight": torch.full((512,), 5)}),
    "new memory": lambda model: setattr(model.weight, "data", torch.full((512,), 5).bfloat16()),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_through_the_parameter_waits_and_then_stands(overlapped, edit):
    model, opt = overlapped()
    for _ in range(2):
        model(1).backward()
        opt.step()
        opt.zero_grad()
        if opt.last_step.step == 1:
            EDITS[edit](model)
    assert_state(opt, model.weight, master=4.9)


def test_an_edit_that_a_pull_would_overwrite_is_an_error_and_is_kept(overlapped, valve):
    model, opt = overlapped()
    alias = model.weight.detach()
    model(1).backward()
    with valve.shut():
        opt.step()
        opt.zero_grad()
        alias.fill_(5)
    with pytest.raises(farstep.UsageError, match=r"'weight'.*synchronize\(\)"):
        model(1)
    model(1).backward()
    opt.step()
    assert_state(opt, model.weight, master=4.9)


def test_a_skipped_step_changes_nothing(overlapped):
    model, opt = overlapped()
    for gradient in (1, math.inf, 1):
        model(gradient).backward()
        skipped = gradient == math.inf
        with pytest.warns(farstep.FarstepWarning, match="'weight'") if skipped else nullcontext():
            opt.step()
        assert opt.last_step.skipped == skipped
        opt.zero_grad()
    assert_state(opt, model.weight, master=0.8, exp_avg=0.19, step=2)


def test_a_dynamic_loss_scale_gives_the_same_bits(adamw, valve):
    def loop(model, opt):
        seen = train(model, opt, range(8))
        assert 0 < opt.last_step.step < 8
        return [seen, opt.loss_scale]

    scale = farstep.LossScale(initial=2.0**19, window=2, factor=8)
    assert_overlap_changes_nothing(adamw, valve, Net().half(), loop, loss_scale=scale)


def test_freezing_and_unfreezing_give_the_same_bits(adamw, valve):
    def loop(model, opt):
        seen = train(model, opt, [0, 1])
        model.blocks[0].requires_grad_(True)
        model.blocks[1].requires_grad_(False)
        seen += train(model, opt, [2, 3])
        model.blocks[1].requires_grad_(True)
        return seen + train(model, opt, [4, 5])

    model = Net()
    model.blocks[0].requires_grad_(False)
    assert_overlap_changes_nothing(adamw, valve, model, loop)


def test_saving_and_loading_the_state_give_the_same_bits(adamw, valve):
    def loop(model, opt):
        train(model, opt, [0])
        saved = opt.state_dict()
        train(model, opt, [1])
        opt.load_state_dict(saved)
        return train(model, opt, [2, 3])

    assert_overlap_changes_nothing(adamw, valve, Net(), loop)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("calls_the_model", [True, False])
def test_a_batch_can_be_tried_again_after_backward_failed(
    adamw, valve, monkeypatch, error, set_to_none, calls_the_model
):
    def fail(_):
        raise error

    def loop(model, opt):
        forward = model if calls_the_model else model.forward
        train(forward, opt, [0])
        with model.blocks[1].gain.register_hook(fail), pytest.raises(error):
            loss_of(forward, 9).backward()
        opt.zero_grad(set_to_none)
        return train(forward, opt, [1, 2])

    monkeypatch.setattr("farstep._overlap.gradient_pusher.BATCH_BYTES", 1)
    assert_overlap_changes_nothing(adamw, valve, Net(), loop)


@contextmanager
def ctrl_c_in(function):
    """Presses Ctrl-C until that lands in the function with this name."""
    landed = threading.Event()

    def handle(_, frame):
        if frame.f_code.co_name == function and not landed.is_set():
            landed.set()
            raise KeyboardInterrupt

    def press():
        while not landed.wait(0.02):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    handler = signal.signal(signal.SIGINT, handle)
    finger = threading.Thread(target=press)
    finger.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        landed.set()
        finger.join()
        signal.signal(signal.SIGINT, handler)


def test_ctrl_c_during_a_push_loses_the_gradients_and_says_so(overlapped, start_server):
    server = start_server()
    model, opt = overlapped(Chain(4, MIB), gradient_memory=0, servers=server.address)
    server.pause()
    with ctrl_c_in("drain"):
        model.loss(100).backward()
    server.resume()
    with pytest.raises(farstep.UsageError, match=r"lost.*zero_grad"):
        opt.step()
    opt.zero_grad()
    model.loss(1).backward()
    opt.step()
    for layer in model:
        assert_state(opt, layer.weight, master=0.9, exp_avg=0.1, step=1)


def test_ctrl_c_while_forward_waits_loses_nothing(overlapped, valve):
    model, opt = overlapped()
    model(1).backward()
    with valve.shut():
        opt.step()
        opt.zero_grad()
        with ctrl_c_in("finish"):
            model(1)
    model(1).backward()
    opt.step()
    assert_state(opt, model.weight, master=0.8, step=2)


@pytest.mark.parametrize("last_is_local", [False, True])
def test_a_ranks_passes_add_up_in_their_order(overlapped, last_is_local):
    model, opt = overlapped(Weighted(MIB), betas=(0.0, 0.0))
    for _ in range(10):
        # In any other order but for the first two, fp32 loses the last.
        for gradient in (2.0**40, -(2.0**40), 1.0):
            with opt.no_sync() if last_is_local and gradient == 1 else nullcontext():
                model(gradient).backward()
        opt.step()
        opt.zero_grad()
        assert opt.last_step.grad_norm == MIB**0.5
