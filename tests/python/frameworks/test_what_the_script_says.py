"""What a script asks of a framework takes effect under Farstep, or is refused with the fix."""

import copy
import uuid
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import accelerate
import lightning
import pytest
import torch
import transformers
from loops import FRAMEWORKS, Plan, quiet, samples, spawn, tiny_gpt, train
from test_life_of_a_run import DATA, Sum, arguments, search
from test_training import assert_same_run

import farstep
import farstep.transformers
from farstep.accelerate import Accelerator
from farstep.lightning import FarstepStrategy


@dataclass
class OtherArguments(transformers.TrainingArguments):
    """As TRL's configs, which change some defaults and add fields."""

    learning_rate: float = field(default=1e-6, metadata={"help": "Lower."})
    remove_unused_columns: "bool | None" = False
    beta: float = 0.1


def keeps_defaults(folder):
    @dataclass
    class Mine(farstep.transformers.TrainingArguments, OtherArguments):
        remove_unused_columns: bool = True

    (parsed,) = transformers.HfArgumentParser(Mine).parse_args_into_dataclasses(["--use_cpu"])
    for args in (parsed, Mine(folder, use_cpu=True)):
        assert (args.learning_rate, args.beta, args.remove_unused_columns) == (1e-6, 0.1, True)
    assert Mine(folder, use_cpu=True, learning_rate=3.0).learning_rate == 3

    class Undecorated(farstep.transformers.TrainingArguments, OtherArguments):
        pass

    with pytest.raises(farstep.UsageError, match="put @dataclass above"):
        Undecorated(folder, use_cpu=True)


def test_the_arguments_keep_another_subclasss_defaults(rank_servers, tmp_path):
    spawn(keeps_defaults, 1, rank_servers, folder=tmp_path)


def has_no_names_of_its_own(folder):
    names = []
    for library in (transformers, farstep.transformers):
        trainer = library.Trainer(Sum(), arguments(folder), train_dataset=DATA)
        trainer.train()
        names.append(set(dir(trainer)))
    reserved = ("_TrainerBase__", "_farstep_")
    assert {name for name in names[1] - names[0] if not name.startswith(reserved)} == {"farstep"}


def test_the_trainer_has_no_name_that_another_subclass_could_use(rank_servers, tmp_path):
    spawn(has_no_names_of_its_own, 1, rank_servers, folder=tmp_path)


