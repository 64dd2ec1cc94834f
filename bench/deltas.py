"""The bytes that delta pulls take while distilgpt2 is really fine-tuned in bf16."""

import runpy
from pathlib import Path

import torch

import farstep
from harness import Row
from processes import local_server

DEMO = runpy.run_path(str(Path(__file__).resolve().parents[1] / "examples/demo.py"))
BATCH, LENGTH = 2, 96
UNCOUNTED, COUNTED = 20, 10
TARGETS = {1e-6: 50, 1e-5: 8, 1e-4: 3}
# Nearly every weight then changes by more than a code can hold.
RUINOUS_RATE = 1.0


def fine_tune(address: str, lr: float, steps: int) -> tuple[list[float], float]:
    """Returns each step's bytes over the dense form's, and the share that the last one changed."""
    torch.manual_seed(0)
    tokenizer, model = DEMO["load_model"]("distilbert/distilgpt2", "cpu", LENGTH)
    tokens = torch.tensor(tokenizer.encode(DEMO["read_text"](DEMO["DEFAULT_TEXT"]), verbose=False))
    sequences, params = tokens.unfold(0, LENGTH, 1), list(model.train().parameters())
    dense, shares = sum(p.nbytes for p in params), []
    with farstep.AdamW(
        params, lr, max_grad_norm=1.0, servers=address, transport="grpc", delta=True
    ) as optimizer:
        for _ in range(steps):
            before = [p.detach().clone() for p in params]
            batch = sequences[torch.randint(len(sequences), (BATCH,))]
            DEMO["compute_loss"](model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            assert optimizer.last_step is not None
            if optimizer.last_step.skipped:
                raise RuntimeError("a step was skipped, and pulled nothing")
            shares.append(optimizer.last_step.bytes_pulled / dense)
    changed = sum(int((p != old).sum()) for p, old in zip(params, before, strict=True))
    return shares, 2 * changed / dense


def run() -> list[Row]:
    rows, most = [], 0.0
    with local_server() as server:
        for lr, target in TARGETS.items():
            shares, changed = fine_tune(server.address, lr, UNCOUNTED + COUNTED)
            ratio, most = COUNTED / sum(shares[UNCOUNTED:]), max(most, *shares)
            name = f"Dense pull against deltas, distilgpt2 at lr {lr:g}"
            detail = f"steps 21 to 30; the last changed {changed:.1%} of the weights"
            rows.append(Row(name, ratio, "x", f">= {target}x", ratio >= target, detail))
        shares, _ = fine_tune(server.address, RUINOUS_RATE, 3)
    most = max(most, *shares)
    detail = f"of every step above, and three at lr {RUINOUS_RATE:g}"
    return [*rows, Row("Largest pull against dense", most, "x", "<= 1.01x", most <= 1.01, detail)]
