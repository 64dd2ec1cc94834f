"""Hugging Face's Trainer, with the optimizer on Farstep's servers. See docs/frameworks.md."""

# ruff: noqa: E402
from ._compat.versions import check_versions

check_versions("transformers", "accelerate")

import dataclasses
import inspect
from functools import cache, wraps
from typing import Any, cast

import torch
import transformers
from torch import nn

from ._compat import transformers as compat
from ._compat.interpreter import subclass_like
from ._deepspeed.schedule import Scheduler
from ._errors import UsageError
from ._frameworks.recipe import optimizer_of
from ._frameworks.trainer_base import TrainerBase
from ._frameworks.trainer_deepspeed import KeepsDeepSpeedOut

__all__ = ["Seq2SeqTrainer", "Seq2SeqTrainingArguments", "Trainer", "TrainingArguments", "adopt"]


@dataclasses.dataclass
class TrainingArguments(KeepsDeepSpeedOut, transformers.TrainingArguments):
    """Hugging Face's, except that `deepspeed=` configures Farstep. Needed only for that.

    Notes:

    For a subclass, write `@dataclass class Mine(TrainingArguments, SFTConfig)`. An explicit value
    in the config must agree with the arguments. The Trainer logs the rate that a step used, where
    with DeepSpeed it logs the next.
    """


@dataclasses.dataclass
class Seq2SeqTrainingArguments(KeepsDeepSpeedOut, transformers.Seq2SeqTrainingArguments):
    """As `TrainingArguments`."""


class Trainer(TrainerBase):
    """transformers.Trainer, which also takes Farstep's options, such as `servers` and `job`.

    background_saves: Whether training goes on while the servers' state is written. Pass False if a
        callback copies the checkpoint in `on_save`.

    Notes:

    The model goes to its GPU when the Trainer is made. One that is streamed, or that fits only in
    16 bits, stays on the CPU until `train()`, and refuses GPU inputs until then.

    `save_total_limit` removes a checkpoint only once a newer one is whole, and
    `resume_from_checkpoint=True` passes over one that is not. With `save_only_model`, a resume
    starts the optimizer's state afresh. After a live job is resumed, `log_history` and the final
    `train_loss` lack the steps since the last checkpoint.

    `init_from` and `device_memory` take effect when training starts, so to evaluate first, use
    `eval_on_start=True`. In a search with `model_init=`, each `train()` deletes the job of the
    trial before. A search will not start on a live job that has already been trained.

    For another subclass of the Trainer, see `adopt`.
    """

    # These methods must come before those of an adopted class, which need not call `super()`.

    def __init__(self, *args: Any, background_saves: bool = True, **kwargs: Any) -> None:
        self._farstep_begin(kwargs, background_saves)
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        # Axolotl's resets Accelerate's state, without which the arguments know no ranks.
        self._farstep_read_arguments()
        super().create_accelerator_and_postprocess()

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        if self.optimizer is None and getattr(self.args, "farstep_deepspeed", None):
            trainable = [
                param for param in (model or self.model).parameters() if param.requires_grad
            ]
            if block := self._farstep_config().optimizer:
                self.optimizer: Any = optimizer_of(block, trainable)
        # Many subclasses' take no model.
        return super().create_optimizer() if model is None else super().create_optimizer(model)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None and getattr(self.args, "farstep_deepspeed", None):
            config = self._farstep_config(num_training_steps)
            if self.is_world_process_zero():
                config.log()
            if config.schedule:
                self.lr_scheduler: Any = Scheduler(optimizer or self.optimizer, config.schedule)
                compat.mark_scheduler_as_created(self)
                return self.lr_scheduler
        return super().create_scheduler(num_training_steps, optimizer)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._farstep_replays:
            return torch.zeros((), device=self.args.device)
        return super().training_step(*args, **kwargs)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """As `Trainer`."""


def adopt(cls: type[Any]) -> type[Any]:
    """Returns a subclass of the Trainer, such as TRL's SFTTrainer, with its optimizer on Farstep.

    Notes:

    An argument that the class declares stays its own, even if an option has the same name. `cls`
    itself is not changed, and one that is on Farstep already is returned as it is.

    The result has that class's name, arguments, defaults and overrides, and also takes the options
    of Farstep's `Trainer`.
    """
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise UsageError(f"adopt() takes a subclass of transformers.Trainer, not {cls!r}")
    if issubclass(cls, Trainer):
        return cls
    return Trainer if cls is transformers.Trainer else _adopted(cast(type, cls))


@cache
def _adopted(cls: type[Any]) -> type[Any]:
    constructors = (vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base))
    declared = {name for each in constructors for name in inspect.signature(each).parameters}

    @wraps(cls.__init__)
    def initialize(self: Any, *args: Any, background_saves: bool = True, **kwargs: Any) -> None:
        own = {name: kwargs.pop(name) for name in declared & kwargs.keys()}
        self._farstep_begin(kwargs, background_saves)
        super(Trainer, self).__init__(*args, **kwargs, **own)

    return subclass_like(cls, (Trainer, cls, TrainerBase), {"__init__": initialize})
