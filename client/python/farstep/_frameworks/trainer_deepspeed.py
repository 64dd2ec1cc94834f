"""A DeepSpeed config under the Trainer, whose arguments give "auto" its values."""

import copy
import inspect
from dataclasses import Field, dataclass, field
from typing import Any, get_type_hints

from .._deepspeed.config import Config
from .._errors import UsageError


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


def _declared_fields(kind: type) -> dict[str, tuple[type, Field[Any]]]:
    """Each field as the nearest class declares it, which is how any other attribute is found."""
    return {
        name: (base, each)
        for base in reversed(kind.__mro__)
        for name, each in vars(base).get("__dataclass_fields__", {}).items()
        if name in inspect.get_annotations(base)
    }


@dataclass
class KeepsDeepSpeedOut:
    """Comes before TrainingArguments, which would start DeepSpeed on seeing its config."""

    # A field, so that a copy of the arguments has it too.
    farstep_deepspeed: dict[str, Any] | str | None = field(
        default=None, metadata={"help": "Set from --deepspeed."}
    )

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """@dataclass takes each field from the first base that has it, even if that has only
        inherited it. So Transformers' defaults would hide those of a second base, such as TRL's.
        """
        super().__init_subclass__(**kwargs)
        own = inspect.get_annotations(cls)
        first = getattr(cls, "__dataclass_fields__", {})
        for name, (base, declared) in _declared_fields(cls).items():
            if name in first and first[name] is not declared and name not in vars(cls):
                own.setdefault(name, get_type_hints(base)[name])
                setattr(cls, name, copy.copy(declared))
        cls.__annotations__ = own

    def __post_init__(self) -> None:
        known = self.__dataclass_fields__
        for name, (base, declared) in _declared_fields(type(self)).items():
            if known.get(name) is not declared:
                raise UsageError(
                    f"{type(self).__name__} lacks the field {name!r} as {base.__name__} has it; "
                    "put @dataclass above the class"
                )
        fields = vars(self)
        self.farstep_deepspeed = fields["deepspeed"] or self.farstep_deepspeed
        fields["deepspeed"] = None
        super().__post_init__()  # type: ignore[misc]
