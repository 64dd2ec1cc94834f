"""The cast to 16 bits saves memory, and changes nothing that the script has chosen or relies on."""

import copy
from dataclasses import replace
from unittest.mock import patch

import accelerate
import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import EMAWeightAveraging
from loops import Plan, need_package, quiet, samples, spawn, tiny_gpt, train, whole, world
from test_life_of_a_run import CONFIG, DATA, Sum, arguments
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import devices
import farstep
import farstep.transformers
from farstep._frameworks.cast import Cast
from farstep._frameworks.run import Run
from farstep.accelerate import Accelerator
from farstep.lightning import FarstepStrategy


def dtypes(model):
    return {name: tensor.dtype for name, tensor in model.state_dict().items()}


def with_fp32_norms():
    model = tiny_gpt().bfloat16()
    model.transformer.ln_f.float()
    model.register_buffer("table", torch.ones(1))
    return model


def with_adapters():
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True)
    return get_peft_model(tiny_gpt().bfloat16(), lora)


def keeps_chosen_dtypes(folder):
    for build in (with_fp32_norms, with_adapters):
        models, losses = [build(), build()], []
        for library, model in zip((transformers, farstep.transformers), models, strict=True):
            trainer = library.Trainer(model, arguments(folder, bf16=True), train_dataset=samples())
            losses.append(trainer.train().training_loss)
        assert set(dtypes(models[0]).values()) == {torch.bfloat16, torch.float32}
        assert dtypes(models[1]) == dtypes(models[0])
        assert losses[1] == losses[0]


def test_a_model_with_several_dtypes_keeps_them(rank_servers, tmp_path):
    need_package("peft")
    spawn(keeps_chosen_dtypes, 1, rank_servers, folder=tmp_path)


def keeps_listed_modules(folder):
    class Listing(transformers.GPT2LMHeadModel):
        _keep_in_fp32_modules_strict = ("ln_", "h.*.mlp.c_fc")

    tiny_gpt().save_pretrained(folder)
    model = Listing.from_pretrained(folder)
    Accelerator(cpu=True, mixed_precision="bf16").prepare(
        model, torch.optim.AdamW(model.parameters())
    )
    assert dtypes(model) == dtypes(Listing.from_pretrained(folder, dtype=torch.bfloat16))


def test_the_modules_that_stay_fp32_are_those_of_from_pretrained(rank_servers, tmp_path):
    spawn(keeps_listed_modules, 1, rank_servers, folder=tmp_path)


class Descending(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = Sum()

    def training_step(self, batch):
        return self.network(batch)["loss"].float()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3, weight_decay=0)


def fit(strategy, module, **options):
    trainer = lightning.Trainer(strategy=strategy, precision="bf16-mixed", **quiet() | options)
    trainer.fit(module, [0] * 2, [0])
    return trainer


def averages_weights(trained_before):
    results = []
    for strategy in (lambda: "ddp", FarstepStrategy):
        module, trainers = Descending(), []
        if trained_before:
            trainers.append(fit(strategy(), module))
        fit(strategy(), module, max_steps=20, callbacks=EMAWeightAveraging(decay=0.95))
        results.append(module.network.weight.detach())
    torch.testing.assert_close(results[1], results[0])


@pytest.mark.parametrize("trained_before", [False, True])
def test_lightnings_average_does_not_stall(trained_before, rank_servers):
    spawn(averages_weights, 1, rank_servers, trained_before=trained_before)


def has_a_teacher():
    def run(library, kept=None):
        torch.manual_seed(0)
        student = nn.Linear(64, 64)
        teacher = copy.deepcopy(student).requires_grad_(False)
        model = nn.ModuleDict({"student": student, "teacher": teacher})
        model._keep_in_fp32_modules_strict = kept
        if (ranks := world()[1]) > 1:
            policy = MixedPrecisionPolicy(torch.bfloat16)
            for each in (student, teacher):
                fully_shard(each, mesh=init_device_mesh("cpu", (ranks,)), mp_policy=policy)
        accelerator = library(cpu=True, mixed_precision="bf16")
        accelerator.prepare_model(model, evaluation_mode=True)
        optimizer = accelerator.prepare(torch.optim.Adam(student.parameters(), 0.01))
        for _ in range(6):
            accelerator.backward(student(torch.ones(64, dtype=student.weight.dtype)).sum())
            optimizer.step()
            optimizer.zero_grad()
            teacher.weight.data.mul_(0.999).add_(student.weight.data, alpha=0.001)
        return whole(teacher.weight)

    with pytest.raises(farstep.FarstepWarning, match=r"strict = \['teacher'\]"):
        run(Accelerator)
    ours, theirs = run(Accelerator, ["teacher"]), run(accelerate.Accelerator)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


@pytest.mark.parametrize("ranks", [1, 2], ids=["whole", "sharded"])
def test_an_average_within_the_model_is_named_with_a_fix_that_works(ranks, rank_servers):
    spawn(has_a_teacher, ranks, rank_servers)


def trains_twice(folder, bf16):
    def run(library):
        model, trainers = Sum(2), []
        for mixed in (True, bf16):
            args = arguments(folder, bf16=mixed, learning_rate=1e-3)
            trainers.append(library.Trainer(model, args, train_dataset=DATA))
            trainers[-1].train()
            if len(trainers) == 1:
                model.weight.data[0] = 3
            accelerate.state.AcceleratorState._reset_state()
        return model.weight, trainers[-1]

    expected, _ = run(transformers)
    weight, trainer = run(farstep.transformers)
    assert weight.dtype is (torch.bfloat16 if bf16 else torch.float32)
    torch.testing.assert_close(trainer.farstep.read_state(weight)["master"], whole(expected))


@pytest.mark.parametrize(("ranks", "bf16"), [(2, True), (1, False)])
def test_a_second_training_goes_on_from_the_masters_and_edits(ranks, bf16, rank_servers, tmp_path):
    spawn(trains_twice, ranks, rank_servers, folder=tmp_path, bf16=bf16)


def trains_shards_twice():
    model, runs = Sum(3), []
    nn.init.constant_(model.weight, 1.001)
    fully_shard(model, mesh=init_device_mesh("cpu", (world()[1],)))
    for _ in range(2):
        optimizer = torch.optim.Adam(model.parameters())
        runs.append(Run("a test", model, optimizer, {}, cast=Cast(torch.bfloat16), device=None))
    assert torch.equal(optimizer.read_state(model.weight)["master"], torch.full([3], 1.001))


def test_each_rank_hands_on_the_masters_of_its_shards(rank_servers):
    spawn(trains_shards_twice, 2, rank_servers)


def trains_without_the_masters(options):
    module = Descending()
    first = fit(FarstepStrategy(**options), module)
    if not options:
        first.strategy.farstep.close()
    with pytest.raises(farstep.FarstepWarning, match=r"'network\.weight' starts from the 16 bits"):
        fit(FarstepStrategy(**options), module)


@pytest.mark.parametrize("options", [{}, {"device_memory": "8MB"}], ids=["closed", "streamed"])
def test_masters_that_cannot_be_handed_on_are_named(options, rank_servers):
    spawn(trains_without_the_masters, 1, rank_servers, options=options)


def edits_after_fitting(folder):
    module = Descending()
    trainer = fit(FarstepStrategy(), module)
    assert module.network.weight.is_cpu
    module.network.weight.data.fill_(3)
    assert trainer.strategy.farstep.read_state(module.network.weight)["master"].item() == 3
    trainer.save_checkpoint(folder / "edited.ckpt")
    resumed = Descending()
    trainer = lightning.Trainer(strategy=FarstepStrategy(), precision="bf16-mixed", **quiet())
    trainer.fit(resumed, [0] * 2, [0], ckpt_path=folder / "edited.ckpt")
    assert resumed.network.weight.item() == 3


@devices.also_on_gpu()
def test_an_edit_after_fit_reaches_the_checkpoints_masters(rank_servers, tmp_path):
    spawn(edits_after_fitting, 1, rank_servers, folder=tmp_path)


class Router(nn.Linear):
    """Computes in its own dtype, whatever autocast says."""

    def forward(self, hidden):
        with torch.autocast("cpu", enabled=False):
            return super().forward(hidden.to(self.weight.dtype))


def keeps_the_dtypes_of_shards(how):
    def run(library):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), Router(4, 4))
        if how == "mixed":
            model[0].bfloat16()
        model._keep_in_fp32_modules_strict = ["1.bias"] if how == "listed" else None
        mesh = init_device_mesh("cpu", (world()[1],))
        policy = MixedPrecisionPolicy(torch.float32 if how == "policy" else None)
        fully_shard(model[1], mesh=mesh, mp_policy=policy)
        fully_shard(model, mesh=mesh)
        accelerator = library(cpu=True, mixed_precision="bf16")
        model = accelerator.prepare_model(model, evaluation_mode=True)
        optimizer = accelerator.prepare(torch.optim.AdamW(model.parameters()))
        output = model(torch.ones(1, 4))
        accelerator.backward(output.sum())
        optimizer.step()
        return output, whole(model[1].weight)

    torch.testing.assert_close(run(Accelerator), run(accelerate.Accelerator))


@pytest.mark.parametrize("how", ["mixed", "listed", "policy"])
def test_a_group_of_shards_that_is_to_compute_in_fp32_does(how, rank_servers):
    spawn(keeps_the_dtypes_of_shards, 2, rank_servers, how=how)


def shards_a_listed_tensor():
    model = Sum(2)
    model._keep_in_fp32_modules_strict = ["weight"]
    config = CONFIG | {"train_batch_size": 2, "bf16": {"enabled": True}}
    with pytest.raises(farstep.FarstepWarning, match="asks to keep tensor 'weight' in fp32"):
        farstep.from_deepspeed_config(model, config | {"zero_optimization": {"stage": 3}})


def test_the_engine_names_a_listed_tensor_that_stage_3_casts(rank_servers):
    spawn(shards_a_listed_tensor, 2, rank_servers)


def resumes_a_job_that_was_cast(plan):
    def wholly_cast(_):
        return with_adapters().bfloat16()

    plan = replace(plan, precision="bf16", build=wholly_cast, steps=4)
    expected = train(plan).state()
    plan = replace(plan, options={**plan.options, "job": plan.folder.name, "resume": "auto"})
    with patch.object(Run, "step", stopping_after(2)), pytest.raises(InterruptedError):
        train(plan)
    with pytest.warns(farstep.FarstepWarning, match="so the whole model is cast"):
        resumed = train(replace(plan, build=lambda _: with_adapters()))
    torch.testing.assert_close(resumed.state(), expected, rtol=0, atol=0)
    resumed.optimizer.close(delete=True)


def stopping_after(last, step=Run.step):
    def stopping(run, number, position):
        step(run, number, position)
        if number == last:
            run.close()
            raise InterruptedError

    return stopping


@pytest.mark.parametrize(
    ("framework", "ranks", "options"),
    [("trainer", 2, {}), ("accelerate", 1, {"device_memory": "8MB"}), ("lightning", 1, {})],
)
def test_a_live_job_of_a_model_that_is_no_longer_cast_goes_on(
    framework, ranks, options, rank_servers, tmp_path
):
    need_package("peft")
    plan = Plan(framework, tmp_path, options=options)
    spawn(resumes_a_job_that_was_cast, ranks, rank_servers, plan=plan)
