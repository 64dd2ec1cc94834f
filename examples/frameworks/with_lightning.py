"""Lightning. Two lines differ from a script without Farstep.

python with_lightning.py [RANKS]
"""

import sys
from typing import Any

import lightning
import torch
from corpus import BF16, load_model, load_samples
from torch.utils.data import DataLoader

from farstep.lightning import FarstepStrategy  # Was: nothing


class LanguageModel(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = load_model()

    def training_step(self, batch: dict[str, torch.Tensor]) -> Any:
        loss = self.network(**batch).loss
        self.print(f"step {self.global_step}  loss {loss.item():.3f}")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


trainer = lightning.Trainer(
    strategy=FarstepStrategy(),  # Was: "ddp"
    devices=int(sys.argv[1]) if len(sys.argv) > 1 else 1,
    precision="bf16-mixed" if BF16 else "32-true",
    max_epochs=2,
    accumulate_grad_batches=2,
    gradient_clip_val=1.0,
    default_root_dir="runs/lightning",
    enable_progress_bar=False,
    logger=False,
)
trainer.fit(LanguageModel(), DataLoader(load_samples(), batch_size=2, shuffle=True))
