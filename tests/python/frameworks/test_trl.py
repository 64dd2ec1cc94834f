"""TRL's trainers on Farstep, against the same runs without it."""

import itertools
import os

import pytest
import torch
from loops import need_package, spawn

from farstep.transformers import adopt
from pretrained import SIZES

WORDS = [f"w{number}" for number in range(20)]


def save_model(folder):
    import tokenizers
    import transformers

    vocabulary = {word: index for index, word in enumerate(["<pad>", "<eos>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    sizes = SIZES | {"vocab_size": len(vocabulary), "initializer_range": 0.2}
    config = transformers.LlamaConfig(**sizes, pad_token_id=0, eos_token_id=1, bos_token_id=None)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def text(start, stride):
    return "".join(f" {WORDS[(start + stride * place) % len(WORDS)]}" for place in range(4))


def reward(completion_ids, **_):
    return [sum(ids) / 100 for ids in completion_ids]


def train(method, lora, on_farstep, folder, bf16=False, **more):
    import datasets
    import peft
    import trl

    rows = [
        {"prompt": text(row, 1), "chosen": text(row + 4, 1), "rejected": text(row, 7)}
        for row in range(16)
    ]
    data = datasets.Dataset.from_list(rows)
    settings = {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "max_grad_norm": 0.1,
        "max_steps": 5,
        "logging_steps": 1,
        "save_strategy": "no",
        "bf16": bf16,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "none",
        **more,
    }
    extra = {"peft_config": peft.LoraConfig(r=4, target_modules="all-linear")} if lora else {}
    if method == "SFT":
        data = data.rename_column("chosen", "completion").remove_columns("rejected")
    if method == "GRPO":
        data = data.select_columns("prompt")
        settings |= {"num_generations": 4, "max_completion_length": 4, "beta": 0.1}
        extra["reward_funcs"] = reward
    kind = getattr(trl, f"{method}Trainer")
    args = getattr(trl, f"{method}Config")(str(folder / "out"), **settings)
    torch.manual_seed(1)  # For the adapters.
    trainer = (adopt(kind) if on_farstep else kind)(
        str(folder), args=args, train_dataset=data, **extra
    )
    trainer.train()
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def follows_the_stock_runs(folder):
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    for case in itertools.product(("SFT", "DPO", "GRPO"), (False, True)):
        theirs, ours = (train(*case, on_farstep, folder) for on_farstep in (False, True))
        assert ours.farstep.last_step.step == len(logged(theirs, "loss")) == 5
        assert max(logged(theirs, "grad_norm")) > 0.1, case
        for key in ("loss", "grad_norm", "learning_rate", "reward", "kl", "rewards/margins"):
            expected = pytest.approx(logged(theirs, key), rel=1e-3, abs=1e-6)
            assert logged(ours, key) == expected, (case, key)
        for mine, param in zip(ours.model.parameters(), theirs.model.parameters(), strict=True):
            assert mine.requires_grad == param.requires_grad
            for key in ("exp_avg", "exp_avg_sq") if param.requires_grad else ():
                expected = theirs.optimizer.state[param][key]
                close = {"rtol": 1e-3, "atol": 2e-3 * expected.abs().max().item()}
                torch.testing.assert_close(ours.farstep.read_state(mine)[key], expected, **close)

    # TRL's default precision. Samples would part ways at the first rounding, so GRPO is left out.
    for case in itertools.product(("SFT", "DPO"), (False, True)):
        theirs, ours = (train(*case, on_farstep, folder, bf16=None) for on_farstep in (False, True))
        assert ours.args.bf16
        assert logged(ours, "loss") == pytest.approx(logged(theirs, "loss"), rel=0.03), case

    narrow = train("DPO", True, True, folder, bf16=None, optim="paged_adamw_8bit")
    assert logged(narrow, "loss") == pytest.approx(logged(theirs, "loss"), rel=0.03)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.large)])
def test_sft_dpo_and_grpo_follow_the_stock_runs(ranks, rank_servers, tmp_path):
    need_package("trl")
    save_model(tmp_path)
    spawn(follows_the_stock_runs, ranks, rank_servers, folder=tmp_path)
