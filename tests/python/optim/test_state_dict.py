"""Snapshots, and moving a run to and from torch.optim."""

import copy
import io

import pytest
import torch

import farstep
from reference import Reference
from servers import CHUNK
from tensors import (
    STATE,
    assert_identical,
    assert_state,
    clones,
    fill_gradients,
    ones,
    randn,
    randomize_gradients,
    snapshot,
    step_with,
)


def mixed_parameters():
    transposed = torch.nn.Parameter(torch.randn(7, 5).half().t())
    return [randn(2 * CHUNK + 3), transposed, randn(dtype=torch.float32), randn(0)]


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def train(steps, *runs):
    """Each run is an optimizer and its parameters; all get the same gradients."""
    for _ in range(steps):
        randomize_gradients(*(params for _, params in runs))
        for optimizer, _ in runs:
            optimizer.step()


def test_the_layout_is_pytorchs_plus_masters(adamw, servers):
    idle, p = ones(4), ones(2, 3)
    opt = adamw([("idle", idle), ("busy", p)], servers=servers)
    assert opt.state_dict()["state"] == {}
    fill_gradients([p], 1.0)
    opt.step()

    saved = opt.state_dict()
    assert set(saved) == {"state", "param_groups", "farstep"}
    (group,) = saved["param_groups"]
    assert (group["params"], group["param_names"], group["lr"]) == ([0, 1], ["idle", "busy"], 0.1)
    assert set(saved["state"]) == {1}
    state = saved["state"][1]
    assert set(state) == {"step", "master_step", *STATE}
    assert torch.equal(state["step"], torch.tensor(1.0))
    for name, value in zip(STATE, (0.9, 0.1, 0.001), strict=True):
        torch.testing.assert_close(state[name], torch.full((2, 3), value), rtol=1e-6, atol=0)


def test_taking_a_snapshot_changes_nothing(adamw, servers):
    watched = mixed_parameters()
    unwatched = clones(watched)
    a, b = adamw(watched, servers=servers), adamw(unwatched, servers=servers)
    for _ in range(3):
        a.state_dict()
        train(1, (a, watched), (b, unwatched))
    assert a.last_step.step == 3
    assert_identical(snapshot(a), snapshot(b))


def test_a_snapshot_outlives_later_steps_and_the_optimizer(adamw, servers):
    opt = adamw([ones(5, dtype=torch.float32)], servers=servers)
    step_with(opt, 1.0)
    saved = opt.state_dict()
    expected = copy.deepcopy(saved["state"])
    step_with(opt, 1.0)
    opt.close()
    torch.testing.assert_close(saved["state"], expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("source", "target"),
    [("embedded", "three_servers"), ("three_servers", "one_server"), ("one_server", "embedded")],
)
def test_a_resumed_run_is_bit_identical(adamw, layouts, source, target):
    params = mixed_parameters()
    first = adamw(params, lr=1e-3, weight_decay=0.1, max_grad_norm=1.0, servers=layouts[source])
    train(5, (first, params))

    # Other weights and settings: everything must come from the snapshot.
    others = mixed_parameters()
    second = adamw(others, lr=0.7, max_grad_norm=1.0, servers=layouts[target])
    second.load_state_dict(through_a_file(first.state_dict()))
    assert_identical(snapshot(second), snapshot(first))

    train(5, (first, params), (second, others))
    assert_identical(snapshot(second), snapshot(first))
    assert second.last_step.step == 10


def test_loading_keeps_what_bf16_cannot_hold(adamw, servers):
    p = ones(5)
    saved = None
    for _ in range(2):
        opt = adamw([p], lr=1e-4, servers=servers)
        if saved:
            opt.load_state_dict(saved)
        for _ in range(10):
            step_with(opt, 1.0)
        saved = opt.state_dict()
    assert_state(opt, p, master=0.998, step=20)


def test_loading_an_earlier_snapshot_rewinds_the_run(adamw, servers):
    early, late = ones(5), ones(5)
    opt = adamw([early, late], servers=servers)
    fill_gradients([early], 1.0)
    opt.step()
    saved = opt.state_dict()
    step_with(opt, 1.0)

    opt.load_state_dict(saved)
    assert_state(opt, early, master=0.9, exp_avg=0.1, step=1)
    assert_state(opt, late, exp_avg=0.0, exp_avg_sq=0.0, step=0)
    step_with(opt, 1.0)
    assert opt.last_step.step == 2
    assert_state(opt, early, master=0.8, exp_avg=0.19, step=2)


