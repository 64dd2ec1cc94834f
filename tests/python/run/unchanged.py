"""A training script that knows nothing of Farstep: `unchanged.py FOLDER WAY...`.

Each way trains a small model, and the first rank writes its outcome to FOLDER/WAY.pt.
"""

import dataclasses
import importlib
import multiprocessing
import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

RANKS = int(os.environ.get("RANKS_FOR_LIGHTNING", "1"))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x, labels):
        return {"loss": (self.layers(x).squeeze(-1) - labels).square().mean()}


def samples():
    rows = torch.randn(32, 4, generator=torch.Generator().manual_seed(2))
    return [{"x": row, "labels": 3 * row.sum()} for row in rows]


def write(path, optimizer, network, **more):
    optimizer = getattr(optimizer, "optimizer", optimizer)
    moments = [(s["exp_avg"], s["exp_avg_sq"]) for s in optimizer.state_dict()["state"].values()]
    outcome = {"moments": moments, "weights": network.state_dict()}
    library = type(optimizer).__module__.partition(".")[0]
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        torch.save({"numbers": outcome, "library": library, **more}, path)


def with_trainer(path):
    import transformers

    class Doubling(transformers.Seq2SeqTrainer):
        def __init__(self, args):
            # As TRL turns the arguments that it is given into its own.
            args = dataclasses.replace(args, max_steps=4)
            transformers.Trainer.__init__(self, Network(), args, train_dataset=samples())

        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    args = transformers.Seq2SeqTrainingArguments(
        str(path.with_suffix("")),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.05,
        lr_scheduler_type="constant",
        deepspeed=os.environ.get("DEEPSPEED_CONFIG"),
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )
    trainer = Doubling(args)
    trainer.train()
    judge = transformers.Trainer(trainer.model, trainer.args, eval_dataset=samples())
    write(path, trainer.optimizer, trainer.model, loss=judge.evaluate()["eval_loss"])


def with_accelerate(path):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    network = Network()
    optimizer = torch.optim.AdamW(network.parameters(), lr=0.05)
    loader = DataLoader(samples(), 2, shuffle=True)
    model, optimizer, loader = accelerator.prepare(network, optimizer, loader)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    write(path, optimizer, network)


def with_lightning(path):
    package, _, strategy = path.stem.partition("-")
    lightning = importlib.import_module(package)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Network()

        def training_step(self, batch):
            return self.network(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.05)

        def on_train_end(self):
            gathered = self.all_gather(torch.ones(3))
            write(path, self.trainer.optimizers[0], self.network, gathered=gathered)

    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy=strategy or "auto",
        max_epochs=1,
        gradient_clip_val=0.5,
        **dict.fromkeys(off, False),
    )
    lightning.seed_everything(3)  # Only a strategy for several devices goes back to this seed.
    trainer.fit(Module(), DataLoader(samples(), 2, shuffle=True))


def with_spawned(path):
    child = multiprocessing.get_context("spawn").Process(target=with_accelerate, args=[path])
    child.start()
    child.join()


if __name__ == "__main__":
    for way in sys.argv[2:]:
        globals().get(f"with_{way}", with_lightning)(Path(sys.argv[1], f"{way}.pt"))
