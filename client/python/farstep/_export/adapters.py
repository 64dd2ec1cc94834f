"""The keys of PEFT's files, which leave out the adapter's name."""

import re
from collections.abc import Iterator

FILE, CONFIG, DEFAULT = "adapter_model.safetensors", "adapter_config.json", "default"
WRAPPER = "base_model.model."


def is_part_of(name: str, adapter: str) -> bool:
    return adapter in name.split(".")[1:]


def is_part_of_lora(name: str, adapter: str) -> bool:
    """Without a file of PEFT's to compare with, only LoRA's tensors are known."""
    owners = r"lora_\w+|modules_to_save|trainable_tokens_delta"
    return bool(re.search(rf"\.({owners})\.{re.escape(adapter)}(\.|$)", name))


def adapter_key(name: str, adapter: str) -> str:
    own = re.escape(adapter)
    if re.fullmatch(rf"prompt_encoder\.{own}\.embedding\.weight", name):
        return "prompt_embeddings"
    key = re.sub(rf"^(.*)\.{own}(?=\.|$)", r"\1", name).replace(".modules_to_save.", ".")
    return key.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")


def possible_keys(name: str, adapter: str) -> Iterator[str]:
    yield (key := adapter_key(name, adapter))
    yield WRAPPER + key  # Transformers' own `add_adapter` has no wrapper, but its files have.
