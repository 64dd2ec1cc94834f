"""`farstep plan`'s estimate of the activations, and the advice with which it ends."""

import json
import random
import re
from collections import Counter

import pytest
import torch
from test_plan import plan

from servers import run_command

GIB = 1 << 30


def saved_by_autograd(model, tokens):
    """The bytes of all that the graph keeps after a forward pass, apart from the weights."""
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model.train()(tokens, labels=tokens, use_cache=False)
    for p in model.parameters():
        kept.pop(p.untyped_storage().data_ptr(), None)
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("dtype", "key_heads", "vocabulary"), [(torch.bfloat16, 1, 100), (torch.float32, 2, 2000)]
)
def test_the_activations_are_what_a_llama_saves(
    tmp_path, dtype, key_heads, vocabulary, checkpointing
):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": key_heads}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, **sizes, **heads)).to(dtype)
    model.save_pretrained(tmp_path)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": True})
    flags = ["--fp32"] * (dtype is torch.float32) + ["--activation-checkpointing"] * checkpointing
    found = plan(tmp_path, "--tokens=64", *flags)["memory"]["activations"]
    measured = saved_by_autograd(model, torch.randint(vocabulary, (2, 32)))
    assert found["saved"] == pytest.approx(measured, rel=0.02)
    assert found["peak"] > found["saved"]


@pytest.mark.parametrize(
    ("run", "ending"),
    [
        ("70B", r"--server-count 2 --sharded --activation-checkpointing\n.*\n.*--init-from FOLDER"),
        ("70B --sharded --step-time 30 --micro-batches 8", r"run .* --accumulate-on host .*"),
        ("7B --gpus 1 --micro-batches 8 --tokens 6000 --host-memory 32GiB", "-on servers"),
        ("3B --gpus 1 --micro-batches 8 --gpu-memory 48GiB --host-memory 12GiB", "-on gpu"),
        ("70B --gpus 1 --host-memory 64GiB", r"--device-memory \d+GiB --init-from FOLDER"),
        ("7B", r"will not help this run: with FSDP2, PyTorch's own optimizer fits\.\n.*"),
        ("7B --gpus 1 --trainable 20M", r"will not help this run: PyTorch's own .*\n.*"),
        ("70B --gpus 1 --gpu-memory 8GiB", r"will not help this run: it does not fit.*\n.*"),
    ],
)
def test_it_ends_with_the_options_or_says_that_there_are_none(run, ending):
    result = run_command("plan", *run.split())
    assert result.returncode == 0
    assert re.search(rf"{ending}\n$", result.stdout), result.stdout
    assert "--accumulate-on trainer" not in result.stdout
    assert ("As given, the run does not fit" in result.stdout) != plan(*run.split())["fits"]


def test_the_advice_counts_servers_for_the_place_that_it_chooses():
    run = ("36B", "--gpus=1", "--gpu-memory=141GiB", "--micro-batches=8")
    found = plan(*run)
    assert (found["accumulate_on"], found["servers"]["count"]) == ("servers", 2)
    assert (found["advice"]["accumulate_on"], found["advice"]["server_count"]) == ("host", 1)
    assert "their default: --accumulate-on auto" in run_command("plan", *run).stdout