def test_loading_leaves_its_argument_alone(adamw):
    opt = adamw([ones(5)])
    step_with(opt, 1.0)
    saved = opt.state_dict()
    expected = copy.deepcopy(saved)
    opt.load_state_dict(saved)
    step_with(opt, 1.0)
    torch.testing.assert_close(saved.pop("state"), expected.pop("state"), rtol=0, atol=0)
    assert set(saved) == set(expected)
    assert saved["param_groups"] == expected["param_groups"]


def test_the_state_of_a_tensor_that_is_frozen_now_is_kept(adamw, servers):
    first = adamw([ones(5)])
    step_with(first, 1.0)
    p = ones(5).requires_grad_(False)
    second = adamw([p], servers=servers)
    second.load_state_dict(first.state_dict())
    p.requires_grad_(True)
    step_with(second, 1.0)
    assert_state(second, p, master=0.8, exp_avg=0.19, step=2)


def test_weights_loaded_after_the_optimizer_win(adamw):
    p = ones(5)
    opt = adamw([p])
    step_with(opt, 1.0)
    opt.load_state_dict(opt.state_dict())
    p.data.fill_(5.0)
    step_with(opt, 1.0)
    assert_state(opt, p, master=4.9, step=2)


def test_a_run_moves_to_pytorch(adamw, servers):
    params = [randn(300), randn(4, 5)]
    opt = adamw(params, lr=0.01, weight_decay=0.1, servers=servers)
    train(3, (opt, params))
    saved = through_a_file(opt.state_dict())

    reference = Reference(params)
    reference.optimizer.load_state_dict(saved)
    for index, p in enumerate(params):
        reference.masters[p].copy_(saved["state"][index]["master"])
    train(3, (opt, params), (reference, params))
    reference.assert_matches(opt)


def test_a_run_moves_from_pytorch(adamw, servers):
    params = [randn(300, dtype=torch.float32), randn(4, 5, dtype=torch.float32)]
    reference = Reference(params, lr=0.01, weight_decay=0.1)
    opt = adamw(params, servers=servers)
    train(3, (reference, params))

    for p in params:
        p.data.copy_(reference.masters[p])
    opt.load_state_dict(through_a_file(reference.optimizer.state_dict()))
    train(3, (opt, params), (reference, params))
    reference.assert_matches(opt)


def test_pytorchs_bf16_moments_load_with_the_weights_as_masters(adamw):
    p = ones(5)
    opt = adamw([p], lr=1e-4)
    step_with(opt, 1.0)
    theirs = torch.optim.AdamW(clones([p]))
    for _ in range(2):
        step_with(theirs, 3.0)
    saved = theirs.state_dict()
    opt.load_state_dict(saved)
    moments = {name: saved["state"][0][name] for name in ("exp_avg", "exp_avg_sq")}
    assert_state(opt, p, master=1.0, step=2, **moments)


@pytest.mark.parametrize(("steps_in_pytorch", "master"), [(0, 0.9), (5, 0.4)])
def test_a_run_comes_back_from_pytorch_with_what_it_learned_there(adamw, steps_in_pytorch, master):
    p = ones(3, dtype=torch.float32)
    first, theirs = adamw([p]), torch.optim.AdamW([p])
    step_with(first, 1)
    theirs.load_state_dict(first.state_dict())
    for _ in range(steps_in_pytorch):
        theirs.step()
    second = adamw([p])
    second.load_state_dict(theirs.state_dict())
    assert_state(second, p, master=master, step=1 + steps_in_pytorch)


def test_the_state_can_be_saved_after_a_final_cast(adamw):
    p = ones(3)
    opt = adamw([p])
    step_with(opt, 1)
    p.data = p.data.half()
    with pytest.raises(farstep.UsageError, match="cast"):
        step_with(opt, 1)
    other = adamw([p])
    other.load_state_dict(opt.state_dict())
    assert_state(other, p, master=0.9, step=1)


def test_the_state_at_the_end_of_a_schedule_that_ends_below_zero_loads(adamw):
    opt = adamw([ones(3)])
    schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, 20, anneal_strategy="linear")
    for _ in range(20):
        step_with(opt, 1)
        schedule.step()
    opt.load_state_dict(opt.state_dict())
    with pytest.raises(farstep.UsageError, match="lr must be"):
        opt.step()


