"""`adopt`, on a subclass of the Trainer that overrides what Farstep also does."""

import inspect
import uuid
from dataclasses import replace

import pytest
import torch
import transformers
from loops import samples, spawn, tiny_gpt

import farstep
from farstep.transformers import Trainer, TrainingArguments, adopt


class Theirs(transformers.Trainer):
    """Theirs."""

    def __init__(self, model, args, *, delta=0.5, stop_at=None, **kwargs):
        transformers.Trainer.__init__(self, model, args, train_dataset=samples(), **kwargs)
        self.delta, self.stop_at, self.calls = delta, stop_at, []

    def create_optimizer(self):
        self.calls.append("optimizer")
        self.optimizer = self.optimizer or torch.optim.AdamW(self.model.parameters(), lr=0.02)

    def training_step(self, model, inputs, num_items_in_batch=None):
        if self.state.global_step == self.stop_at:
            raise InterruptedError
        self.calls.append("step")
        self.state.tokens = torch.ones(())  # As Axolotl's does.
        loss = self.delta * self.compute_loss(model.train(), inputs)
        self.accelerator.backward(loss)
        return loss.detach()

    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        self.calls += ["load"] * (checkpoint is not None)


def test_the_class_keeps_its_name_and_signature():
    adopted = adopt(Theirs)
    assert (adopted.__name__, adopted.__doc__) == ("Theirs", "Theirs.")
    assert inspect.signature(adopted) == inspect.signature(Theirs)
    assert issubclass(adopted, Theirs)
    assert not issubclass(Theirs, Trainer)
    assert adopt(Theirs) is adopt(adopted) is adopted
    assert adopt(transformers.Trainer) is Trainer


@pytest.mark.parametrize("wrong", [transformers.TrainingArguments, "SFTTrainer"])
def test_anything_but_a_trainers_class_is_refused(wrong):
    with pytest.raises(farstep.UsageError, match=r"takes a subclass of transformers\.Trainer"):
        adopt(wrong)


def state_of(trainer):
    return [trainer.farstep.read_state(p) for p in trainer.model.parameters() if p.requires_grad]


def keeps_its_overrides(folder):
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}
    args = TrainingArguments(folder, max_steps=4, save_steps=2, **quiet)

    def make(args=args, **options):
        return adopt(Theirs)(tiny_gpt(), args, delta=0.01, **options)

    stock, whole = Theirs(tiny_gpt(), args, delta=0.01), make()
    for trainer in (stock, whole):
        torch.manual_seed(2)
        trainer.train()
    assert whole.calls == stock.calls
    trained = (p for p in stock.model.parameters() if p.requires_grad)
    for ours, param in zip(state_of(whole), trained, strict=True):
        expected = stock.optimizer.state[param]["exp_avg"]
        torch.testing.assert_close(ours["exp_avg"], expected, rtol=1e-3, atol=1e-7)

    resumed = make()
    torch.manual_seed(2)
    resumed.train(str(folder / "checkpoint-2"))
    assert resumed.calls == ["optimizer", "load", "step", "step"]
    torch.testing.assert_close(state_of(resumed), state_of(whole), rtol=0, atol=0)

    live = {"args": replace(args, output_dir=folder / "live", save_strategy="no")}
    live |= {"job": uuid.uuid4().hex, "resume": "auto"}
    stopped = make(stop_at=3, **live)
    torch.manual_seed(2)
    with pytest.raises(InterruptedError):
        stopped.train()
    stopped.farstep.close()
    resumed = make(**live)
    torch.manual_seed(2)
    resumed.train()
    assert resumed.calls.count("step") == 1
    torch.testing.assert_close(state_of(resumed), state_of(whole), rtol=0, atol=0)
    resumed.farstep.close(delete=True)

    config = {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "eps": "auto"}}}
    configured = make(replace(args, deepspeed=config, adam_epsilon=0.25, max_steps=1))
    configured.train()
    assert configured.farstep.param_groups[0]["eps"] == 0.25

    class Bypassing(Theirs):
        def create_accelerator_and_postprocess(self):
            transformers.Trainer.create_accelerator_and_postprocess(self)

    with pytest.raises(farstep.UsageError, match="Bypassing makes an accelerator of its own"):
        adopt(Bypassing)(tiny_gpt(), args).train()


def test_its_overrides_and_arguments_hold_through_training_and_resumes(rank_servers, tmp_path):
    spawn(keeps_its_overrides, 1, rank_servers, folder=tmp_path)
