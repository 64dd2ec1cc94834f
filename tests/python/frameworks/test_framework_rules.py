"""Each update rule and format of moments in each framework, against the framework's own run."""

import logging
import uuid
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import TestCase

import pytest
import torch
from loops import FRAMEWORKS, checkpoint_of, need_package, spawn, train
from small_runs import Small, assert_same_state, formats, small, stock
from test_resuming import assert_goes_on_from
from torch.utils.data import DataLoader

import farstep
from farstep._frameworks.trainer_optimizers import class_and_arguments

each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)
SGD = {"lr": 0.1, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1}
LION = {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1}
PYTORCHS = {
    "sgd": partial(torch.optim.SGD, lr=0.1, weight_decay=0.1),
    "momentum": partial(torch.optim.SGD, **SGD),
    "adagrad": partial(torch.optim.Adagrad, lr=0.1, lr_decay=0.1, initial_accumulator_value=0.01),
    "amsgrad": partial(torch.optim.AdamW, lr=0.02, betas=(0.8, 0.5), eps=1e-5, amsgrad=True),
}


def lion(params, **changes):
    import lion_pytorch

    return lion_pytorch.Lion(params, **LION | changes)


def logs():
    return TestCase().assertLogs("farstep", logging.WARNING)


def matches_and_resumes(framework, folder):
    for name, make in {**PYTORCHS, "lion": lion}.items():
        plan = small(framework, folder / name, optimizer=make, save_every=2)
        theirs, ours = stock(plan, folder=folder / "stock" / name), train(plan)
        assert_same_state(ours, theirs)
        again = train(replace(plan, checkpoint=checkpoint_of(framework, plan.folder, 2)))
        assert_goes_on_from(again, ours, 2)
        # The state that the framework itself has saved after the last step.
        saved = checkpoint_of(framework, folder / "stock" / name, 4)
        if framework != "accelerate":
            heir = train(replace(plan, checkpoint=saved))
            heir.optimizer, heir.rates = driver_of(heir).farstep, theirs.rates
            assert_same_state(heir, theirs, tolerance=0)


def driver_of(record):
    return getattr(record.driver, "strategy", record.driver)


@each_framework
def test_each_rule_matches_the_stock_run_and_resumes(framework, rank_servers, tmp_path):
    need_package("lion_pytorch")
    spawn(matches_and_resumes, 1, rank_servers, framework=framework, folder=tmp_path)


def shards(folder):
    plan = small("accelerate", folder, optimizer=PYTORCHS["adagrad"])
    assert_same_state(train(replace(plan, variant="fsdp")), stock(plan))
    ours = train(replace(plan, variant="fsdp", optimizer=partial(farstep.SGD, **SGD)))
    assert_same_state(ours, stock(plan, optimizer=PYTORCHS["momentum"]))


def test_state_from_before_the_sharding_is_left_behind(rank_servers, tmp_path):
    spawn(shards, 2, rank_servers, folder=tmp_path)


def goes_on_from_accelerates_own(folder):
    from farstep.accelerate import Accelerator

    for name, make in {**PYTORCHS, "lion": lion}.items():
        theirs = stock(small("accelerate", folder / name, optimizer=make, save_every=4))
        accelerator, heir = Accelerator(cpu=True), replace(theirs, model=Small())
        accelerator.prepare(heir.model, make(heir.model.parameters()))
        accelerator.prepare(torch.optim.lr_scheduler.LambdaLR(accelerator.farstep, lambda _: 1))
        accelerator.load_state(folder / name / "checkpoint-4")
        if name in ("sgd", "momentum", "lion"):
            with pytest.raises(farstep.UsageError, match=r"set accelerator\.completed_steps"):
                _ = accelerator.completed_steps
            accelerator.completed_steps = 4
        assert accelerator.completed_steps == 4
        with pytest.raises(farstep.UsageError, match="can be set only after"):
            accelerator.completed_steps = 5
        heir.optimizer = accelerator.farstep
        assert_same_state(heir, theirs, tolerance=0)


