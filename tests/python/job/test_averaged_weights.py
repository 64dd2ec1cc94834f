"""averaged_weights() on one rank. The oracle is a run that never enters it."""

import contextlib
import copy
import random

import pytest
import torch
from test_interrupts import MODES, MOMENTS, Model, interrupted

import devices
import farstep
import streamed
from devices import also_on_gpu
from reference import assert_equal, optimizer_of, whole_state
from tensors import ones, randn, step_with

WAYS = {
    "plain": lambda *_: None,
    "overlap": farstep.overlap,
    "delayed": lambda model, optimizer: farstep.overlap(model, optimizer, delay_after=0),
    "streamed": lambda model, optimizer: farstep.stream_weights(
        model, optimizer, streamed.size_of(model) // 4
    ),
}
each_way = pytest.mark.parametrize("way", WAYS)


@pytest.fixture
def start():
    """Makes a model with tied and frozen weights, and its optimizer, which have taken two steps."""
    with contextlib.ExitStack() as stack:

        def make(way, **options):
            model = streamed.Model().to(devices.current())
            options = {"average": 0.6, "lr": 0.02, **options}
            optimizer = optimizer_of("lion", model.named_parameters(), **options)
            stack.enter_context(optimizer)
            WAYS[way](model, optimizer)
            streamed.train(model, optimizer, range(2))
            return model, optimizer

        yield make


def weights_of(model):
    return [p.detach().to("cpu", copy=True) for p in model.parameters()]


def rounded(optimizer, key):
    return [state[key].bfloat16() for state in whole_state(optimizer)]


@also_on_gpu()
@each_way
def test_the_model_holds_the_average_and_then_trains_on_as_if_it_had_not(start, way, layouts):
    model, optimizer = start(way, servers=layouts["three_servers"], delta=True)
    twin, oracle = start(way)
    judge = streamed.Model().to(devices.current())
    for step in (2, 3):
        oracle.synchronize()
        with torch.no_grad():
            for p, average in zip(judge.parameters(), rounded(oracle, "average"), strict=True):
                p.copy_(average)
        with optimizer.averaged_weights(), torch.no_grad():
            with optimizer.averaged_weights():
                assert model(streamed.tokens(0)) == judge(streamed.tokens(0))
            assert_equal(weights_of(model), weights_of(judge))
            assert model(streamed.tokens(0)) != twin(streamed.tokens(0))
        assert streamed.train(model, optimizer, [step]) == streamed.train(twin, oracle, [step])
    assert_equal(whole_state(optimizer), whole_state(oracle))


def test_it_works_with_a_server_that_updates_the_model_in_place():
    p = randn(100_000)
    with optimizer_of("sgd", [p], average=0.5, lr=1, weight_decay=0) as optimizer:
        first = p.detach().float()
        for step in (1, 2):
            step_with(optimizer, 1)
            with optimizer.averaged_weights():
                assert_equal([p.detach()], rounded(optimizer, "average"))
            assert_equal(p.detach(), (first - step).bfloat16())


@each_way
def test_the_average_never_reaches_the_masters(start, way, tmp_path):
    model, optimizer = start(way)
    optimizer.synchronize()
    before, saved = whole_state(optimizer), optimizer.state_dict()
    refused = {
        "step": optimizer.step,
        "load_state_dict": lambda: optimizer.load_state_dict(saved),
        "load": lambda: optimizer.load(tmp_path),
        "add_param_group": lambda: optimizer.add_param_group({"params": [("new", ones(1))]}),
        "overlap": lambda: farstep.overlap(model, optimizer),
    }
    with contextlib.suppress(KeyboardInterrupt), optimizer.averaged_weights():
        optimizer.save(tmp_path)
        assert_equal(whole_state(optimizer), before)
        assert_equal(optimizer.state_dict()["state"], saved["state"])
        for name, call in refused.items():
            with pytest.raises(farstep.UsageError, match=rf"{name}\(\) cannot be used within"):
                call()
        raise KeyboardInterrupt
    assert_equal(weights_of(model), [state["master"].bfloat16() for state in before])
    optimizer.load(tmp_path)
    assert_equal(whole_state(optimizer), before)