def random_run(rng):
    """The hardware and the work, which advice cannot change, and the options, which it can."""
    parameters = int(10 ** rng.uniform(8, 11.5))
    fixed = [
        parameters,
        f"--trainable={rng.choice([parameters, parameters, parameters // 50])}",
        f"--nodes={rng.choice([1, 1, 2, 16])}",
        f"--gpus={rng.choice([0, 1, 1, 4, 8])}",
        f"--gpu-memory={rng.choice([8, 24, 40, 80, 141])}GiB",
        f"--host-memory={rng.choice([16, 64, 256, 2048])}GiB",
        f"--server-memory={rng.choice([32, 256, 1024])}GiB",
        f"--micro-batches={rng.choice([1, 2, 16])}",
        f"--tokens={rng.choice([256, 4096, 32768])}",
        f"--link={rng.choice([10, 100, 400])}Gb/s",
    ]
    fixed += [
        flag for flag in ("--fp32", "--server-spill=1TB", "--step-time=9") if rng.random() < 0.3
    ]
    options = [
        *rng.choice([[], ["--sharded"], ["--device-memory=4GiB"]]),
        *rng.choice([[], ["--activation-checkpointing"]]),
        *rng.choice([[], [f"--server-count={rng.randint(1, 4)}"]]),
        f"--accumulate-on={rng.choice(['auto', 'host', 'gpu', 'servers', 'trainer'])}",
    ]
    return [*map(str, fixed)], options


def test_whatever_is_advised_fits(seed):
    rng, seen = random.Random(seed), Counter()
    for _ in range(100):
        fixed, options = random_run(rng)
        text = run_command("plan", *fixed, *options).stdout
        first = json.loads(run_command("plan", *fixed, *options, "--json").stdout)
        advice, where = first["advice"], f"seed {seed}: {' '.join(fixed + options)}"
        seen.update([advice["verdict"], advice.get("accumulate_on")])
        if advice["verdict"] != "use":
            assert "Farstep will not help this run" in text, where
            assert advice["verdict"] == "not_needed" or not first["fits"], where
            continue
        again = plan(*fixed, *re.search(r"^  farstep plan +(.*)", text, re.MULTILINE)[1].split())
        has = {k: int(n) * GIB for k, n in re.findall(r"--(\w+)-memory=(\d+)GiB", " ".join(fixed))}
        memory = again["memory"]
        assert again["fits"], where
        assert memory["gpu"]["overlap"] <= memory["gpu_total"] <= has["gpu"], where
        assert memory["trainer_host"]["overlap"] < memory["trainer_host_total"] <= has["host"], (
            where
        )
        assert memory["server"] <= has["server"], where
        assert memory["server_disk"] <= 10**12, where
        assert again["seconds"]["overlap"] == advice["seconds"], where
        seen.update(key for key in ("sharded", "device_memory") if advice[key])
    assert seen.keys() >= {"not_needed", "nothing_fits", "host", "sharded", "device_memory"}, seen


@pytest.mark.parametrize(
    ("flags", "advised"),
    [
        ("--step-time=3", True),  # The update lasts as long as backward.
        ("--step-time=30", False),  # Forward hides it.
        ("--step-time=0.5", False),  # Two passes take longer than the step.
        ("--step-time=3 --server-memory=120GiB", False),  # The server has no room.
        ("--step-time=3 --link=10Gb/s", False),
    ],
)
def test_early_weights_are_advised_where_forward_would_wait_for_the_update(flags, advised):
    run = ["8B", "--gpus=1", "--tokens=512", "--update-rate=4B", *flags.split()]
    run += ["--link=400Gb/s"] * ("--link" not in flags)
    plain = plan(*run)
    assert plain["advice"]["early_weights"] == advised
    assert ("early_weights=True" in run_command("plan", *run).stdout) == advised
    asked = run_command("plan", *run, "--early-weights").stdout
    assert ("Leave early weights off" in asked) != advised
    if advised:
        early = plan(*run, "--early-weights")
        assert early["seconds"]["overlap"] == plain["advice"]["seconds"]
        assert early["seconds"]["overlap"] < 0.9 * plain["seconds"]["overlap"]
        more = early["memory"]["server_state"] - plain["memory"]["server_state"]
        assert more == pytest.approx(2 * 8e9, rel=1e-3)


def test_without_a_step_time_early_weights_are_planned_as_asked():
    plain, early = plan("30B"), plan("30B", "--early-weights")
    assert (plain["advice"]["early_weights"], early["advice"]["early_weights"]) == (False, True)
    assert early["seconds"]["plain"] < plain["seconds"]["plain"]
