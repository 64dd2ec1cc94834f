"""overlap() with torch.compile and TorchScript."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import farstep
from overlapping import Net, assert_overlap_changes_nothing, loss_of, train


@pytest.fixture
def compare(adamw, valve):
    return partial(assert_overlap_changes_nothing, adamw, valve)


@pytest.fixture
def backend():
    torch.compiler.reset()
    yield CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()


def whole(model, **options):
    return torch.compile(model, **options)


def whole_in_place(model, **options):
    model.compile(**options)
    return model


def blocks(model, **options):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, **options)
    return model


def blocks_in_place(model, **options):
    for block in model.blocks:
        block.compile(**options)
    return model


def train_without_recompiling(backend, model, opt):
    seen = train(model, opt, [0])
    compiled = backend.frame_count
    seen += train(model, opt, [1, 2, 3])
    assert backend.frame_count == compiled > 0
    return seen


@pytest.mark.parametrize(
    ("when", "compile_"),
    [
        *(("before", how) for how in (whole, whole_in_place, blocks, blocks_in_place)),
        *(("after", how) for how in (whole_in_place, blocks, blocks_in_place)),
    ],
)
def test_a_compiled_model_gives_the_same_bits_and_compiles_once(compare, backend, when, compile_):
    wrap = partial(compile_, backend=backend, fullgraph=True)
    compare(Net(), partial(train_without_recompiling, backend), **{when: wrap})


def test_compiled_blocks_that_reentrant_checkpoints_share(compare, backend, monkeypatch):
    monkeypatch.setattr("farstep._overlap.gradient_pusher.BATCH_BYTES", 1)
    compare(Net((0, 1, 0, 1), reentrant=True), after=partial(blocks_in_place, backend=backend))


@pytest.mark.parametrize("compiled", ["model", "function"])
def test_code_compiled_outside_the_model_makes_step_wait(compare, backend, compiled):
    def loop(model, opt):
        if compiled == "model":
            model = torch.compile(model, backend=backend, fullgraph=True)
        else:
            model = torch.compile(lambda tokens, net=model: 2 * net(tokens), backend=backend)
        return train(model, opt, [0, 1]) + train_without_recompiling(backend, model, opt)

    with pytest.warns(farstep.FarstepWarning, match=r"call overlap\(\) on the compiled model"):
        compare(Net(), loop)


def test_compiling_for_other_reasons_does_not_make_step_wait(adamw, valve, backend):
    model = Net()
    opt = adamw(model.parameters(), servers=valve.address)
    farstep.overlap(model, opt)
    double = torch.compile(lambda x: 2 * x, backend=backend, dynamic=False)
    for step in range(4):
        double(torch.ones(step + 1))
        train(model, opt, [step])
    # Nor does compiling a part of the model late.
    blocks_in_place(model, backend=backend)
    train(model, opt)
    memory = model.embedding.weight.detach()
    old = memory.clone()
    loss_of(model, 0).backward()
    with valve.shut():
        opt.step()
        assert torch.equal(memory, old)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_blocks(compare):
    def script(model):
        for index, block in enumerate(model.blocks):
            model.blocks[index] = torch.jit.script(block)
        return model

    with torch.jit.optimized_execution(False):
        compare(Net(), before=script)
