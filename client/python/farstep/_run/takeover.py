"""Each function gets a framework's module that has just been imported, and wraps a constructor.

The classes stay the ones that every library has imported or derived from. It is their instances
that become Farstep's. The integrations are imported only then, when the framework is whole.
"""

import os
from functools import wraps
from typing import Any

from .._compat.interpreter import set_class, subclass_like
from .._errors import UsageError
from .._frameworks import command
from . import deepspeed

# Lightning's strategies that only say where the optimizer's state is, which Farstep now decides.
_ZERO_STRATEGIES = {
    "deepspeed",
    "deepspeed_stage_1",
    "deepspeed_stage_2",
    "deepspeed_stage_2_offload",
}


def trainer(module: Any) -> None:
    stock = module.Trainer.__init__

    @wraps(stock)
    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        from ..transformers import Trainer, adopt

        if not isinstance(self, Trainer):
            set_class(self, adopt(type(self)))
            self._farstep_begin({}, command.settings()["background_saves"])
        stock(self, *args, **kwargs)

    module.Trainer.__init__ = initialize


def training_arguments(module: Any) -> None:
    stock = module.TrainingArguments.__post_init__

    @wraps(stock)
    def finish(self: Any) -> None:
        with deepspeed.kept_out(self):
            stock(self)

    module.TrainingArguments.__post_init__ = finish


def axolotl(module: Any) -> None:
    """It starts DeepSpeed by itself, long before it makes the Trainer's arguments."""

    def set_aside(cfg: Any, stage: int | None = None) -> None:
        config, cfg.deepspeed = cfg.deepspeed, None
        command.amend(deepspeed=config if isinstance(config, str) else config.to_dict())

    module.setup_deepspeed_env = set_aside


def accelerator(module: Any) -> None:
    """A Trainer gives its own accelerator another class again, and steps it by itself."""
    base, stock = module.Accelerator, module.Accelerator.__init__
    deepspeed.set_launchers_aside()

    @wraps(stock)
    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        from ..accelerate import Accelerator

        deepspeed.set_launchers_aside()
        if isinstance(self, Accelerator):
            stock(self, *args, **kwargs)
            return
        if kwargs.get("deepspeed_plugin") or kwargs.get("deepspeed_plugins"):
            raise UsageError(command.DEEPSPEED_REFUSED)
        kind = type(self)
        set_class(
            self, Accelerator if kind is base else subclass_like(kind, (kind, Accelerator), {})
        )
        Accelerator.__init__(self, *args, **kwargs)

    base.__init__ = initialize


def lightning_trainer(module: Any) -> None:
    stock = module.Trainer.__init__

    @wraps(stock)
    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        from .._compat import lightning as compat
        from ..lightning import FarstepStrategy

        asked = kwargs.pop("strategy", os.environ.get("PL_TRAINER_STRATEGY", "auto"))
        if isinstance(asked, FarstepStrategy):
            stock(self, *args, strategy=asked, **kwargs)
            return
        strategy = FarstepStrategy(**compat.ddp_arguments(_as_ddp(asked, type(self))))
        stock(self, *args, strategy=strategy, **kwargs)
        if asked == "auto" and self.world_size == 1:  # Lightning would not have chosen DDP.
            compat.keep_samplers(self)
            strategy._as_single_device = True

    module.Trainer.__init__ = initialize


def _as_ddp(asked: Any, trainer_class: type) -> Any:
    from .._compat.lightning_packages import find, package_of

    package = package_of(trainer_class)
    name = asked.lower() if isinstance(asked, str) else ""
    registry = find(package, "strategies:StrategyRegistry")
    if name == "auto" or name in _ZERO_STRATEGIES:
        return registry.get("ddp")
    if name.startswith("ddp") and name in registry:
        return registry.get(name)
    if type(asked) is find(package, "strategies:DDPStrategy"):
        return asked
    raise UsageError(
        f"`farstep run` cannot take the place of the strategy {name or type(asked).__name__}; have "
        'the script choose "auto" or "ddp", and for a model that is too large pass --device-memory'
    )
