"""One training after another, and what may be done with a run that has ended."""

import uuid
from types import SimpleNamespace
from unittest.mock import patch

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.tuner import Tuner
from loops import quiet, spawn, world
from torch import nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import HPSearchBackend

import farstep
import farstep.accelerate
import farstep.transformers
from farstep.lightning import FarstepStrategy

DATA = [{"x": torch.ones(1)}] * 8
CONFIG = {
    "train_batch_size": 1,
    "gradient_clipping": 0,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.1}},
}


class Sum(nn.Module):
    """Each step of Adam lowers its weights by the learning rate."""

    def __init__(self, size=1):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.register_buffer("unused", torch.ones(1))

    def forward(self, x):
        return {"loss": self.weight.sum()}


def arguments(folder, **more):
    silent = {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "save_strategy": "no"}
    rate = {"learning_rate": 0.1, "lr_scheduler_type": "constant", "max_steps": 1}
    return transformers.TrainingArguments(folder, **silent | rate | more)


def trains_in_two_stages(folder):
    results = []
    for library in (transformers, farstep.transformers):
        model = Sum()
        trainers = [library.Trainer(model, arguments(folder), train_dataset=DATA) for _ in range(2)]
        for trainer in trainers:
            trainer.train()
        results.append(model.weight.item())
    assert results[1] == pytest.approx(results[0])
    with pytest.raises(farstep.UsageError, match="closed"):
        trainers[0].farstep.step()
    assert trainers[1].farstep.read_state(model.weight)["step"] == 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_second_trainer_takes_the_model_from_the_first(ranks, rank_servers, tmp_path):
    spawn(trains_in_two_stages, ranks, rank_servers, folder=tmp_path)


def uses_the_model_after_closing(folder):
    model = Sum()
    trainer = farstep.transformers.Trainer(model, arguments(folder), train_dataset=DATA)
    trainer.train()
    trainer.farstep.close(delete=True)
    assert not model._forward_pre_hooks
    assert not model._forward_hooks
    trainer.save_model(folder)
    if world()[0] == 0:  # No hook waits for the other rank.
        model(None)["loss"].backward()
        assert type(model.weight.grad) is torch.Tensor
        assert (folder / "model.safetensors").is_file()


def test_closing_takes_the_hooks_away_and_the_model_can_be_saved(rank_servers, tmp_path):
    spawn(uses_the_model_after_closing, 2, rank_servers, folder=tmp_path)


def runs_trials(folder, job):
    trainer = farstep.transformers.Trainer(
        model_init=lambda: Sum(2 << 20), args=arguments(folder), train_dataset=DATA, job=job
    )
    for _ in range(3):
        trainer.train()
        assert trainer.model.weight[0].item() == pytest.approx(0.9, rel=1e-4)


@pytest.mark.parametrize("job", [None, uuid.uuid4().hex], ids=["unnamed", "named"])
def test_each_trial_frees_the_one_before(job, start_server, tmp_path):
    server = start_server(memory="56MB")  # Room for one.
    spawn(runs_trials, 1, [server.address], folder=tmp_path, job=job)


def search(trainer, *trials):
    """What `hyperparameter_search` does with Optuna, which need not be installed."""
    trainer.hp_search_backend, results = HPSearchBackend.OPTUNA, []
    trainer.hp_space = lambda trial: trial.params
    for number, params in enumerate(trials):
        with patch("transformers.integrations.hp_params", vars):
            trainer.train(None, trial=SimpleNamespace(params=params, number=number))
        results.append(next(trainer.model.parameters()).flatten()[0].item())
        trainer.model_wrapped = trainer.model = None
        trainer.accelerator.clear()
    return results