def test_accelerate_does_not_guess_the_step_of_a_stock_checkpoint(rank_servers, tmp_path):
    need_package("lion_pytorch")
    spawn(goes_on_from_accelerates_own, 1, rank_servers, folder=tmp_path)


def changes_moments(framework, folder):
    options = {"moments": "int8", "average": 0.5}
    plan = small(framework, folder, precision="bf16", save_every=2, options=options)
    whole = train(plan)
    assert formats(whole)["head.weight"] == "int8"
    plan = replace(plan, checkpoint=checkpoint_of(framework, folder, 2), folder=folder / "next")
    assert_goes_on_from(train(plan), whole, 2)
    wider = train(replace(plan, options={"moments": "bf16"}))
    assert set(formats(wider).values()) == {"bf16"}
    assert_same_state(wider, whole, 0.15, ["master", "exp_avg", "exp_avg_sq"])
    with pytest.raises(farstep.Error, match=r"(?i)adam.*adagrad|adagrad.*adam"):
        train(replace(plan, optimizer=PYTORCHS["adagrad"]))


@each_framework
def test_a_checkpoint_resumes_into_other_moments_but_no_other_rule(
    framework, rank_servers, tmp_path
):
    spawn(changes_moments, 1, rank_servers, framework=framework, folder=tmp_path)


def resumes_live(folder, job):
    plan = small("trainer", folder, optimizer=PYTORCHS["adagrad"], options={"moments": "bf16"})
    whole = train(plan)
    plan.options |= {"job": job, "resume": "auto"}

    def fail(trainer_model, _):
        if len(seen) == 4:
            raise KeyboardInterrupt
        seen.append(trainer_model.training)

    def build(_):
        model = Small()
        model.head.register_forward_pre_hook(fail)
        return model

    seen = []
    with pytest.raises(KeyboardInterrupt):
        train(replace(plan, build=build))
    heir = train(plan)
    assert_goes_on_from(heir, whole, 2)
    heir.optimizer.close(delete=True)


def test_adagrads_first_sums_do_not_replace_a_live_jobs(rank_servers, tmp_path):
    spawn(resumes_live, 1, rank_servers, folder=tmp_path, job=uuid.uuid4().hex)


def takes_farsteps_own(framework, folder):
    plan = small(framework, folder, optimizer=partial(farstep.Lion, **LION, average=0.5))
    ours = train(plan)
    assert_same_state(ours, stock(plan, optimizer=lion))
    assert ours.optimizer.average == 0.5
    narrow = train(replace(plan, optimizer=partial(farstep.AdamW, moments="bf16")))
    assert set(formats(narrow).values()) == {"bf16"}
    for given, message in (
        ({"max_grad_norm": 1}, "max_grad_norm="),
        ({"gradients": "int8"}, "gradients="),
        ({"checkpoint": folder}, "checkpoint="),
        ({"moments": "bf16"}, "moments='bf16', but .* moments='int8'"),
    ):
        other = replace(plan, optimizer=partial(farstep.Lion, **given), options={"moments": "int8"})
        with pytest.raises(farstep.UsageError, match=message):
            train(other)


@each_framework
def test_farsteps_own_optimizers_are_taken(framework, rank_servers, tmp_path):
    need_package("lion_pytorch")
    spawn(takes_farsteps_own, 1, rank_servers, framework=framework, folder=tmp_path)


