"""The model and the text that these examples fine-tune on. $MODEL picks another model."""

import os
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = os.environ.get("MODEL", "distilbert/distilgpt2")
TEXT = Path(__file__).parents[1] / "data" / "lighthouse.txt"
# On a CPU, 16-bit arithmetic is the slower kind.
BF16 = torch.cuda.is_available()


def load_model() -> Any:
    return AutoModelForCausalLM.from_pretrained(MODEL).train()


def load_samples() -> Any:
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(TEXT.read_text("utf-8")).input_ids)
    return [{"input_ids": row, "labels": row} for row in tokens.unfold(0, 32, 32)[:16]]
