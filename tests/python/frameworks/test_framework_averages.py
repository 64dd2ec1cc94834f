"""average= in each framework, and what becomes of the frameworks' own averages."""

import uuid
from copy import deepcopy
from dataclasses import replace

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint
from loops import need_package, quiet, samples, spawn, tiny_gpt, train, whole
from safetensors.torch import load_file
from small_runs import Small, small, stock
from test_framework_rules import logs
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, default_collate

import farstep
from farstep.accelerate import Accelerator
from farstep.lightning import FarstepStrategy

DECAY = 0.6


def stock_average(plan):
    """PyTorch's own, of the stock run's weights from the first on."""
    model = plan.build("")
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    average.update_parameters(model)
    with register_optimizer_step_post_hook(lambda *_: average.update_parameters(model)):
        stock(plan, build=lambda _: model, variant="")
    return average.module.eval()


def assert_holds(saved, model, **tolerance):
    expected = dict(model.named_parameters())
    tolerance = tolerance or {"rtol": 0, "atol": 1e-4}
    torch.testing.assert_close({name: saved[name] for name in expected}, expected, **tolerance)


def evaluates_and_saves(plan):
    """As docs/frameworks.md has it."""
    average, record = stock_average(plan), train(replace(plan, options={"average": DECAY}))
    driver, folder = record.driver, plan.folder / "average"
    before = {name: whole(param) for name, param in record.model.named_parameters()}
    batch = default_collate(samples()[:4])
    with driver.farstep.averaged_weights():
        if plan.framework == "trainer":
            loss = driver.evaluate()["eval_loss"]
            driver.save_model(folder)
        else:
            with torch.no_grad():
                loss = record.model(**batch).loss.item()
            driver.save_model(record.model, folder)
    assert loss == pytest.approx(average(**batch).loss.item(), rel=1e-4)
    getattr(driver, "accelerator", driver).wait_for_everyone()
    assert_holds(load_file(folder / "model.safetensors"), average)
    after = {name: whole(param) for name, param in record.model.named_parameters()}
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("framework", "variant", "ranks"),
    [("trainer", "", 1), ("trainer", "fsdp", 2), ("accelerate", "", 2)],
)
def test_the_average_is_evaluated_and_saved(framework, variant, ranks, rank_servers, tmp_path):
    plan = small(framework, tmp_path, variant=variant)
    spawn(evaluates_and_saves, ranks, rank_servers, plan=plan)


def lends_it_to_the_engine(folder):
    config = {"optimizer": {"type": "SGD", "params": {"lr": 0.5}}}
    engine = farstep.from_deepspeed_config(Small(), config, average=DECAY)
    average, batch = deepcopy(engine.module), default_collate(samples()[:4])
    for _ in range(3):
        engine.backward(engine(**batch).loss)
        engine.step()
        for own, param in zip(average.parameters(), engine.parameters(), strict=True):
            own.data.lerp_(param.detach(), 1 - DECAY)
    with engine.optimizer.averaged_weights():
        engine.save_16bit_model(folder)
    assert_holds(torch.load(folder / "pytorch_model.bin"), average)


def test_the_engine_saves_the_average(rank_servers, tmp_path):
    spawn(lends_it_to_the_engine, 1, rank_servers, folder=tmp_path)