def follows_optim(folder):
    def named(optim, **more):
        settings = {"optim": optim, "adam_beta2": 0.9, "adam_epsilon": 1e-5, **more}
        return small("trainer", folder, arguments=settings)

    for plan in (
        named("sgd", optim_args="momentum=0.8, dampening=0.2"),
        named("adagrad", optim_args="lr_decay=0.1, eps=1e-4"),
    ):
        assert_same_state(train(plan), stock(plan))
    adamw = stock(named("adamw_torch"))
    assert_same_state(train(named("paged_adamw_32bit")), adamw)

    def grouped(params):
        groups = [{"params": params[:2]}, {"params": params[2:], "weight_decay": 0}]
        return lion(groups, lr=0.02, betas=(0.9, 0.9))

    assert_same_state(train(named("lion_32bit")), stock(named("sgd"), optimizer=grouped))

    for optim in ("adamw_8bit", "adamw_bnb_8bit", "paged_lion_8bit", "adamw_torch_8bit"):
        with logs() as said:
            ours = train(named(optim))
        library = "torchao" if "torch" in optim else "bitsandbytes"
        assert sum(f'moments="int8" in place of {library}' in line for line in said.output) == 1
        table = "int8" if library == "torchao" else "fp32"
        expected = {"table.weight": table, "head.weight": "int8", "head.bias": "fp32"}
        assert formats(ours) == expected
        assert len(ours.optimizer.param_groups) == 2
        if "adamw" in optim:
            assert_same_state(ours, adamw, 0.1)
    chosen = train(replace(named("adamw_8bit"), options={"moments": "bf16"}))
    assert set(formats(chosen).values()) == {"bf16"}
    for optim in ("ademamix_8bit", "rmsprop", "adafactor", "galore_adamw_8bit"):
        with pytest.raises(farstep.UsageError, match=f"optim='{optim}' has another formula"):
            train(named(optim))


def test_the_trainers_optim_needs_no_other_library(rank_servers, tmp_path):
    need_package("lion_pytorch")
    spawn(follows_optim, 1, rank_servers, folder=tmp_path)


def test_apexs_adam_is_left_to_the_versions_of_transformers_that_have_it():
    answer = (type("FusedAdam", (), {}), {"lr": 0.1})
    assert class_and_arguments(SimpleNamespace(optim="adamw_apex_fused"), lambda: answer) == answer


def refuses(folder):
    class Mine(torch.optim.SGD):
        pass

    for make, message in (
        (torch.optim.RMSprop, r"rmsprop\.RMSprop is not known to have one of their formulas"),
        (Mine, "Mine is not known"),
        (partial(lion, decoupled_weight_decay=True), "divide weight_decay by lr"),
    ):
        with pytest.raises(farstep.UsageError, match=message):
            train(small("accelerate", folder, optimizer=make))
    plan = small("accelerate", folder, optimizer=PYTORCHS["amsgrad"], options={"moments": "int8"})
    with pytest.raises(farstep.UsageError, match="amsgrad"):
        train(plan)
    for option in ({"moments": "int4"}, {"average": 2}):
        with pytest.raises(farstep.UsageError, match=f"{next(iter(option))}.* must be"):
            train(replace(plan, options=option))

    plan = small("trainer", folder, arguments={"optim": "sgd"}, save_every=2)
    train(plan)
    with pytest.raises(KeyError):  # Unlike Adam, SGD quotes nothing of a state that it loads.
        stock(plan, checkpoint=folder / "checkpoint-2")


def test_another_formula_is_refused(rank_servers, tmp_path):
    need_package("lion_pytorch")
    spawn(refuses, 1, rank_servers, folder=tmp_path)


def runs_out_of_memory():
    import lightning
    from loops import lightning_module, quiet, samples

    from farstep.lightning import FarstepStrategy

    def fit(optimizer, **options):
        module = lightning_module(Small(), lambda network: optimizer(network.parameters()))
        trainer = lightning.Trainer(strategy=FarstepStrategy(**options), **quiet())
        trainer.fit(module, DataLoader(samples(), 2))
        return trainer.global_step

    count = sum(param.numel() for param in Small().parameters())
    farstep._native.available_memory = lambda: 11 * count
    assert fit(PYTORCHS["momentum"]) == fit(torch.optim.AdamW, moments="int8") == 3
    for optimizer, options in ((torch.optim.AdamW, {}), (PYTORCHS["momentum"], {"average": 0.9})):
        with pytest.raises(farstep.OutOfMemoryError, match="GB for the embedded server"):
            fit(optimizer, **options)


def test_the_embedded_servers_memory_follows_the_kind():
    spawn(runs_out_of_memory, 1, [])