def test_closing_within_it_gives_the_model_its_weights(start, server):
    named = {"servers": server.address, "job": "closed within"}
    model, optimizer = start("overlap", **named)
    before, weights = whole_state(optimizer), weights_of(model)
    with optimizer.averaged_weights():
        optimizer.close()
    assert_equal(weights_of(model), weights)
    params = streamed.Model().named_parameters()
    with optimizer_of("lion", params, average=0.6, resume=True, **named) as heir:
        assert_equal(whole_state(heir), before)
        heir.close(delete=True)


@each_way
def test_an_edit_before_it_is_kept_and_one_within_it_is_reported(start, way):
    model, optimizer = start(way)
    optimizer.synchronize()
    model.blocks[0].up.bias.data[0] = 7
    before = whole_state(optimizer)
    with (
        pytest.warns(farstep.FarstepWarning, match=r"'blocks\.[01]\..*edited within"),
        optimizer.averaged_weights(),
    ):
        model.blocks[1].up.bias.data[0] = 9
    assert model.blocks[0].up.bias[0] == 7
    assert_equal(whole_state(optimizer), before)
    assert_equal(weights_of(model), rounded(optimizer, "master"))


def test_before_the_first_step_it_is_the_weights_and_a_cast_within_it_is_harmless():
    model = torch.nn.Linear(3, 3)
    with optimizer_of("sgd", model.parameters()) as optimizer:
        with pytest.raises(farstep.UsageError, match=r"no moving average.*average=0\.999"):
            optimizer.averaged_weights()
        optimizer.average = 0.9
        model.bias.data.fill_(2)
        before = weights_of(model)
        with optimizer.averaged_weights():
            assert_equal(weights_of(model), before)
            model.double()
            optimizer.synchronize()
            assert optimizer.state_dict()["state"] == {}
            model.float()
        assert_equal(weights_of(model), before)


def test_autocast_does_not_reuse_its_copy_of_the_other_weights():
    model, x = torch.nn.Linear(1, 1, bias=False), torch.ones(1)
    model.weight.data.fill_(1)
    with optimizer_of("sgd", model.parameters(), lr=1, weight_decay=0, average=0.5) as optimizer:
        step_with(optimizer, 1)
        with torch.autocast("cpu"):
            seen = [model(x).item()]
            with optimizer.averaged_weights():
                seen.append(model(x).item())
            assert [*seen, model(x).item()] == [0, 0.5, 0]


def test_a_streamed_model_starts_a_missing_average_from_its_masters(start):
    _, optimizer = start("streamed")
    saved = optimizer.state_dict()
    masters = [state["master"] for state in whole_state(optimizer)]
    for entry in saved["state"].values():
        del entry["master"], entry["average"]
    optimizer.load_state_dict(saved)
    assert_equal([state["average"] for state in whole_state(optimizer)], masters)


@pytest.mark.parametrize("mode", ["plain", "overlap", "streamed"])
def test_training_goes_on_exactly_after_ctrl_c_at_any_moment(adamw, seed, mode):
    model = Model()
    twin = copy.deepcopy(model)
    optimizer, oracle = (adamw(m.named_parameters(), lr=0.01, average=0.9) for m in (model, twin))
    MODES[mode](model, optimizer)

    def evaluate():
        with optimizer.averaged_weights(), torch.no_grad():
            model(0)

    def step_both():
        for each, stepper in ((model, optimizer), (twin, oracle)):
            each(1).backward()
            stepper.step()
            stepper.zero_grad()

    step_both()
    _, count = interrupted(evaluate, -1)
    for moment in random.Random(seed).sample(range(count), min(MOMENTS // 5, count)):
        print(moment, interrupted(evaluate, moment)[0])
        if mode == "plain":
            optimizer.synchronize()
        step_both()
        assert_equal(whole_state(optimizer), whole_state(oracle))
