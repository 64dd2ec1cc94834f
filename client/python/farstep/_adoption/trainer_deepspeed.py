"""A DeepSpeed config under the Trainer, whose arguments give "auto" its values."""

from dataclasses import dataclass, field
from typing import Any

from .._deepspeed.config import Config


def read_config(args: Any, steps: int | None, remote: bool) -> Config:
    """`steps` is the length of the training, which is not known at first."""
    micro, passes = args.per_device_train_batch_size, args.gradient_accumulation_steps
    arguments = {
        "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", micro),
        "gradient_accumulation_steps": ("gradient_accumulation_steps", passes),
        "train_batch_size": ("total batch size", micro * passes * args.world_size),
        "gradient_clipping": ("max_grad_norm", args.max_grad_norm or 0),
        "optimizer.params.lr": ("learning_rate", args.learning_rate),
        "optimizer.params.betas": ("pair of betas", [args.adam_beta1, args.adam_beta2]),
        "optimizer.params.eps": ("adam_epsilon", args.adam_epsilon),
        "optimizer.params.weight_decay": ("weight_decay", args.weight_decay),
        "scheduler.params.warmup_max_lr": ("learning_rate", args.learning_rate),
        "fp16.enabled": ("fp16", args.mixed_precision == "fp16"),
        "bf16.enabled": ("bf16", args.mixed_precision == "bf16"),
    }
    if steps is not None:
        warmup = max(1, args.get_warmup_steps(steps))
        arguments["scheduler.params.total_num_steps"] = "number of steps", steps
        arguments["scheduler.params.warmup_num_steps"] = "warmup_steps", warmup
    auto = {key: value for key, (_, value) in arguments.items()}
    bound = {key: f"the Trainer's {name}" for key, (name, _) in arguments.items()}
    unknown = {"total_num_steps": 1, "warmup_num_steps": 1}
    return Config(
        args.farstep_deepspeed, unknown | auto, args.world_size, bound=bound, remote=remote
    )


@dataclass
class KeepsDeepSpeedOut:
    """Comes before TrainingArguments, which would start DeepSpeed on seeing its config."""

    # A field, so that a copy of the arguments has it too.
    farstep_deepspeed: dict[str, Any] | str | None = field(
        default=None, metadata={"help": "Set from --deepspeed."}
    )

    def __post_init__(self) -> None:
        fields = vars(self)
        self.farstep_deepspeed = fields["deepspeed"] or self.farstep_deepspeed
        fields["deepspeed"] = None
        super().__post_init__()  # type: ignore[misc]
