"""Hugging Face's Trainer. One line differs from a script without Farstep.

    python with_trainer.py
    python with_trainer.py --lora
    torchrun --nproc-per-node 2 with_trainer.py --fsdp
    python with_trainer.py --deepspeed ds_config.json

Set $FARSTEP_SERVERS to move the state out of this host.
"""

import argparse

import torch
from corpus import BF16, load_model, load_samples

from farstep.transformers import Trainer, TrainingArguments  # Was: from transformers import ...

parser = argparse.ArgumentParser(description="Fine-tunes a model with the Trainer.")
parser.add_argument("--lora", action="store_true", help="train PEFT's adapters only")
parser.add_argument("--fsdp", action="store_true", help="shard the weights with FSDP2")
parser.add_argument("--deepspeed", metavar="FILE", help="follow this DeepSpeed config")
parser.add_argument("--resume", action="store_true", help="go on from the newest checkpoint")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--output", default="runs/trainer")
flags = parser.parse_args()

arguments = TrainingArguments(
    flags.output,
    num_train_epochs=flags.epochs,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=1e-3 if flags.lora else 1e-4,
    max_grad_norm=1.0,
    bf16=BF16,
    use_cpu=not torch.cuda.is_available(),
    fsdp=flags.fsdp,
    deepspeed=flags.deepspeed,
    logging_steps=1,
    save_strategy="epoch",
    save_total_limit=1,
)
model = load_model()
if flags.lora:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))

trainer = Trainer(model, arguments, train_dataset=load_samples())
trainer.train(resume_from_checkpoint=flags.resume)