def compares_with_a_reference(folder):
    gaps = []

    class Comparing(farstep.transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            with torch.no_grad():
                gaps.append(
                    (model.eval()(**inputs).logits - reference(**inputs).logits).abs().max()
                )
            return model.train()(**inputs).loss

    args = arguments(folder, bf16=True)
    trainer = Comparing(model_init=lambda _: tiny_gpt(), args=args, train_dataset=samples())
    reference = trainer.accelerator.prepare_model(tiny_gpt().eval(), evaluation_mode=True)
    trainer.train()
    trainer.train()
    search(trainer, {"learning_rate": 0.01})
    assert gaps == [0, 0, 0]
    torch.testing.assert_close(reference.state_dict(), tiny_gpt().state_dict(), rtol=0, atol=0)


def test_a_reference_model_equals_the_trained_one_at_first_and_keeps_its_weights(
    rank_servers, tmp_path
):
    spawn(compares_with_a_reference, 1, rank_servers, folder=tmp_path)


def adds_a_group():
    accelerator, model = Accelerator(cpu=True), torch.nn.ModuleList([Sum(), Sum()])
    given = torch.optim.Adam(model[0].parameters(), 0.1, maximize=True)
    model, optimizer = accelerator.prepare(model, given)
    optimizer.add_param_group({"params": model[1].parameters()})
    accelerator.backward(sum(each(None)["loss"] for each in model))
    optimizer.step()
    assert [each.weight.item() for each in model] == pytest.approx([1.1, 1.1])


def test_a_group_added_later_has_the_optimizers_defaults(rank_servers):
    spawn(adds_a_group, 1, rank_servers)


def keeps_each_groups_options(folder):
    def run(library, resumed):
        accelerator, model = library(cpu=True), torch.nn.ModuleList([Sum(), Sum()])
        own = {"decoupled_weight_decay": False, "plan": {"decay": (1, 2)}, "limit": 3}
        groups = [{"params": model[0].parameters(), **own}]
        given = torch.optim.Adam(groups, 0.1, weight_decay=0.5, decoupled_weight_decay=True)
        model, optimizer = accelerator.prepare(model, given)
        optimizer.add_param_group({"params": model[1].parameters(), "maximize": not resumed})
        if resumed:
            accelerator.load_state(folder / library.__module__)
        else:
            optimizer.param_groups[0].update(plan={"decay": (3, 4, 5)}, limit=None)
        optimizer.load_state_dict(optimizer.state_dict())
        accelerator.backward(sum(each(None)["loss"] for each in model))
        optimizer.step()
        accelerator.save_state(folder / library.__module__)
        options = [{k: v for k, v in g.items() if "param" not in k} for g in optimizer.param_groups]
        for group in options:
            group.pop("capturable", None)
        return options, [each.weight.item() for each in model]

    for resumed in (False, True):
        theirs, ours = (run(each, resumed) for each in (accelerate.Accelerator, Accelerator))
        assert ours[0] == theirs[0]
        assert ours[1] == pytest.approx(theirs[1])


def test_each_groups_options_outlast_loads(rank_servers, tmp_path):
    spawn(keeps_each_groups_options, 1, rank_servers, folder=tmp_path)


def resumes_without_a_group(job):
    def run(groups):
        accelerator = Accelerator(cpu=True, job=job, resume="auto")
        model = torch.nn.ModuleList([Sum(), Sum()])
        model, optimizer = accelerator.prepare(model, torch.optim.Adam(model[0].parameters()))
        if groups == 2:
            optimizer.add_param_group({"params": model[1].parameters()})
        with accelerator.farstep:
            for _ in range(accelerator.completed_steps, 1):
                accelerator.backward(sum(each(None)["loss"] for each in model))
                optimizer.step()

    run(groups=2)
    with pytest.raises(farstep.UsageError, match="had 2 parameter groups"):
        run(groups=1)


def test_a_live_resume_that_lacks_a_group_is_refused(rank_servers):
    spawn(resumes_without_a_group, 1, rank_servers, job=uuid.uuid4().hex)


def clips_each_micro_batch():
    accelerator, model = Accelerator(cpu=True), Sum()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    accelerator.backward(model(None)["loss"])
    accelerator.clip_grad_norm_(model.parameters(), 0.5)
    with pytest.raises(farstep.UsageError, match="sync_gradients"):
        accelerator.backward(model(None)["loss"])

    optimizer.zero_grad()  # The clipping goes with the gradients.
    accelerator.backward(model(None)["loss"])
    for limit in (0.75, 2):
        accelerator.clip_grad_norm_(model.parameters(), limit)
    optimizer.step()
    moment = accelerator.farstep.read_state(model.weight)["exp_avg"]
    assert moment.item() == pytest.approx(0.075, rel=1e-5)


def test_clipping_amid_an_accumulation_is_refused(rank_servers):
    spawn(clips_each_micro_batch, 1, rank_servers)


class TwoPhases(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = Sum()

    def training_step(self, batch):
        return self.network(batch)["loss"]

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.strategy.setup_optimizers(self.trainer)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def replaces_the_optimizer():
    with pytest.raises(farstep.UsageError, match=r"replaced while Lightning.*add_param_group"):
        lightning.Trainer(strategy=FarstepStrategy(), **quiet()).fit(TwoPhases(), [0])
    config = {"train_batch_size": 1, "optimizer": {"type": "AdamW", "params": {"lr": 0.1}}}
    engine = farstep.from_deepspeed_config(Sum(), config)
    loss, engine.optimizer = engine(None)["loss"], torch.optim.AdamW(engine.parameters())
    with pytest.raises(farstep.UsageError, match="replaced while Engine"):
        engine.backward(loss)


def test_an_optimizer_replaced_amid_training_is_refused(rank_servers):
    spawn(replaces_the_optimizer, 1, rank_servers)


def replaces_the_trainers_optimizer(folder):
    def run(replacement):
        class Replacing(transformers.TrainerCallback):
            def on_step_end(self, *_, **__):
                trainer.optimizer = replacement(trainer)

        options = {"train_dataset": DATA, "callbacks": [Replacing()], "overlap": False}
        trainer = farstep.transformers.Trainer(Sum(), arguments(folder, max_steps=2), **options)
        trainer.train()
        return trainer.model.weight.item()

    def wrapped(trainer):
        inner = trainer.optimizer
        return SimpleNamespace(step=inner.step, param_groups=inner.param_groups)

    def swapped_within(trainer):
        trainer.optimizer.optimizer = fresh(trainer)
        return trainer.optimizer

    def fresh(trainer):
        return torch.optim.AdamW(trainer.model.parameters())

    assert run(wrapped) == pytest.approx(0.8)
    for replacement in (fresh, swapped_within):
        with pytest.raises(farstep.UsageError, match="replaced while the Trainer"):
            run(replacement)

    accelerator, model = Accelerator(cpu=True), Sum()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    optimizer.optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(farstep.UsageError, match="replaced while Accelerate"):
        optimizer.step()


def test_the_trainer_and_accelerate_refuse_a_replaced_optimizer_too(rank_servers, tmp_path):
    spawn(replaces_the_trainers_optimizer, 1, rank_servers, folder=tmp_path)


def leaves_the_bias_uncorrected():
    class FusedAdam(torch.optim.Adam):
        """DeepSpeed's is known by its name."""

    model = Sum()
    optimizer = FusedAdam([{"params": model.parameters(), "bias_correction": False}])
    with pytest.raises(farstep.UsageError, match="remove bias_correction"):
        Accelerator(cpu=True).prepare(model, optimizer)
    config = {"optimizer": {"type": "Adam", "params": {"lr": 0.1, "bias_correction": False}}}
    with pytest.raises(farstep.UsageError, match="always corrects its bias"):
        farstep.from_deepspeed_config(model, config)


def test_adam_without_bias_correction_is_refused(rank_servers):
    spawn(leaves_the_bias_uncorrected, 1, rank_servers)


def reads_gradients(plan):
    seen = []

    def build(variant):
        model = tiny_gpt(variant)
        weight = model.lm_head.weight
        model.register_forward_pre_hook(lambda *_: seen.append(copy.deepcopy(weight.grad)))
        return model

    ours = train(replace(plan, build=build, options={"overlap": False}))
    assert any(gradient is not None and gradient.norm() > 0 for gradient in seen)
    assert_same_run(ours, train(replace(plan, kind="torch")))
    with pytest.raises(farstep.UsageError, match="delay_after= needs the overlap"):
        train(replace(plan, options={"overlap": False, "delay_after": 1}))


@pytest.mark.parametrize(("framework", "ranks"), [*zip(FRAMEWORKS, (2, 1, 2), strict=True)])
def test_without_overlap_gradients_can_be_read(framework, ranks, rank_servers, tmp_path):
    spawn(reads_gradients, ranks, rank_servers, plan=Plan(framework, tmp_path))
