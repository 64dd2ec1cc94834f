"""What the servers keep for a tensor follows its group, until the first step."""

import pytest
import torch
from torch.optim import lr_scheduler

import farstep
from reference import Exact, assert_equal, optimizer_of, step_both, whole_state
from tensors import clones, ones, randn, randomize_gradients, step_with

SCHEDULERS = {
    "one cycle": lambda opt, **more: lr_scheduler.OneCycleLR(opt, 0.05, 10, **more),
    "through zero": lambda opt, **more: lr_scheduler.CyclicLR(
        opt, 0.01, 0.05, 2, base_momentum=0.0, **more
    ),
}


def is_bf16(values):
    return torch.equal(values, values.bfloat16().float())


@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_a_scheduler_may_switch_momentum_on(schedule, servers):
    with farstep.SGD([randn(40)], dampening=0.2, servers=servers) as opt:
        exact, scheduler = Exact(opt), SCHEDULERS[schedule](opt)
        for _ in range(7):
            step_both(exact)
            scheduler.step()
        exact.assert_matches()


def test_amsgrad_the_average_and_the_moments_may_be_set_before_the_first_step():
    params = [randn(40), randn(40)]
    with optimizer_of("adam", [{"params": [p]} for p in params]) as opt:
        opt.average = 0.5
        opt.param_groups[0]["moments"] = "bf16"
        opt.param_groups[1]["amsgrad"] = True
        assert "average" in opt.read_state(params[0])
        step_with(opt, 0.3)
        first, second = whole_state(opt)
    assert [is_bf16(state["exp_avg"]) for state in (first, second)] == [True, False]
    assert ["max_exp_avg_sq" in state for state in (first, second)] == [False, True]


def test_an_integration_may_keep_single_tensors_in_fp32():
    class Picky(farstep.Lion):
        _keeps_fp32_moments = staticmethod(lambda p: p.numel() < 10)

    with Picky([ones(5), ones(50)], moments="bf16") as opt:
        step_with(opt, 0.3)
        assert [is_bf16(state["exp_avg"]) for state in whole_state(opt)] == [False, True]


@pytest.mark.parametrize(
    ("rule", "key", "value", "fix"),
    [
        ("sgd", "momentum", 0.9, "construct the optimizer with a momentum"),
        ("adam", "amsgrad", True, "set amsgrad="),
        ("amsgrad", "amsgrad", False, "set amsgrad="),
        ("lion", "moments", "int8", "set moments="),
        ("lion", "average", 0.9, "set average="),
    ],
)
def test_a_later_change_is_refused_with_the_fix_and_changes_nothing(rule, key, value, fix):
    with optimizer_of(rule, [("w", randn(5))]) as opt:
        exact = Exact(opt)
        step_both(exact)
        place = vars(opt) if key == "average" else opt.param_groups[0]
        before, place[key] = place.get(key), value
        with pytest.raises(farstep.UsageError, match=f"'w'.*after the first step.*{fix}"):
            opt.step()
        place[key] = before
        step_both(exact)
        exact.assert_matches()


def hand_over(way, opt, params, tmp_path, named, momentum):
    """To a new optimizer."""
    if way == "resume":
        opt.close()
        return farstep.SGD(params, momentum=momentum, **named, resume=True)
    heir = farstep.SGD(params, momentum=momentum)
    if way == "checkpoint":
        opt.save(tmp_path)
        heir.load(tmp_path)
    else:
        heir.load_state_dict(opt.state_dict())
    opt.close(delete=True)
    return heir


@pytest.mark.parametrize("way", ["nothing", "state dict", "checkpoint", "resume"])
@pytest.mark.parametrize("moment", [1, 2, 3])
def test_a_buffer_starts_with_the_first_momentum_and_waits_while_there_is_none(
    way, moment, server, tmp_path
):
    params = [randn(9), randn(9), randn(9).requires_grad_(False)]
    named = {"servers": server.address, "job": "late momentum"}
    opt = farstep.SGD(params, lr=0.1, momentum=0.9, dampening=0.5, **named)
    exact = Exact(opt)
    try:
        # The second tensor takes its first step with momentum, and the others theirs without.
        for step, momentum in enumerate([0.9, 0, 0, 0.8, 0.8]):
            opt.param_groups[0]["momentum"] = momentum
            params[0].requires_grad_(step > 0)
            params[2].requires_grad_(step > 1)
            step_both(exact)
            if step == moment and way != "nothing":
                # The heir's script needs momentum only for a tensor of which nothing is handed
                # over, or whose entry in a state dict has no buffer yet.
                said = 0.9 * (moment == 1 or (moment, way) == (2, "state dict"))
                opt = exact.followed = hand_over(way, opt, params, tmp_path, named, said)
        exact.assert_matches()
    finally:
        opt.close(delete=True)


def test_a_job_whose_momentum_came_from_a_scheduler_is_resumed(server):
    def run(params, steps, **options):
        with farstep.SGD(params, **options) as opt:
            scheduler = SCHEDULERS["one cycle"](opt, last_epoch=steps[0] - 1)
            for step in steps:
                torch.manual_seed(step)
                randomize_gradients(params)
                opt.step()
                scheduler.step()
            state = whole_state(opt)
            opt.close(delete=opt.resumed)
        return state

    params, named = [randn(20)], {"servers": server.address, "job": "scheduled", "resume": "auto"}
    expected = run(clones(params), range(4))
    run(params, range(2), **named)
    assert_equal(run([ones(20)], range(2, 4), **named), expected)


def test_a_takeover_with_another_kind_is_refused_and_leaves_the_job(server):
    named = {"servers": server.address, "job": "kinds"}
    with optimizer_of("lion", [ones(5)], **named) as first:
        step_with(first, 1)
        expected = whole_state(first)
    for rule, options, words in [
        ("adam", {}, "(?i)lion"),
        ("lion", {"moments": "bf16"}, "bf16"),
        ("lion", {"average": 0.9}, "average"),
    ]:
        with pytest.raises(farstep.UsageError, match=words):
            optimizer_of(rule, [ones(5)], resume=True, **named, **options)
    with optimizer_of("lion", [ones(5)], resume=True, **named) as heir:
        heir.average = 0.9
        with pytest.raises(farstep.UsageError, match="in a resumed job"):
            step_with(heir, 1)
        assert_equal(whole_state(heir), expected)
        heir.close(delete=True)


@pytest.mark.parametrize("way", ["state dict", "checkpoint"])
@pytest.mark.parametrize("own", [{}, {"moments": "fp32"}])
def test_a_load_leaves_the_scripts_moments_alone(way, own, tmp_path):
    with (
        optimizer_of("lion", [{"params": [randn(300)], "moments": "bf16"}]) as source,
        optimizer_of("lion", [{"params": [randn(300)], **own}]) as target,
    ):
        step_with(source, 0.3)
        if way == "checkpoint":
            source.save(tmp_path)
            target.load(tmp_path)
        else:
            target.load_state_dict(source.state_dict())
        assert target.param_groups[0].get("moments") == own.get("moments")
        assert_equal(whole_state(target), whole_state(source))
        step_with(target, 0.3)
        assert not is_bf16(whole_state(target)[0]["exp_avg"])


def test_a_checkpoint_of_another_rule_is_refused_and_changes_nothing(tmp_path):
    with optimizer_of("lion", [ones(5)]) as source:
        step_with(source, 1)
        source.save(tmp_path)
    with optimizer_of("momentum", [randn(5)]) as target:
        exact = Exact(target)
        with pytest.raises(farstep.Error, match=r"(?i)lion"):
            target.load(tmp_path)
        step_both(exact)
        exact.assert_matches()