def searches(folder, job):
    def make(library, **options):
        settings = {"args": arguments(folder), "train_dataset": DATA, **options}
        return library.Trainer(model_init=lambda _: Sum(), **settings)

    trials = {"learning_rate": 0.1}, {"learning_rate": 0.3}
    trainer = make(farstep.transformers, job=job, resume="auto")
    assert search(trainer, *trials) == pytest.approx(search(make(transformers), *trials))
    trainer.farstep.close()
    with pytest.raises(farstep.UsageError, match="by another trial"):
        search(make(farstep.transformers, job=job, resume="auto"), *trials)


def test_a_search_gives_each_trial_the_jobs_name(rank_servers, tmp_path):
    spawn(searches, 1, rank_servers, folder=tmp_path, job=uuid.uuid4().hex)


class Cramped(Sum):
    """Runs out of memory in the backward pass of a large batch, once a gradient has left."""

    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.ones(1))

    def forward(self, x):
        def fail(_):
            if len(x) > 6:
                raise RuntimeError("CUDA out of memory.")

        hidden = self.first * len(x)
        hidden.register_hook(fail)
        return {"loss": (hidden + self.weight * len(x)).sum()}


def finds_the_batch_size(folder, job):
    args = arguments(folder, auto_find_batch_size=True, max_grad_norm=0)
    theirs = transformers.Trainer(Cramped(), args, train_dataset=DATA)
    theirs.train()
    ours = farstep.transformers.Trainer(Cramped(), args, train_dataset=DATA, job=job)
    ours.train()
    for mine, expected in zip(ours.model.parameters(), theirs.model.parameters(), strict=True):
        moment = theirs.optimizer.state[expected]["exp_avg"]
        torch.testing.assert_close(ours.farstep.read_state(mine)["exp_avg"], moment)
    ours.farstep.close(delete=True)


def test_a_batch_that_was_too_large_leaves_no_gradient(rank_servers, tmp_path):
    spawn(finds_the_batch_size, 1, rank_servers, folder=tmp_path, job=uuid.uuid4().hex)


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.network, self.lr = nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 1)), 1e-3

    def training_step(self, batch):
        return (self.network(batch) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)


def finds_a_rate(folder, options, as_callback):
    def run(strategy):
        model = Regression()
        loader = DataLoader(torch.randn(32, 4), 4, shuffle=True)
        callbacks = [LearningRateFinder(1e-4, 0.1, 20)] if as_callback else []
        trainer = lightning.Trainer(
            strategy=strategy, default_root_dir=folder, callbacks=callbacks, **quiet()
        )
        if not as_callback:
            Tuner(trainer).lr_find(model, loader, min_lr=1e-4, max_lr=0.1, num_training=20)
        trainer.fit(model, loader)
        return model.lr, model.state_dict()

    strategy = FarstepStrategy(**options)
    torch.testing.assert_close(run(strategy), run("ddp"))
    assert strategy.farstep.last_step.step == 3
    strategy.farstep.close()
    with pytest.raises(farstep.UsageError, match="skip the finder when resuming"):
        run(FarstepStrategy(job=options["job"], resume=True))


@pytest.mark.parametrize(
    ("resume", "as_callback"), [(False, False), ("auto", False), (False, True)]
)
def test_the_rate_finder_leaves_a_named_job_as_new(resume, as_callback, rank_servers, tmp_path):
    options = {"job": uuid.uuid4().hex, "resume": resume}
    spawn(finds_a_rate, 1, rank_servers, folder=tmp_path, options=options, as_callback=as_callback)


def resumes_from_the_model_alone(folder):
    results = []
    for library in (transformers, farstep.transformers):
        saving = {"save_strategy": "steps", "save_steps": 1, "save_only_model": True}
        for steps, checkpoint in ((2, None), (3, True)):
            args = arguments(folder / library.__name__, max_steps=steps, **saving)
            trainer = library.Trainer(Sum(), args, train_dataset=DATA)
            trainer.train(checkpoint)
        results.append((trainer.state.global_step, trainer.model.weight.item()))
    assert results[1] == pytest.approx(results[0])


