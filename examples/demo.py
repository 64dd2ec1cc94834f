"""Fine-tune a language model in bf16 with its optimizer state in two Farstep servers."""

import argparse
import json
import math
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

import farstep

DEFAULT_TEXT = Path(__file__).parent / "data" / "lighthouse.txt"
HELD_OUT_SHARE = 0.15
# Bounds the time that measuring takes on a long text.
MEASURED_TOKENS = 1024


class DemoError(Exception):
    """A problem that the user can fix, so it is shown without a traceback."""


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="name or folder (default: %(default)s)")
    add("--text", type=Path, default=DEFAULT_TEXT, help="UTF-8 file (default: a lighthouse log)")
    add("--servers", help="HOST:PORT,... of running servers (default: start two here)")
    add("--job", help="a name, under which readers find the job while it trains")
    add("--publish-every", type=int, metavar="STEPS", help="for readers; needs --job")
    add("--device", default="cpu", help="such as cuda:0 (default: %(default)s)")
    add("--steps", type=int, default=40, help="default: %(default)s")
    add("--lr", type=float, default=1e-4, help="peak learning rate (default: %(default)s)")
    add("--batch", type=int, default=2, help="sequences per step (default: %(default)s)")
    add("--length", type=int, default=96, help="tokens per sequence (default: %(default)s)")
    add("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args(argv)
    for name, least in (("steps", 1), ("batch", 1), ("length", 2)):
        if getattr(args, name) < least:
            parser.error(f"--{name} must be at least {least}")
    if not 0 < args.lr < math.inf:
        parser.error("--lr must be a positive number")
    if args.publish_every is not None and (args.publish_every < 1 or not args.job):
        parser.error("--publish-every must be at least 1, and needs --job")
    return args


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DemoError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise DemoError(f"{path} is not UTF-8 (at byte {error.start}); convert it") from error
    # UTF-16 without a byte order mark decodes as UTF-8, into nonsense.
    if "\0" in text:
        raise DemoError(f"{path} is not UTF-8 text (it holds zero bytes); convert it")
    return text


def split_tokens(tokens: list[int], length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the tokens to train on and those held out, each at least one sequence long."""
    if len(tokens) < 2 * length:
        raise DemoError(
            f"the text is too short: it has {len(tokens)} tokens, and training and testing need "
            f"{2 * length}; give a longer text or a smaller --length"
        )
    cut = len(tokens) - max(length, int(HELD_OUT_SHARE * len(tokens)))
    return torch.tensor(tokens[:cut]), torch.tensor(tokens[cut:])


def load_model(name: str, device: str, length: int) -> tuple[Any, Any]:
    """Returns the tokenizer and the bf16 model."""
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise DemoError(f"cannot use --device {device}: {str(error).splitlines()[0]}") from error
    try:
        # On a GPU, Transformers would otherwise download compiled kernels and run them.
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.bfloat16, use_kernels=False
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError, SafetensorError) as error:
        raise DemoError(f"cannot load the model {name}: {error}") from error
    if not tokenizer.encode("words", add_special_tokens=False):
        raise DemoError(f"{name} has no tokenizer; save one there with its save_pretrained()")
    context = getattr(model.config, "max_position_embeddings", length)
    if length > context:
        raise DemoError(f"--length {length} is more than the {context} tokens that {name} takes")
    return tokenizer, model.to(device)


@contextmanager
def local_server() -> Iterator[str]:
    """Runs a server on a free port and yields its address."""
    # The kernel stops the server if this process is killed. Its own session keeps Ctrl-C from
    # reaching it before the optimizer has closed.
    command = ["setpriv", "--pdeathsig", "TERM", "farstep", "serve", "--listen", "127.0.0.1:0"]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, start_new_session=True
        ) as process,
    ):
        try:
            assert process.stdout is not None
            line = process.stdout.readline()
            if not line.startswith("listening on "):
                log.seek(0)
                raise DemoError(f"a server did not start:\n{log.read()}")
            yield line.split()[-1]
        finally:
            process.terminate()


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def compute_logits(model: Any, tokens: torch.Tensor, **options: Any) -> Any:
    weights = dict(model.named_parameters())
    if model.device.type == "cpu":
        # Most CPUs multiply bf16 matrices several times slower than fp32 ones. Only the
        # arithmetic is widened: the weights and their gradients stay bf16.
        weights = {name: weight.float() for name, weight in weights.items()}
    options["use_cache"] = False
    return torch.func.functional_call(model, weights, (tokens,), options).logits


def compute_loss(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    tokens = tokens.to(model.device)
    logits = compute_logits(model, tokens)
    return torch.nn.functional.cross_entropy(
        logits[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten()
    )


@torch.no_grad()
def measure_loss(model: Any, tokens: torch.Tensor, length: int) -> float:
    model.eval()
    sequences = tokens[: max(length, MEASURED_TOKENS)].unfold(0, length, length)
    return sum(compute_loss(model, row[None]).item() for row in sequences) / len(sequences)


def train(
    model: Any, optimizer: farstep.AdamW, tokens: torch.Tensor, args: argparse.Namespace
) -> None:
    model.train()
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=args.steps)
    sequences = tokens.unfold(0, args.length, 1)
    for step in range(1, args.steps + 1):
        start = time.perf_counter()
        loss = compute_loss(model, sequences[torch.randint(len(sequences), (args.batch,))])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        last = optimizer.last_step
        assert last is not None
        line = f"step {step:3}/{args.steps}  loss {loss.item():6.3f}  "
        line += f"gradient norm {last.grad_norm:6.2f}"
        # A simulation's times say nothing about a GPU's.
        if not name_of(model.device).startswith("Simulated"):
            line += f"  {time.perf_counter() - start:5.2f} s, "
            line += f"{last.seconds['total']:.2f} s of it in Farstep"
        print(line, flush=True)


def megabytes(count: int) -> str:
    return f"{count / 1e6:,.0f} MB"


def report_memory(model: Any, servers: str) -> None:
    weights = sum(p.nbytes for p in model.parameters())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print("\nMemory")
    print(
        f"  trainer: {megabytes(weights)} of weights, as much of gradients, no optimizer state "
        f"(the whole process peaked at {megabytes(peak)})"
    )
    command = ["farstep", "status", "--servers", servers, "--json"]
    status = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    for server in json.loads(status.stdout)["servers"]:
        if "error" in server:
            print(f"  server {server['address']}: {server['error']}")
            continue
        parameters = sum(job["parameters"] for job in server["jobs"])
        print(
            f"  server {server['address']}: {megabytes(server['memory_used'])} of optimizer state "
            f"for {parameters:,} parameters, updated by the {server['isa']} kernel"
        )


def run(args: argparse.Namespace) -> None:
    if shutil.which("farstep") is None:
        raise DemoError("the farstep command is not on PATH; activate the virtual environment")
    text = read_text(args.text)
    torch.manual_seed(args.seed)
    print(f"Loading {args.model}", flush=True)
    tokenizer, model = load_model(args.model, args.device, args.length)
    training, held_out = split_tokens(tokenizer.encode(text, verbose=False), args.length)
    texts = {"training text": training, "held-out text": held_out}
    print(
        f"{model.num_parameters():,} parameters in bf16 on {name_of(model.device)}; "
        f"{len(training):,} tokens of {args.text.name} to train on, {len(held_out):,} held out"
    )

    with ExitStack() as stack:
        servers = args.servers or ",".join(stack.enter_context(local_server()) for _ in range(2))
        optimizer = farstep.AdamW(
            model.named_parameters(),
            lr=args.lr,
            max_grad_norm=1.0,
            servers=servers,
            job=args.job,
            publish_every=args.publish_every,
        )
        stack.callback(optimizer.close, delete=True)
        if args.publish_every:
            optimizer.publish()
        print(f"The optimizer state is on {servers}\n", flush=True)
        before = {name: measure_loss(model, tokens, args.length) for name, tokens in texts.items()}
        train(model, optimizer, training, args)
        print("\nLoss")
        for name, tokens in texts.items():
            after = measure_loss(model, tokens, args.length)
            print(f"  {name}: {before[name]:.3f} before, {after:.3f} after")
            if not math.isfinite(after):
                raise DemoError("training diverged; lower --lr")
        report_memory(model, servers)


def main(argv: list[str] | None = None) -> int:
    try:
        run(parse_arguments(argv))
    except (DemoError, farstep.Error) as error:
        print(f"demo: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\ndemo: interrupted", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
