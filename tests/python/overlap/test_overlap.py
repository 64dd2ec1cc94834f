"""overlap() gives the same bits as no overlap, however a model reads its weights."""

import copy
import gc
import io
import threading
from functools import partial

import pytest
import torch
from torch import nn

import farstep
from overlapping import (
    WIDTH,
    Net,
    Weighted,
    assert_overlap_changes_nothing,
    loss_of,
    tokens_for,
    train,
)
from relay import Relay
from servers import CHUNK, MIB, PATIENCE
from tensors import assert_state


@pytest.fixture
def compare(adamw, valve):
    return partial(assert_overlap_changes_nothing, adamw, valve)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("route", [(0, 1, 2), (0, 1, 0, 2, 0)], ids=["distinct", "shared"])
@pytest.mark.parametrize("batch_bytes", [1, 2 * MIB])
def test_checkpointed_tied_and_unused_parameters(
    compare, monkeypatch, reentrant, route, batch_bytes
):
    monkeypatch.setattr("farstep._overlap.gradient_pusher.BATCH_BYTES", batch_bytes)
    compare(Net(route, reentrant))


@pytest.mark.parametrize("reentrant", [None, True])
def test_a_route_through_the_layers_that_changes_with_each_step(compare, monkeypatch, reentrant):
    def loop(model, opt):
        seen = []
        for step, route in enumerate([(0, 0), (1,), (2, 1, 1, 1), (0, 2), (0, 0, 0)]):
            model.route = route
            seen += train(model, opt, [step])
        return seen

    monkeypatch.setattr("farstep._overlap.gradient_pusher.BATCH_BYTES", 1)
    compare(Net(reentrant=reentrant), loop)


def test_pytorchs_own_layers_in_training_and_on_their_fused_paths(compare):
    class Recurrent(nn.LSTM):
        def forward(self, hidden):
            return super().forward(hidden)[0]

    def loop(model, opt):
        seen = []
        for step in range(3):
            seen += train(model.train(), opt, [step])
            with torch.no_grad():
                seen.append(model.eval()(tokens_for(step)))
        return seen + train(model.train(), opt)

    model = nn.Sequential(
        nn.Embedding(24, WIDTH),
        nn.TransformerEncoderLayer(WIDTH, 2, 32, 0.0, batch_first=True),
        Recurrent(WIDTH, WIDTH),
        nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, 24)),
    )
    compare(model, loop)


def test_autocast_and_a_matrix_that_is_not_contiguous(compare):
    def loop(model, opt):
        seen = []
        for step in range(3):
            with torch.autocast("cpu", torch.bfloat16):
                loss = loss_of(model, step)
            loss.backward()
            opt.step()
            opt.zero_grad()
            seen.append(loss.item())
        return seen

    model = Net().float()
    model.blocks[1].linear.weight = nn.Parameter(torch.randn(WIDTH, WIDTH).t())
    compare(model, loop)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_hugging_face_model(compare, reentrant):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=24,
        hidden_size=WIDTH,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).bfloat16()
    if reentrant is not None:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})

    def loop(model, opt):
        seen = train(model, opt)
        return [seen, model.eval().generate(tokens_for(0), max_new_tokens=3, pad_token_id=0)]

    compare(model, loop)


def evaluate(model, mode):
    with mode():
        return model.eval()(tokens_for(0)).clone()


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


READS = {
    "no_grad": partial(evaluate, mode=torch.no_grad),
    "inference_mode": partial(evaluate, mode=torch.inference_mode),
    "forward": lambda model: model.forward(tokens_for(0)),
    "state_dict": lambda model: {name: t.clone() for name, t in model.state_dict().items()},
    "deepcopy": lambda model: copy.deepcopy(model)(tokens_for(0)),
    "pickle": lambda model: saved_and_loaded(model)(tokens_for(0)),
    "list": lambda model: torch.cat([block.gain for block in model.blocks]),
    "keyword": lambda model: torch.mul(torch.ones(WIDTH), other=model.blocks[2].gain),
    "foreach": lambda model: torch._foreach_norm(list(model.parameters())),
    "data": lambda model: model.blocks[2].gain.data.clone(),
    "tolist": lambda model: model.blocks[2].gain.tolist(),
    "repr": lambda model: list(repr(model.blocks[2].gain).encode()),
}


@pytest.mark.parametrize("read", READS)
def test_a_read_right_after_the_step_sees_the_new_weights(compare, read):
    def loop(model, opt):
        return [(train(model.train(), opt, [step]), READS[read](model)) for step in range(2)]

    compare(Net(), loop)