def test_save_only_model_resumes_with_fresh_state(rank_servers, tmp_path):
    spawn(resumes_from_the_model_alone, 1, rank_servers, folder=tmp_path)


def loads_the_weights_alone(folder):
    def make(lr):
        params = {"lr": lr, "weight_decay": 0}
        config = CONFIG | {"optimizer": {"type": "AdamW", "params": params}}
        return farstep.from_deepspeed_config(Sum(), config)

    def step(engine):
        engine.backward(engine(None)["loss"])
        engine.step()

    first = make(0.1)
    step(first)
    first.save_checkpoint(folder)
    for options, steps in (({"load_optimizer_states": False}, 1), ({"load_module_only": True}, 0)):
        engine = make(0.01)
        engine.load_checkpoint(folder, **options)
        assert (engine.global_steps, engine.skipped_steps) == (steps, 0)
        step(engine)
        state = engine.optimizer.read_state(engine.module.weight)
        found = state["step"], state["master"].item(), state["exp_avg"].item()
        assert found == pytest.approx((1, 0.89, 0.1))
        with pytest.raises(farstep.UsageError, match="only before the first step"):
            engine.load_checkpoint(folder, **options)
        engine.save_checkpoint(folder / "next")
        make(0.01).load_checkpoint(folder / "next")


def test_the_engine_loads_weights_without_the_optimizers_state(rank_servers, tmp_path):
    spawn(loads_the_weights_alone, 1, rank_servers, folder=tmp_path)


def trains_a_gan():
    config = CONFIG | {"train_batch_size": 2, "gradient_accumulation_steps": 2}
    config["zero_optimization"] = {"stage": 2}

    def run(freezing):
        generator, critic = (farstep.from_deepspeed_config(nn.Linear(1, 1), config) for _ in "gc")
        for _ in range(2):
            critic.module.requires_grad_(True).zero_grad()
            fake = generator(torch.ones(1))
            critic.backward(3 * critic(fake.detach()).sum())
            critic.step()
            critic.module.requires_grad_(not freezing)
            generator.backward(-critic(fake).sum())
            generator.step()
        return critic.optimizer.read_state(critic.module.bias)["exp_avg"].item()

    with pytest.raises(farstep.UsageError, match=r"requires_grad_\(False\)"):
        run(freezing=False)
    assert run(freezing=True) == pytest.approx(0.3)


def test_a_pass_through_another_engine_amid_its_accumulation_is_refused(rank_servers):
    spawn(trains_a_gan, 1, rank_servers)


def compiles_the_engine():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    engine = farstep.from_deepspeed_config(Sum(), CONFIG)
    engine.compile(backend=backend, compile_kwargs={"dynamic": False})
    for _ in range(3):  # A warning that the overlap is lost would be an error here.
        engine.backward(engine(None)["loss"])
        engine.step()
    assert graphs
    assert engine.module.weight.item() == pytest.approx(0.7)
    with pytest.raises(farstep.UsageError, match="these are streamed"):
        farstep.from_deepspeed_config(Sum(), CONFIG, device_memory="8MB").compile()


def test_the_engines_compile_takes_deepspeeds_arguments_and_keeps_the_overlap(rank_servers):
    spawn(compiles_the_engine, 1, rank_servers)


def compiles_by_the_switch():
    accelerator = farstep.accelerate.Accelerator(cpu=True, dynamo_backend="eager")
    inner = Sum()
    model, optimizer = accelerator.prepare(inner, torch.optim.Adam(inner.parameters(), 0.1))
    for _ in range(3):  # A warning that the overlap is lost would be an error here.
        accelerator.backward(model(None)["loss"])
        optimizer.step()
        optimizer.zero_grad()
    assert model is not inner
    assert inner.weight.item() == pytest.approx(0.7)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_frameworks_compile_switch_keeps_the_overlap(ranks, rank_servers):
    spawn(compiles_by_the_switch, ranks, rank_servers)
