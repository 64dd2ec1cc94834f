"""The strategy under the Trainer of `pytorch_lightning`, with or without `lightning` beside it."""

import pickle
import uuid

import pytest
import torch
from loops import need_package, quiet, samples, spawn, tiny_gpt
from torch.utils.data import DataLoader

import farstep


def fit(strategy, ranks, checkpoint=None, **options):
    import pytorch_lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = tiny_gpt()

        def training_step(self, batch):
            return self.network(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=0.02)

    settings = {"max_steps": 4, "gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
    trainer = pl.Trainer(strategy=strategy, devices=ranks, **quiet() | settings | options)
    trainer.fit(Module(), DataLoader(samples(), 2), ckpt_path=checkpoint)
    return trainer


def state_of(trainer):
    optimizer = trainer.strategy.farstep
    return [optimizer.read_state(param) for param in optimizer.param_groups[0]["params"]]


def trains_and_resumes(folder, size):
    import pytorch_lightning as pl

    from farstep.lightning import FarstepStrategy

    class Mine(FarstepStrategy):
        def on_train_end(self):
            super().on_train_end()
            self.ended = True

    stock, whole = fit("ddp", size), fit(Mine(), size)
    assert whole.strategy.ended
    assert isinstance(whole.strategy, pl.strategies.DDPStrategy)
    for ours, theirs in zip(state_of(whole), stock.optimizers[0].state.values(), strict=True):
        for key in ("exp_avg", "exp_avg_sq"):
            close = {"rtol": 1e-3, "atol": 2e-3 * theirs[key].abs().max().item()}
            torch.testing.assert_close(ours[key], theirs[key], **close)

    job = {"job": folder.name, "resume": "auto"}
    saver = pl.callbacks.ModelCheckpoint(folder, "half", every_n_train_steps=2)
    half = fit(
        FarstepStrategy(**job), size, max_steps=2, enable_checkpointing=True, callbacks=saver
    )
    half.strategy.farstep.close()
    for checkpoint in (None, folder / "half.ckpt"):
        resumed = fit(FarstepStrategy(**job), size, checkpoint)
        torch.testing.assert_close(state_of(resumed), state_of(whole), rtol=1e-4, atol=1e-6)
        resumed.strategy.farstep.close(delete=True)

    averaged = fit(Mine(), size, precision="bf16-mixed", callbacks=pl.callbacks.WeightAveraging())
    assert {param.dtype for param in averaged.lightning_module.parameters()} == {torch.float32}

    # As for start_method="spawn".
    unused = pl.Trainer(strategy=FarstepStrategy(), **quiet()).strategy
    assert type(pickle.loads(pickle.dumps(unused))) is type(unused)

    pl.__version__ = "2.2.5"
    from farstep._compat.lightning_packages import FIRST, fitted

    if FIRST == "lightning":
        fitted.cache_clear()
        with pytest.raises(farstep.UsageError, match=r"not work with PyTorch Lightning 2\.2\.5"):
            fit(FarstepStrategy(), size)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_strategy_trains_and_resumes_as_ddp_does(ranks, rank_servers, tmp_path):
    need_package("pytorch_lightning")
    spawn(trains_and_resumes, ranks, rank_servers, folder=tmp_path / uuid.uuid4().hex, size=ranks)
