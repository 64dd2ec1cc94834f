"""What the options that change the numbers cost in loss, when distilgpt2 is really fine-tuned.

Each run takes minutes. `python bench/held_out_loss.py VARIANT [SEED]` makes only one of them.
"""

import argparse
import runpy
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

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
    "bf16-moments": Variant({"moments": "bf16"}, 0.3),
    "int8-moments": Variant({"moments": "int8"}, 1),
}
PEER = "bitsandbytes"  # Its 8-bit AdamW is measured too, if it is installed.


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


@contextmanager
def with_farstep(model: torch.nn.Module, options: dict[str, Any]) -> Iterator[Optimizer]:
    with farstep.AdamW(model.named_parameters(), LR, max_grad_norm=1.0, **options) as optimizer:
        yield optimizer
        if optimizer.last_step and optimizer.last_step.step != STEPS:
            raise RuntimeError("a step was skipped")


@contextmanager
def with_peer(model: torch.nn.Module) -> Iterator[Optimizer]:
    """On fp32 masters of its own, so that only the moments differ from Farstep's run."""
    from bitsandbytes.optim import AdamW8bit

    pairs = [(torch.nn.Parameter(p.detach().float()), p) for p in model.parameters()]
    masters = [master for master, _ in pairs]

    def take_gradients(*_: object) -> None:
        for master, parameter in pairs:
            master.grad = None if parameter.grad is None else parameter.grad.float()
        torch.nn.utils.clip_grad_norm_(masters, 1.0)

    def give_weights(*_: object) -> None:
        for master, parameter in pairs:
            parameter.detach().copy_(master.detach())

    optimizer = AdamW8bit(masters, LR)
    optimizer.register_step_pre_hook(take_gradients)
    optimizer.register_step_post_hook(give_weights)
    yield optimizer


def fine_tune(variant: str, seed: int) -> float:
    """Returns the held-out loss, after training as the demo does."""
    tokenizer, model = DEMO["load_model"]("distilbert/distilgpt2", "cpu", LENGTH)
    training, held_out = read_sequences(tokenizer)
    torch.manual_seed(seed)
    model.train()
    options = VARIANTS[variant].options if variant in VARIANTS else {}
    steps = 0 if variant == "untrained" else STEPS
    with with_peer(model) if variant == PEER else with_farstep(model, options) as optimizer:
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=STEPS)
        for batch in training[torch.randperm(len(training))].split(BATCH)[:steps]:
            DEMO["compute_loss"](model, batch).backward()
            optimizer.step()
            model.zero_grad()
            schedule.step()
    model.eval()
    with torch.no_grad():
        losses = [DEMO["compute_loss"](model, batch) for batch in held_out.split(HELD_OUT // 20)]
    return torch.stack(losses).mean().item()


def compare(untrained: float, exact: list[float], losses: dict[str, float]) -> list[Row]:
    """`exact` is by seed, and `losses` by variant."""
    spread = 100 * (max(exact) - min(exact)) / exact[0]
    rows = []
    for name, loss in losses.items():
        options, limit = VARIANTS["int8-moments" if name == PEER else name]
        excess = 100 * (loss / exact[0] - 1)
        given = ", ".join(f'{key}="{value}"' for key, value in options.items())
        detail = (
            f"{loss:.4f} against {exact[0]:.4f}, from {untrained:.4f}; "
            f"{len(exact)} seeds of the exact run spread over {spread:.2f}%"
        )
        measure = f"Held-out loss above the exact run's, {name if name == PEER else given}"
        rows.append(Row(measure, excess, "%", f"within {limit}%", abs(excess) <= limit, detail))
    return rows


def run() -> list[Row]:
    names = [*VARIANTS, PEER] if find_spec(PEER) else list(VARIANTS)
    return compare(
        fine_tune("untrained", SEEDS[0]),
        [fine_tune("exact", seed) for seed in SEEDS],
        {name: fine_tune(name, SEEDS[0]) for name in names},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the held-out loss of one run.")
    parser.add_argument("variant", choices=["untrained", "exact", *VARIANTS, PEER])
    parser.add_argument("seed", type=int, nargs="?", default=SEEDS[0])
    args = parser.parse_args()
    loss = fine_tune(args.variant, args.seed)
    print(f"{args.variant}, seed {args.seed}: {loss:.4f}")


if __name__ == "__main__":
    main()
