"""Follow the demo while it trains, from another process, and plot its loss on the held-out text.

farstep serve --listen 127.0.0.1:7070 &
python examples/evaluator.py --servers 127.0.0.1:7070 --job demo &
python examples/demo.py --servers 127.0.0.1:7070 --job demo --publish-every 4
"""

import argparse
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import demo

import farstep

WIDTH, HEIGHT, MARGIN = 640, 360, 56


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--servers", help="HOST:PORT,... (default: $FARSTEP_SERVERS)")
    add("--job", required=True, help="the demo's --job")
    add("--plot", type=Path, default=Path("held-out.svg"), help="default: %(default)s")
    add("--patience", type=float, default=20, help="stop after so many seconds with no new step")
    trainer = demo.parse_arguments([])
    for name in ("model", "text", "device", "length", "steps"):
        default = getattr(trainer, name)
        add(f"--{name}", type=type(default), default=default, help="as the demo's")
    return parser.parse_args(argv)


def follow(reader: farstep.Reader, model: Any, last: int, patience: float) -> Iterator[int]:
    """Yields each step that it puts into the model. It skips those that it is too slow for."""
    reader.wait()
    yield (step := reader.update(model))
    # The demo deletes its job when it ends.
    with suppress(farstep.UnavailableError, farstep.JobLostError):
        while step < last:
            reader.wait(after=step, timeout=patience)
            yield (step := reader.update(model))


def plot(losses: dict[int, float]) -> str:
    """Returns an SVG image."""
    low, high, last = min(losses.values()), max(losses.values()), max(losses)
    left, right, top, bottom = MARGIN, WIDTH - MARGIN, MARGIN, HEIGHT - MARGIN
    points = [
        (
            left + (right - left) * step / (last or 1),
            top + (bottom - top) * (high - loss) / (high - low or 1),
        )
        for step, loss in losses.items()
    ]
    labels = [
        (WIDTH / 2, top / 2, "Loss on the held-out text"),
        (left / 2, top + 5, f"{high:.3f}"),
        (left / 2, bottom + 5, f"{low:.3f}"),
        (left, bottom + 24, "0"),
        (WIDTH / 2, bottom + 24, "step"),
        (right, bottom + 24, last),
    ]
    line = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}">',
            '<rect width="100%" height="100%" fill="white"/>',
            f'<path d="M{left} {top}V{bottom}H{right}" fill="none" stroke="gray"/>',
            f'<polyline points="{line}" fill="none" stroke="teal" stroke-width="2"/>',
            *(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="teal"/>' for x, y in points),
            '<g font-family="sans-serif" font-size="14" text-anchor="middle">',
            *(f'<text x="{x}" y="{y}">{text}</text>' for x, y, text in labels),
            "</g></svg>\n",
        ]
    )


def run(args: argparse.Namespace) -> None:
    text = demo.read_text(args.text)
    tokenizer, model = demo.load_model(args.model, args.device, args.length)
    _, held_out = demo.split_tokens(tokenizer.encode(text, verbose=False), args.length)
    losses: dict[int, float] = {}
    with farstep.Reader(args.servers, job=args.job, label="evaluator") as reader:
        print(f"Waiting for job {args.job}", flush=True)
        pulled = 0
        for step in follow(reader, model, args.steps, args.patience):
            loss = demo.measure_loss(model, held_out, args.length)
            size, pulled = demo.megabytes(reader.bytes_pulled - pulled), reader.bytes_pulled
            print(f"step {step:3}  held-out loss {loss:6.3f}  {size} received", flush=True)
            if not math.isfinite(loss):
                raise demo.DemoError("training diverged; lower the demo's --lr")
            losses[step] = loss
            args.plot.write_text(plot(losses))
    print(f"The plot is in {args.plot}")


def main(argv: list[str] | None = None) -> int:
    try:
        run(parse_arguments(argv))
    except (demo.DemoError, farstep.Error, OSError) as error:
        print(f"evaluator: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
