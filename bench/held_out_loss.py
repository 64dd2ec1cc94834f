"""What the options that change the numbers cost in loss, when distilgpt2 is really fine-tuned.

Each run takes minutes. `python bench/held_out_loss.py VARIANT [SEED]` makes only one of them.
"""

import argparse
import runpy
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch

import farstep
from harness import Row

DEMO = runpy.run_path(str(Path(__file__).resolve().parents[1] / "examples/demo.py"))
STEPS, BATCH, LENGTH, LR = 150, 1, 101, 1e-4
HELD_OUT = 100  # Sequences. All but the first token of each are scored.
# The variants have the first, and so the same order of data and the same dropout as that run.
SEEDS = (0, 1, 2)


class Variant(NamedTuple):
    options: dict[str, Any]  # The optimizer's.
    limit: float  # In percent of the exact run's loss.


VARIANTS = {
    "int8": Variant({"gradients": "int8"}, 0.5),
    "int4": Variant({"gradients": "int4"}, 2),
}


def read_sequences(tokenizer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns those to train on, each once, and those held out, whatever the seed."""
    # Several topics share whole sections.
    paragraphs = dict.fromkeys(
        part for name in sorted(topics) for part in topics[name].split("\n\n")
    )
    # Indentation would otherwise be many of the tokens, and the easiest to predict.
    text = "\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)
    sequences = torch.tensor(tokenizer.encode(text, verbose=False)).unfold(0, LENGTH, LENGTH)
    if len(sequences) < HELD_OUT + STEPS * BATCH:
        raise RuntimeError(f"pydoc_data has only {len(sequences)} sequences")
    order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))
    return sequences[order[HELD_OUT:][: STEPS * BATCH]], sequences[order[:HELD_OUT]]


def fine_tune(options: dict[str, Any], seed: int, steps: int = STEPS) -> float:
    """Returns the held-out loss, after training as the demo does."""
    tokenizer, model = DEMO["load_model"]("distilbert/distilgpt2", "cpu", LENGTH)
    training, held_out = read_sequences(tokenizer)
    torch.manual_seed(seed)
    model.train()
    with farstep.AdamW(model.named_parameters(), LR, max_grad_norm=1.0, **options) as optimizer:
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=STEPS)
        for batch in training[torch.randperm(len(training))].split(BATCH)[:steps]:
            DEMO["compute_loss"](model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if optimizer.last_step is None or optimizer.last_step.skipped:
                raise RuntimeError("a step was skipped")
    model.eval()
    with torch.no_grad():
        losses = [DEMO["compute_loss"](model, batch) for batch in held_out.split(HELD_OUT // 20)]
    return torch.stack(losses).mean().item()


def compare(untrained: float, exact: list[float], losses: dict[str, float]) -> list[Row]:
    """`exact` is by seed, and `losses` by variant."""
    spread = 100 * (max(exact) - min(exact)) / exact[0]
    rows = []
    for name, loss in losses.items():
        options, limit = VARIANTS[name]
        excess = 100 * (loss / exact[0] - 1)
        given = ", ".join(f'{key}="{value}"' for key, value in options.items())
        detail = (
            f"{loss:.4f} against {exact[0]:.4f}, from {untrained:.4f}; "
            f"{len(exact)} seeds of the exact run spread over {spread:.2f}%"
        )
        measure = f"Held-out loss above the exact run's, {given}"
        rows.append(Row(measure, excess, "%", f"within {limit}%", abs(excess) <= limit, detail))
    return rows


def run() -> list[Row]:
    return compare(
        fine_tune({}, SEEDS[0], steps=0),
        [fine_tune({}, seed) for seed in SEEDS],
        {name: fine_tune(variant.options, SEEDS[0]) for name, variant in VARIANTS.items()},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the held-out loss of one run.")
    parser.add_argument("variant", choices=["untrained", "exact", *VARIANTS])
    parser.add_argument("seed", type=int, nargs="?", default=SEEDS[0])
    args = parser.parse_args()
    options = VARIANTS[args.variant].options if args.variant in VARIANTS else {}
    loss = fine_tune(options, args.seed, 0 if args.variant == "untrained" else STEPS)
    print(f"{args.variant}, seed {args.seed}: {loss:.4f}")


if __name__ == "__main__":
    main()
