"""stream_weights on one rank. The oracle is the same run with the whole model, bit for bit."""

import itertools
import random
import re
import sys
from contextlib import suppress
from importlib import import_module

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import farstep
import pretrained
from streamed import BLOCKS, Model, assert_same, size_of, start, tokens, train


def shuffled(step):
    """Some blocks twice, and some not at all."""
    return {"order": random.Random(step).choices(range(BLOCKS), k=BLOCKS), "expert": step % 2}


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("share", [0.1, 0.25, 0.6, 2])
def test_training_is_bit_identical(pair, share, reentrant):
    runs = pair(share, reentrant=reentrant)
    for options in ({}, {"passes": 3}, {"path": shuffled}):
        assert train(*runs[0], range(3), **options) == train(*runs[1], range(3), **options)
    assert_same(*runs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_other_dtypes_and_an_embedded_server(pair, dtype):
    runs = pair(servers=None, dtype=dtype)
    assert train(*runs[0], range(3)) == train(*runs[1], range(3))
    assert_same(*runs)


def test_deltas_find_what_has_stayed_in_place(server):
    whole, streamed = Model(), Model()
    with start(whole) as first, start(streamed, 0.6, servers=server.address, delta=True) as second:
        assert train(whole, first, range(5)) == train(streamed, second, range(5))


def test_every_weight_that_is_computed_with_lies_within_the_budget(pair):
    _, (model, optimizer) = pair()
    budget, spans = size_of(model) // 4, set()
    shapes = {
        shape for p in model.parameters() if p.dim() == 2 for shape in (p.shape, p.shape[::-1])
    }

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
                weights = (arg for arg in tree_leaves(args) if arg.shape in shapes)
                spans.update(
                    (weight.data_ptr(), weight.data_ptr() + weight.nbytes) for weight in weights
                )
            return func(*args, **kwargs or {})

    with Watch():
        train(model, optimizer, range(3), path=shuffled)
    assert budget / 2 < max(end for _, end in spans) - min(start for start, _ in spans) <= budget
    with torch._C.DisableTorchFunctionSubclass():
        held = {
            p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in model.parameters()
        }
    assert sum(size for size in held.values() if size > 4) <= budget


@pytest.mark.parametrize(("share", "least", "most"), [(0.25, 1.5, 2), (0.6, 1.2, 1.6), (2, 0, 1)])
def test_layers_are_kept_while_the_budget_allows(share, least, most):
    model = Model().requires_grad_()
    with start(model, share, delta=False) as optimizer:
        pulled = []
        for step in range(12):
            train(model, optimizer, [step], path=lambda _: {"expert": 0})
            pulled.append(optimizer.last_step.bytes_pulled)
    # With less than a block's third, the unused experts are layers that nobody asks for.
    needed = size_of(model) * (1 if share > 0.5 else 0.67)
    assert least * needed < sum(pulled[2:]) / 10 <= most * needed * 1.05


def test_a_budget_that_is_too_small_is_refused_with_the_size_needed():
    model = Model()
    with farstep.AdamW(model.named_parameters()) as optimizer:
        with pytest.raises(farstep.UsageError, match=r"layer 'blocks\.\d\.up' takes") as caught:
            farstep.stream_weights(model, optimizer, "1KiB")
        least = int(re.search(r"at least ([\d,]+)", str(caught.value))[1].replace(",", ""))
        with pytest.raises(farstep.UsageError, match="at least"):
            farstep.stream_weights(model, optimizer, least - 1)
        with pytest.raises(farstep.UsageError, match="20GiB"):
            farstep.stream_weights(model, optimizer, "a lot")
        farstep.stream_weights(model, optimizer, least)
        assert train(model, optimizer, [0])[0] == Model()(tokens(0)).item()


def test_views_hold_their_layers_and_too_many_are_an_error(pair):
    (whole, _), (model, optimizer) = pair()
    view = model.blocks[0].up.weight.detach()
    with torch.no_grad():
        model(tokens(0))
    assert torch.equal(view, whole.blocks[0].up.weight)
    with pytest.raises(farstep.UsageError, match="in use at once"):
        _ = [param.detach() for param in model.parameters()]
    assert train(model, optimizer, [0])[0] == whole(tokens(0)).item()


def test_evaluation_and_uses_outside_the_model(pair):
    losses = []
    runs = pair()
    for model, optimizer in runs:
        for step in range(3):
            penalty = sum(param.float().square().sum() for param in model.parameters())
            (model(tokens(step)) + 0.01 * penalty).backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.inference_mode():
                losses.append(model.eval()(tokens(9)).item())
            model.train().to("cpu")
    assert losses[:3] == losses[3:]
    assert_same(*runs)


def test_checkpoints_and_state_dicts_pass_between_the_two(pair, tmp_path):
    whole, streamed = pair()
    train(*whole, range(2))
    whole[1].save(tmp_path / "whole")
    streamed[1].load(tmp_path / "whole")
    assert train(*whole, range(2)) == train(*streamed, range(2))
    streamed[1].save(tmp_path / "streamed")
    saved = streamed[1].state_dict()
    train(*streamed, range(2))
    streamed[1].load_state_dict(saved)
    whole[1].load(tmp_path / "streamed")
    assert train(*whole, range(2)) == train(*streamed, range(2))
    weights = streamed[0].state_dict()
    assert weights["head.weight"] is weights["embed.weight"]


def test_a_named_job_resumes_and_moves(layouts):
    servers = layouts["three_servers"]
    whole, first, second = Model(), Model(), Model()
    with start(whole) as oracle:
        with start(first, 0.25, servers=servers[:2], job="streamed") as optimizer:
            assert train(first, optimizer, range(2)) == train(whole, oracle, range(2))
        with start(second, 0.25, servers=servers[:2], job="streamed", resume=True) as optimizer:
            assert train(second, optimizer, range(2)) == train(whole, oracle, range(2))
            optimizer.move(servers)
            assert train(second, optimizer, range(2)) == train(whole, oracle, range(2))
            optimizer.close(delete=True)
    with pytest.raises(farstep.UsageError, match="its optimizer is closed"):
        second(tokens(0))


@pytest.mark.parametrize("kind", ["tied llama", "mixtral", "gpt2"])
def test_a_model_on_the_meta_device_never_has_its_weights(kind, tmp_path):
    pretrained.save(kind, tmp_path)
    whole, streamed = pretrained.on_meta(tmp_path), pretrained.on_meta(tmp_path)
    for model in (whole, streamed):
        model.eval().get_input_embeddings().requires_grad_(False)
        model.activation_checkpointing_enable()
    first = farstep.AdamW(whole.named_parameters(), init_from=tmp_path)
    second = farstep.AdamW(streamed.named_parameters())
    with pytest.raises(farstep.UsageError, match="pass init_from= here"):
        farstep.stream_weights(streamed, second, "1MiB")
    farstep.stream_weights(streamed, second, size_of(streamed) * 3 // 4, init_from=tmp_path)
    with first, second:
        for model, optimizer in ((whole, first), (streamed, second)):
            torch.manual_seed(0)
            for _ in range(2):
                model.train()(pretrained.TOKENS, labels=pretrained.TOKENS).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        assert_same((whole, first), (streamed, second))
        streamed.save_pretrained(tmp_path / "tuned")
        logits = pretrained.logits_of(streamed)
    assert torch.equal(logits, pretrained.logits_of(whole))
    tuned = pretrained.from_pretrained(tmp_path / "tuned").state_dict()
    torch.testing.assert_close(tuned, whole.state_dict(), rtol=0, atol=0)


def test_training_goes_on_after_ctrl_c(pair):
    runs = pair()

    def interrupt(*_):
        raise KeyboardInterrupt

    for block in runs[1][0].blocks:
        with block.up.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            train(*runs[1], [0])
    assert train(*runs[0], range(2)) == train(*runs[1], range(2))
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None


def test_ctrl_c_at_any_call_that_moves_a_layer_loses_no_weights():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    inputs = torch.ones(1, 8)
    expected = model(inputs)
    names = ("arena", "cache", "prefetch_order", "space")
    files = tuple(import_module(f"farstep._streaming.{name}").__file__ for name in names)
    with start(model, 0.9):
        for moment in itertools.count(1):
            events = itertools.count(1)

            def press(frame, event, _, moment=moment, events=events):
                ours = frame.f_code.co_filename in files
                if ours and event in ("call", "c_return") and next(events) == moment:
                    raise KeyboardInterrupt

            with torch.no_grad():
                with suppress(KeyboardInterrupt):
                    sys.setprofile(press)
                    model(inputs)
                sys.setprofile(None)
                assert torch.equal(model(inputs), expected)
            if next(events) <= moment:
                break
    assert moment > 100


def test_autograds_checks_of_what_backward_needs_still_hold(pair):
    _, (model, optimizer) = pair()
    stale = model(tokens(0))
    train(model, optimizer, [1])
    with pytest.raises(farstep.UsageError, match="have changed since the forward pass"):
        stale.backward()
    hidden = torch.ones(1, 64, dtype=torch.bfloat16)
    result = model.blocks[0].up(hidden)
    hidden += 1
    with pytest.raises(RuntimeError, match="inplace operation"):
        result.sum().backward()


def test_what_cannot_be_streamed_is_refused(pair):
    _, (model, optimizer) = pair()
    with pytest.raises(farstep.UsageError, match="cannot be combined with delay_after"):
        farstep.overlap(model, optimizer, delay_after=0)
    with pytest.raises(farstep.UsageError, match="cannot be cast"):
        model.float()
    model.blocks[2].requires_grad_()
    with pytest.raises(farstep.UsageError, match="was frozen"):
        train(model, optimizer, [0])

    with pytest.raises(farstep.UsageError, match="streamed already"):
        farstep.stream_weights(model, optimizer, "1MiB")
    sharing = Model()
    sharing.head.weight = nn.Parameter(sharing.embed.weight.data, False)
    with pytest.raises(farstep.UsageError, match="share memory"):
        start(sharing, 0.5)

    other = Model()
    with farstep.AdamW(other.named_parameters()) as delayed:
        with pytest.raises(farstep.UsageError, match="compiled"):
            farstep.stream_weights(torch.compile(other), delayed, "1MiB")
        farstep.overlap(other, delayed, delay_after=0)
        with pytest.raises(farstep.UsageError, match="cannot be combined with delay_after"):
            farstep.stream_weights(other, delayed, "1MiB")


@pytest.mark.parametrize("reentrant", [None, False])
def test_autograd_grad_needs_no_more_than_backward(pair, reentrant):
    gradients = [
        torch.autograd.grad(
            model(tokens(0)), [p for p in model.parameters() if p.requires_grad], allow_unused=True
        )
        for model, _ in pair(reentrant=reentrant)
    ]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("streamed", [False, True])
def test_lora_starts_from_the_meta_device(streamed, tmp_path):
    import peft

    pretrained.save("llama", tmp_path)
    config = peft.LoraConfig(r=2, target_modules="all-linear", modules_to_save=["lm_head"])
    model = peft.get_peft_model(pretrained.on_meta(tmp_path), config)
    optimizer = farstep.AdamW(model.named_parameters(), init_from=None if streamed else tmp_path)
    if streamed:
        farstep.stream_weights(model, optimizer, size_of(model) // 2, init_from=tmp_path)
    with optimizer:
        expected = pretrained.logits_of(pretrained.from_pretrained(tmp_path))
        assert torch.equal(pretrained.logits_of(model), expected)
        model.train()(pretrained.TOKENS, labels=pretrained.TOKENS).loss.backward()
        optimizer.step()
        for name, weight in model.state_dict().items():
            assert weight.isfinite().all()
            assert "lora_" not in name or weight.count_nonzero() > 0


def test_autocasts_copies_of_wide_weights_are_named(pair):
    _, (model, _) = pair(dtype=torch.float32)
    with torch.autocast("cpu"), pytest.warns(farstep.FarstepWarning, match="beyond device_memory"):
        model(tokens(0))
