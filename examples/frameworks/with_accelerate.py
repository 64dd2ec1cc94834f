"""Accelerate on its own. One line differs from a script without Farstep, and one more resumes.

    python with_accelerate.py
    torchrun --nproc-per-node 2 with_accelerate.py

With servers, Accelerator(..., job="run-7", resume="auto") goes on from where a kill left it.
"""

import torch
from corpus import BF16, load_model, load_samples
from torch.utils.data import DataLoader

from farstep.accelerate import Accelerator  # Was: from accelerate import Accelerator

accelerator = Accelerator(
    gradient_accumulation_steps=2,
    mixed_precision="bf16" if BF16 else "no",
    cpu=not torch.cuda.is_available(),
)
model = load_model()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
loader = DataLoader(load_samples(), batch_size=2, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for epoch in range(accelerator.epoch, 2):  # Was: range(2)
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            accelerator.print(f"epoch {epoch}  loss {loss.item():.3f}  norm {norm.item():.2f}")
accelerator.save_state("runs/accelerate")
accelerator.end_training()