def test_a_copy_of_the_model_trains_on_its_own(adamw, valve):
    model = Weighted()
    opt = adamw(model.parameters(), servers=valve.address)
    farstep.overlap(model, opt)
    model(1).backward()
    opt.step()
    twin = copy.deepcopy(model)
    twin(3).backward()
    assert type(twin.weight) is nn.Parameter
    assert (twin.weight.grad == 3).all()
    assert_state(opt, model.weight, master=0.9, step=1)


def test_step_returns_before_the_weights_and_a_use_waits_for_them(adamw, valve):
    model = Weighted()
    opt = adamw(model.parameters(), servers=valve.address)
    memory = model.weight.detach()
    farstep.overlap(model, opt)
    model(1).backward()
    with valve.shut():
        opt.step()
        opt.zero_grad()
        assert opt.last_step.step == 1
        assert (model.weight.shape, model.weight.dtype) == ((512,), torch.bfloat16)
        assert (memory == 1).all()
    assert (model.weight == 0.9).all()
    assert type(model.weight) is nn.Parameter


def test_a_module_waits_only_for_its_own_weights(adamw, server):
    first, last = Weighted(4 * CHUNK), Weighted(64 * CHUNK)
    model = nn.ModuleList([first, last])
    end = last.weight.detach()[-1:]
    stalled, released = threading.Event(), threading.Event()
    relay = Relay(server.address)
    relay.after("pull", 16 * MIB, lambda: stalled.set() or released.wait(PATIENCE))
    try:
        opt = adamw(model.parameters(), servers=relay.address)
        farstep.overlap(model, opt)
        (first(1) + last(1)).backward()
        opt.step()
        assert stalled.wait(PATIENCE)
        assert first(1).item() == pytest.approx(0.9 * 4 * CHUNK, rel=0.01)
        with torch._C.DisableTorchFunctionSubclass():
            assert (last.weight == 1).any()
        released.set()
        last(1)
        assert end == 0.9
        opt.close()
    finally:
        released.set()
        relay.close()


def test_a_read_that_cannot_be_seen_is_an_error(adamw, valve):
    class Blind(torch.autograd.Function):
        @staticmethod
        def forward(_, weight):
            return torch.zeros(())

        @staticmethod
        def backward(_, gradient):
            return torch.ones(512)

    model = Weighted()
    opt = adamw(model.named_parameters(), servers=valve.address)
    farstep.overlap(model, opt)
    model(1).backward()
    opt.step()
    opt.zero_grad()
    with pytest.raises(farstep.UsageError, match=r"'weight'.*view_as"):
        Blind.apply(model.weight).backward()


@pytest.mark.parametrize("end", ["close", "collection"])
def test_the_end_of_the_optimizer_leaves_a_plain_model_with_the_last_weights(valve, end):
    model = Weighted()
    opt = farstep.AdamW(model.parameters(), 0.1, weight_decay=0, servers=valve.address)
    farstep.overlap(model, opt)
    model(1).backward()
    opt.step()
    if end == "close":
        opt.close()
    del opt
    gc.collect()
    assert type(model.weight) is nn.Parameter
    assert (model.weight == 0.9).all()
    assert not model._forward_pre_hooks
    assert not model._forward_hooks
    model(2).backward()
    assert (model.weight.grad == 2).all()


def test_two_optimizers_share_a_model(adamw, valve):
    model = nn.ModuleList([Weighted(), Weighted()])
    opts = [
        adamw(part.parameters(), lr=lr, servers=valve.address)
        for part, lr in zip(model, (0.1, 0.2), strict=True)
    ]
    for opt in opts:
        farstep.overlap(model, opt)
    for _ in range(2):
        (model[0](1) + model[1](1)).backward()
        for opt in opts:
            opt.step()
        model.zero_grad()
    assert_state(opts[0], model[0].weight, master=0.8)
    assert_state(opts[1], model[1].weight, master=0.6)


def test_mistakes_in_the_call_are_refused(adamw):
    model = Weighted()
    opt = adamw(model.parameters())
    for args, options, message in [
        ((model, torch.optim.AdamW(model.parameters())), {}, "farstep.AdamW"),
        ((Weighted(), opt), {}, "none of the model's parameters"),
        ((model, opt, -1), {}, "delay_after"),
        ((model, opt), {"gradient_memory": 0.5}, "gradient_memory"),
    ]:
        with pytest.raises(farstep.UsageError, match=message):
            farstep.overlap(*args, **options)
    farstep.overlap(model, opt)
    with pytest.raises(farstep.UsageError, match="already"):
        farstep.overlap(model, opt)
