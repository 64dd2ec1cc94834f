"""A DeepSpeed loop and its config. Two lines differ from a script with DeepSpeed.

python from_deepspeed.py
torchrun --nproc-per-node 2 from_deepspeed.py
"""

import os
from pathlib import Path

from corpus import BF16, load_model, load_samples
from torch.utils.data import DataLoader

import farstep  # Was: import deepspeed

config = Path(__file__).with_name("ds_config.json")
rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
loader = DataLoader(load_samples()[rank::ranks], batch_size=2)
# What the Trainer would fill in. A config without "auto" needs none of it.
auto = {"lr": 1e-4, "bf16.enabled": BF16, "warmup_num_steps": 2, "total_num_steps": len(loader)}

engine = farstep.from_deepspeed_config(load_model(), config, auto=auto)  # Was: initialize(...)[0]

for _ in range(2):
    for batch in loader:
        loss = engine(**{name: tensor.to(engine.device) for name, tensor in batch.items()}).loss
        engine.backward(loss)
        engine.step()
        if rank == 0:
            print(f"step {engine.global_steps}  loss {loss.item():.3f}")
engine.save_checkpoint("runs/deepspeed")