@pytest.mark.parametrize(
    "change", [lambda state, _: state.clear(), lambda state, p: state[p].update(exp_avg=p * 0)]
)
def test_a_change_of_opt_state_is_an_error_that_gives_the_fix(adamw, change):
    p = ones(3)
    opt = adamw([p])
    step_with(opt, 1)
    opt.state[p]["a wrapper's note"] = 1
    step_with(opt, 1)
    change(opt.state, p)
    with pytest.raises(farstep.UsageError, match=r"opt\.state was changed.*state_dict"):
        opt.step()
    opt.load_state_dict({**opt.state_dict(), "state": {}})
    step_with(opt, -1)
    assert_state(opt, p, exp_avg=-0.1, step=1)


def other_order(saved):
    saved["param_groups"][0]["param_names"] = ["second.weight", "first.weight"]


def wrong_size(saved):
    saved["state"][1]["exp_avg"] = torch.zeros(7)


def wrong_shape(saved):
    saved["state"][1]["master"] = torch.zeros(3, 2)


def missing_moment(saved):
    del saved["state"][1]["exp_avg_sq"]


def negative_step(saved):
    saved["state"][1]["step"] = torch.tensor(-1.0)


def extra_group(saved):
    saved["param_groups"].append({**saved["param_groups"][0], "params": []})


def missing_parameter(saved):
    saved["param_groups"][0]["params"].pop()


def amsgrad(saved):
    saved["param_groups"][0]["amsgrad"] = True


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (other_order, "in the order in which they were saved"),
        (wrong_size, r"second\.weight"),
        (wrong_shape, r"second\.weight"),
        (missing_moment, r"second\.weight"),
        (negative_step, r"second\.weight"),
        (extra_group, "group"),
        (missing_parameter, "group"),
        (amsgrad, "amsgrad"),
    ],
)
def test_a_snapshot_that_does_not_fit_is_refused_and_changes_nothing(adamw, damage, words):
    opt = adamw([("first.weight", ones(5)), ("second.weight", ones(2, 3))])
    step_with(opt, 1.0)
    saved = opt.state_dict()
    saved["param_groups"][0]["lr"] = 0.5
    damage(saved)
    step_with(opt, 1.0)
    before = snapshot(opt)

    with pytest.raises(farstep.UsageError, match=words):
        opt.load_state_dict(saved)
    assert_identical(snapshot(opt), before)
    assert opt.param_groups[0]["lr"] == 0.1
    step_with(opt, 1.0)
    assert opt.last_step.step == 3


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_distributed_checkpoint_saves_twice_without_a_change_and_loads_into_a_new_optimizer(
    adamw, tmp_path
):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict

    saver, loader = (torch.nn.Linear(3, 2).bfloat16() for _ in range(2))
    source, target = (adamw(model.parameters()) for model in (saver, loader))
    for _ in range(2):
        before = snapshot(source)
        saved = state_dict.get_optimizer_state_dict(saver, source)
        dcp.save(saved, checkpoint_id=tmp_path, no_dist=True)
        assert_identical(snapshot(source), before)
        step_with(source, 1)
        source.zero_grad()
    loaded = state_dict.get_optimizer_state_dict(loader, target)
    dcp.load(loaded, checkpoint_id=tmp_path, no_dist=True)
    state_dict.set_optimizer_state_dict(loader, target, loaded)
    assert_identical(snapshot(target), before)
    assert target.state_dict()["farstep"]["step"] == 1


def test_state_dict_hooks_see_and_may_change_the_whole_state(adamw):
    p = ones(5)
    opt = adamw([p])
    step_with(opt, 1.0)
    calls = []

    def after_saving(_, saved):
        calls.append("saved")
        return {**saved, "masters": [state["master"] for state in saved["state"].values()]}

    def before_loading(_, saved):
        calls.append("loading")
        return {**saved, "state": {0: {**saved["state"][0], "master": saved["masters"][0] + 4}}}

    opt.register_state_dict_pre_hook(lambda _: calls.append("saving"))
    opt.register_state_dict_post_hook(after_saving)
    opt.register_load_state_dict_pre_hook(before_loading)
    opt.register_load_state_dict_post_hook(lambda _: calls.append(round(p[0].item())))
    opt.load_state_dict(opt.state_dict())
    assert calls == ["saving", "saved", "loading", 5]
    assert_state(opt, p, master=4.9)
