"""Teach a language model to write cheerfully, from rewards. A second process makes the rollouts.

That process reads each step's weights from the servers, and the trainer sends it nothing. It
writes the next batch while the trainer learns from the last, so a batch is a step or two old.
"""

import argparse
import multiprocessing
import os
import re
import sys
import time
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import demo
import torch

import farstep

PROMPTS = ["The film was", "My day was", "This place is", "The food was"]
CHEERFUL = (
    "good great amazing wonderful beautiful happy love loved best fun nice excellent awesome "
    "fantastic perfect delicious enjoy enjoyed lovely brilliant"
)
NEW_TOKENS = 8
CLIP = 0.2  # How far a token's probability may move from the one that it was sampled with.


class Rollouts(NamedTuple):
    step: int  # Of the weights that made them.
    tokens: list[list[int]]  # One prompt, and a different ending in each row.
    log_probs: list[list[float]]  # Of the endings' tokens.
    rewards: list[float]
    example: str


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="name or folder (default: %(default)s)")
    add("--servers", help="HOST:PORT,... of running servers (default: start one here)")
    add("--device", default="cpu", help="such as cuda:0 (default: %(default)s)")
    add("--words", default=CHEERFUL, help="an ending earns 1 for each of these that it has")
    add("--steps", type=int, default=24, help="default: %(default)s")
    add("--batch", type=int, default=24, help="rollouts per step (default: %(default)s)")
    add("--lr", type=float, default=1e-4, help="default: %(default)s")
    add("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args(argv)
    if args.steps < 1 or args.batch < 2:
        parser.error("--steps must be at least 1, and --batch at least 2")
    return args


def sample(model: Any, prompts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the prompts with their endings, and the log probabilities of the endings' tokens."""
    output = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=True,
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        pad_token_id=0,
        output_scores=True,
        return_dict_in_generate=True,
    )
    choices = torch.stack(output.scores, 1).log_softmax(-1)
    return output.sequences, choices.gather(2, output.sequences[:, -NEW_TOKENS:, None])[..., 0]


def roll_out(args: argparse.Namespace, servers: str, job: str, trainer: Connection) -> None:
    """The second process."""
    share_the_cores()
    torch.manual_seed(args.seed)
    tokenizer, model = demo.load_model(args.model, args.device, 2 * NEW_TOKENS)
    if model.device.type == "cpu":
        model.float()  # See demo.compute_logits. The reader converts the weights.
    words = set(args.words.lower().split())
    with farstep.Reader(servers, job=job, label="rollouts") as reader:
        for batch in range(args.steps):
            reader.wait(after=max(batch - 2, -1))
            step = reader.update(model)
            prompt = tokenizer.encode(PROMPTS[batch % len(PROMPTS)])
            tokens, log_probs = sample(model, torch.tensor([prompt] * args.batch).to(model.device))
            endings = tokenizer.batch_decode(tokens[:, -NEW_TOKENS:])
            rewards = [float(len(words & set(re.findall(r"\w+", e.lower())))) for e in endings]
            example = tokenizer.decode(tokens[0])
            trainer.send(Rollouts(step, tokens.tolist(), log_probs.tolist(), rewards, example))


def policy_loss(model: Any, rollouts: Rollouts) -> torch.Tensor:
    """PPO's clipped objective, in which each ending is compared with the others of its batch."""
    tokens, sampled, rewards = (
        torch.tensor(values, device=model.device)
        for values in (rollouts.tokens, rollouts.log_probs, rollouts.rewards)
    )
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[:, None]
    logits = demo.compute_logits(model, tokens[:, :-1], logits_to_keep=NEW_TOKENS).float()
    log_probs = logits.log_softmax(-1).gather(2, tokens[:, -NEW_TOKENS:, None])[..., 0]
    ratios = torch.exp(log_probs - sampled)
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return -gains.mean()


def train(model: Any, optimizer: farstep.AdamW, source: Connection, steps: int) -> list[float]:
    """Returns each step's mean reward."""
    means, start = [], time.perf_counter()
    for step in range(1, steps + 1):
        try:
            rollouts = source.recv()
        except EOFError:
            raise demo.DemoError("the rollout process has ended early") from None
        policy_loss(model, rollouts).backward()
        optimizer.step()
        optimizer.zero_grad()
        if optimizer.last_step and optimizer.last_step.skipped:
            raise demo.DemoError("training diverged; lower --lr")
        means.append(sum(rollouts.rewards) / len(rollouts.rewards))
        print(
            f"step {step:2}  {time.perf_counter() - start:4.0f} s  reward {means[-1]:.2f} with the "
            f"weights of step {rollouts.step:2}  {rollouts.example!r}",
            flush=True,
        )
    return means


def share_the_cores() -> None:
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // 2))


def run(args: argparse.Namespace, context: Any) -> None:
    share_the_cores()
    _, model = demo.load_model(args.model, args.device, 2 * NEW_TOKENS)
    job = f"rewards-{os.getpid()}"
    with ExitStack() as stack:
        servers = args.servers or stack.enter_context(demo.local_server())
        optimizer = farstep.AdamW(
            model.named_parameters(),
            lr=args.lr,
            weight_decay=0.0,
            max_grad_norm=1.0,
            servers=servers,
            job=job,
            publish_every=1,
        )
        stack.callback(optimizer.close, delete=True)
        optimizer.publish()
        source, sink = context.Pipe(duplex=False)
        process = context.Process(target=roll_out, args=(args, servers, job, sink))
        process.start()
        stack.callback(process.join)
        stack.callback(process.terminate)
        sink.close()
        means = train(model, optimizer, stack.enter_context(source), args.steps)
    count = min(len(PROMPTS), len(means))
    first, last = sum(means[:count]) / count, sum(means[-count:]) / count
    print(f"\nMean reward: {first:.2f} in the first {count} steps, {last:.2f} in the last {count}")


def main(argv: list[str] | None = None, start_method: str = "spawn") -> int:
    try:
        # A process that has used Farstep's servers cannot be forked to use them too.
        run(parse_arguments(argv), multiprocessing.get_context(start_method))
    except (demo.DemoError, farstep.Error) as error:
        print(f"rewards: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
