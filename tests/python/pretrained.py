"""Small Hugging Face models, saved and built again on the meta device."""

from pathlib import Path

import torch

SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
KINDS = {
    "llama": ("llama", SIZES),
    "tied llama": ("llama", {**SIZES, "tie_word_embeddings": True}),
    # More than ten experts, whose names do not sort as their numbers do.
    "mixtral": ("mixtral", {**SIZES, "num_local_experts": 12}),
    "gpt2": ("gpt2", {"vocab_size": 50, "n_embd": 16, "n_layer": 2, "n_head": 4}),
}
TOKENS = torch.arange(24).view(2, 12) * 7 % 50


def save(kind, folder, dtype=torch.float32, **options):
    """Returns the model that it saved."""
    from transformers import AutoConfig, AutoModelForCausalLM

    name, settings = KINDS[kind]
    config = AutoConfig.for_model(name, **settings, bos_token_id=0, eos_token_id=0)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    with torch.no_grad():
        for p in model.parameters():
            p.normal_(std=0.3)
    model.save_pretrained(folder, **{"max_shard_size": "8KB", **options})
    return model


def save_with_tokenizer(folder):
    """A model that the examples can train on their text."""
    import tokenizers
    import transformers

    bpe = tokenizers.ByteLevelBPETokenizer()
    text = Path(__file__).resolve().parents[2] / "examples" / "data" / "lighthouse.txt"
    bpe.train([str(text)], 400, show_progress=False)
    bpe.save(str(folder / "bpe.json"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "bpe.json"))
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": 400, "n_positions": 128, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def on_meta(folder, dtype=torch.bfloat16):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=dtype)


def from_pretrained(folder, dtype=torch.bfloat16):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def logits_of(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits
