"""Every rule's state dict: to and from torch.optim, and between Farstep's own kinds of state."""

import copy

import pytest
import torch

import farstep
from reference import RULES, assert_equal, optimizer_of, stock_of, whole_state
from tensors import clones, ones, parameters_of, randn, randomize_gradients, step_with

each_rule = pytest.mark.parametrize("rule", RULES)


def wide():
    return [randn(7, 40, dtype=torch.float32), randn(3, dtype=torch.float32)]


def train(*optimizers, steps=2):
    for _ in range(steps):
        randomize_gradients(*map(parameters_of, optimizers))
        for optimizer in optimizers:
            optimizer.step()


def bare(rule, params, **options):
    """The rule's class with none of its options, which a state dict then brings."""
    return getattr(farstep, RULES[rule][0])(params, **options)


@each_rule
def test_it_has_the_stock_layout_before_and_after_a_step(rule):
    params = wide()
    stock = stock_of(rule, clones(params))
    with optimizer_of(rule, params) as opt:
        for stepped in (False, True):
            ours, theirs = opt.state_dict(), stock.state_dict()
            assert ours["param_groups"] == theirs["param_groups"]
            own = {"master", "master_step", *["step"] * (rule == "lion")}
            state = {i: {k: e[k] for k in e.keys() - own} for i, e in ours["state"].items()}
            if stepped and rule == "sgd":
                assert state == {0: {}, 1: {}}
            else:
                torch.testing.assert_close(state, theirs["state"])
            train(opt, stock)


@each_rule
def test_training_goes_from_the_stock_optimizer_to_ours_and_back_twice(rule):
    params = wide()
    straight, stock = stock_of(rule, clones(params)), stock_of(rule, params)
    train(straight, stock)
    for _ in range(2):
        # The second time, the stock optimizer hands back a master and an average that are stale.
        with bare(rule, params, average=0.5) as opt:
            opt.load_state_dict(stock.state_dict())
            for p, state in zip(params, whole_state(opt), strict=True):
                assert_equal(state["average"], p.detach())
            train(straight, opt)
            stock = stock_of(rule, params)
            stock.load_state_dict(opt.state_dict())
        train(straight, stock)
    torch.testing.assert_close(params, parameters_of(straight))


@pytest.mark.parametrize(
    ("rule", "moments"),
    [(r, m) for r in RULES for m in ("bf16", "int8") if (r, m) != ("amsgrad", "int8")],
)
def test_compact_state_survives_bit_for_bit(rule, moments):
    options = {"moments": moments, "average": 0.9}
    with (
        optimizer_of(rule, [randn(1000)], **options) as source,
        optimizer_of(rule, [randn(1000)], **options) as target,
    ):
        train(source, steps=3)
        step_with(target, 1e4)
        target.load_state_dict(source.state_dict())
        assert_equal(whole_state(target), whole_state(source))
        train(source, target)
        assert_equal(whole_state(target), whole_state(source))


@pytest.mark.parametrize(("moments", "error"), [("bf16", 2**-8), ("int8", 2**-3)])
def test_it_loads_into_smaller_moments_and_without_its_average(moments, error, caplog):
    with (
        optimizer_of("adam", [randn(1000)], average=0.9) as source,
        optimizer_of("adam", [randn(1000)], moments=moments) as target,
    ):
        train(source)
        target.load_state_dict(source.state_dict())
        (expected,), (actual,) = whole_state(source), whole_state(target)
    del expected["average"]
    assert "average is dropped" in caplog.text
    assert_equal(actual["master"], expected["master"])
    torch.testing.assert_close(actual, expected, rtol=error, atol=0)


@each_rule
def test_distributed_checkpoint_loads_it_into_a_new_optimizer(rule, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict

    saver, loader = (torch.nn.Linear(30, 20).bfloat16() for _ in range(2))
    options = {"moments": "bf16", "average": 0.9}
    with (
        optimizer_of(rule, saver.parameters(), **options) as source,
        optimizer_of(rule, loader.parameters(), **options) as target,
    ):
        train(source, steps=3)
        saved = state_dict.get_optimizer_state_dict(saver, source)
        dcp.save(saved, checkpoint_id=tmp_path, no_dist=True)
        loaded = state_dict.get_optimizer_state_dict(loader, target)
        dcp.load(loaded, checkpoint_id=tmp_path, no_dist=True)
        state_dict.set_optimizer_state_dict(loader, target, loaded)
        train(source, target)
        assert_equal(whole_state(target), whole_state(source))


@pytest.mark.parametrize(("saver", "loader"), [("adam", "lion"), ("adagrad", "momentum")])
def test_another_rules_state_is_refused_and_changes_nothing(saver, loader):
    stock = stock_of(saver, wide())
    train(stock)
    with optimizer_of(loader, wide()) as opt:
        before = whole_state(opt), copy.deepcopy(opt.state_dict()["param_groups"])
        with pytest.raises(farstep.UsageError, match="kind of optimizer that saved it"):
            opt.load_state_dict(stock.state_dict())
        assert_equal(whole_state(opt), before[0])
        assert opt.state_dict()["param_groups"] == before[1]


def test_adagrads_sums_load_at_step_zero_outlast_a_cast_and_start_afresh():
    model = torch.nn.Linear(2, 2)
    model.bias.requires_grad_(False)
    saved = stock_of("adagrad", clones(model.parameters())).state_dict()
    saved["state"][0]["sum"].fill_(7)
    with optimizer_of("adagrad", model.parameters()) as opt:
        opt.load_state_dict(saved)
        assert list(opt.state_dict()["state"]) == [0]
        model.bfloat16()
        assert_equal(opt.read_state(model.weight)["sum"], torch.full((2, 2), 7.0))
        opt.load_state_dict({**saved, "state": {}})
        assert_equal(opt.read_state(model.weight)["sum"], torch.full((2, 2), 0.3))


def test_a_tensor_without_an_entry_starts_its_buffer_and_its_average_afresh():
    with optimizer_of("momentum", [p := ones(3, dtype=torch.float32)], average=0.5) as opt:
        step_with(opt, 5)
        opt.load_state_dict({**opt.state_dict(), "state": {}})
        start = p.detach().clone()
        step_with(opt, 2)
        (state,) = whole_state(opt)
    assert_equal(state["momentum_buffer"], torch.full([3], 2.0))
    torch.testing.assert_close(state["average"], start - 0.01)