class Normed(lightning.LightningModule):
    """It has buffers that change, and a frozen tensor."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.BatchNorm1d(8), nn.Linear(8, 1))
        self.net[0].bias.requires_grad_(False)
        self.validated = []

    def training_step(self, batch):
        return (self.net(batch).float() - batch[:, :1]).square().mean()

    def validation_step(self, batch):
        self.validated.append(self.training_step(batch).item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)


def fit(folder, options, checkpoint=None, fail_at=None, precision="32-true", **schedule):
    """`options` are Farstep's, or None for Lightning's own strategy."""

    def check(trainer, *_):
        sizes.append(sum(p.numel() for p in callback._average_model.parameters()))
        if trainer.global_step == fail_at:
            raise RuntimeError("cut off")

    sizes, callback = [], EMAWeightAveraging(decay=DECAY, **schedule)
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)
    callbacks = [callback, saver, LambdaCallback(on_train_batch_start=check)]
    settings = {"max_steps": 6, "enable_checkpointing": True, "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(
        strategy="ddp" if options is None else FarstepStrategy(**options),
        callbacks=callbacks,
        precision=precision,
        **quiet() | settings,
    )
    data, module = torch.randn(12, 4, generator=torch.Generator().manual_seed(1)), Normed()
    trainer.fit(module, DataLoader(data, 6), DataLoader(data, 12), ckpt_path=checkpoint)
    module.served = max(sizes) == 8  # The frozen one.
    return module


def assert_same_fit(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert ours.validated[-2:] == pytest.approx(theirs.validated[-2:], rel=1e-5)


def serves_lightnings_ema(folder, job):
    theirs, options = fit(folder / "stock", None), {"average": DECAY}
    ours = fit(folder, options)
    assert ours.served
    assert_same_fit(ours, theirs)
    mine, expected = (torch.load(each / "step=4.ckpt") for each in (folder, folder / "stock"))
    for key in ("state_dict", "current_model_state", "averaging_state"):
        torch.testing.assert_close(mine[key], expected[key])

    for source, served in ((folder, True), (folder / "stock", False)):
        heir = fit(folder / "next", options, source / "step=2.ckpt")
        assert heir.served == served
        assert_same_fit(heir, theirs)
    live = {**options, "job": job, "resume": "auto"}
    with pytest.raises(RuntimeError, match="cut off"):
        fit(folder / "live", live, fail_at=3)
    heir = fit(folder / "live", live)
    assert_same_fit(heir, theirs)
    heir.trainer.strategy.farstep.close(delete=True)

    mixed = fit(folder / "mixed", options, precision="bf16-mixed")
    assert mixed.net[0].weight.dtype is torch.bfloat16
    assert mixed.validated == pytest.approx(theirs.validated, rel=0.05)

    for given, schedule, reason in (
        ({}, {}, f"the strategy has no average={DECAY}"),
        (options, {"update_every_n_steps": 2}, "its schedule or its formula"),
    ):
        with logs() as said:
            own = fit(folder / reason, given, **schedule)
        assert any(reason in line and "averaged_weights()" in line for line in said.output)
        assert_same_fit(own, fit(folder / "stock" / reason, None, **schedule))


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_lightnings_ema_uses_the_servers_where_that_is_the_same(rank_servers, tmp_path):
    spawn(serves_lightnings_ema, 1, rank_servers, folder=tmp_path, job=uuid.uuid4().hex)


def averages_a_tensor_that_sits_out():
    def fit(trains, **options):
        def choose(trainer, module, *_):
            module.net[3].weight.requires_grad_(trainer.global_step in trains)

        torch.manual_seed(0)
        module, data = Normed(), DataLoader(torch.randn(36, 4), 6)
        callbacks = [EMAWeightAveraging(decay=DECAY), LambdaCallback(on_train_batch_start=choose)]
        settings = quiet() | {"max_steps": 6, "use_distributed_sampler": False}
        lightning.Trainer(callbacks=callbacks, **settings, **options).fit(module, data)
        return module.state_dict()

    for trains in ({0, 1}, {2, 5}):
        served = fit(trains, strategy=FarstepStrategy(average=DECAY))
        torch.testing.assert_close(served, fit(trains), rtol=0, atol=1e-5)


def test_lightnings_ema_is_the_same_when_a_tensor_has_no_gradient(rank_servers):
    spawn(averages_a_tensor_that_sits_out, 1, rank_servers)


def keeps_other_averages(folder):
    from trl import BEMACallback

    def bema(library):
        callback = BEMACallback(update_freq=1)
        sizes = {"max_steps": 3, "learning_rate": 1e-4, "optim": "sgd", "save_strategy": "no"}
        args = transformers.TrainingArguments(folder, use_cpu=True, bf16=True, **sizes)
        torch.manual_seed(1)
        model = transformers.GPT2LMHeadModel(tiny_gpt().config)
        library.Trainer(model, args, train_dataset=samples(), callbacks=[callback]).train()
        return callback.running_model

    theirs = bema(transformers)
    with logs() as said:
        ours = bema(farstep.transformers)
    assert any("BEMACallback" in line and "average=DECAY" in line for line in said.output)
    assert_holds(ours.state_dict(), theirs, rtol=0, atol=1e-6)

    with logs() as said:
        Accelerator(cpu=True).prepare(AveragedModel(Small()))
    assert any("AveragedModel" in line and "average=DECAY" in line for line in said.output)


def test_other_averages_stay_as_they_are_and_point_to_the_option(rank_servers, tmp_path):
    need_package("trl")
    spawn(keeps_other_averages, 1, rank_servers, folder=tmp_path)
