"""The part of Accelerate's integration that the Trainer's shares: preparing, clipping, stepping."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import DistributedType
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from .._compat.accelerate import (
    models_of,
    optimizers_of,
    set_step_was_skipped,
    without_mixed_precision,
)
from .._compat.features import require
from .._compat.interpreter import set_class
from .._errors import UsageError
from .._optim.optimizer import Optimizer
from .._optim.scaler import GradScaler
from .cast import Cast
from .convert_optimizer import accept
from .moving_averages import note_averaged_models
from .run import FP16_SCALE, Run
from .unmanaged_params import refuse_other_optimizers
from .weight_caster import broadcast

_DTYPES = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class _Norm(Tensor):
    """The gradient's norm, which is not known before the step."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise UsageError(
            "the servers find the gradient's norm within optimizer.step(), which they skip if it "
            "is not finite; use the result of clip_grad_norm_ after that"
        )


class _Optimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """Holds the run, so that it lasts when the Trainer has the accelerator forget everything."""

    def __init__(self, optimizer: torch.optim.Optimizer, take_step: Callable[[Run], None]) -> None:
        super().__init__(optimizer, device_placement=False)
        self.run: Run | None = None
        self.norms: list[Tensor] = []
        self._take_step = take_step

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if not self.gradient_state.sync_gradients:
            return
        assert self.run
        self.run.check_optimizers([self.optimizer])
        if closure is not None:
            closure()
        self._take_step(self.run)
        set_step_was_skipped(self, self.run.skipped)
        report = self.run.optimizer.last_step
        while self.norms:
            norm = self.norms.pop()
            set_class(norm, Tensor)
            norm.fill_(report.grad_norm if report else torch.nan)


class AcceleratorBase(accelerate.Accelerator):  # type: ignore[misc]
    """`prepare` hands the optimizer's state to the servers, and wraps no model in DDP."""

    def set_up(
        self, framework: str, options: dict[str, Any], take_step: Callable[[Run], None]
    ) -> None:
        """Follows Accelerate's own constructor."""
        require("its Accelerator")
        self._framework, self.farstep_options, self._take_step = framework, options, take_step
        self.rewinding = False  # A checkpoint will be loaded before the next step.
        self.keeps_dtypes = False  # Something averages the weights, and needs all their bits.
        self._placed_later = False
        self._unwrapped: list[nn.Module] = []  # Prepared models that DDP would have wrapped.
        self._until_served = ExitStack()  # What watches over those while there is no run.
        self._called: dict[nn.Module, nn.Module] = {}  # What the loop calls in a model's place.
        # Every model that was prepared. The Trainer has Accelerate forget them before `train()`.
        self.prepared_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._dtype = _DTYPES.get(self.mixed_precision)
        foreign = self.distributed_type in (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM)
        if foreign or self.mixed_precision not in _DTYPES:
            raise UsageError(
                "Farstep works with neither DeepSpeed, Megatron-LM nor fp8; launch without them"
            )
        if self.distributed_type == DistributedType.FSDP and not self.is_fsdp2:
            raise UsageError("FSDP1 hides the parameters; use FSDP2 (fsdp_version: 2)")
        self.scaler: GradScaler | None = None
        self.native_amp = self._dtype is not None
        if self._dtype is torch.float16 and (given := self.scaler_handler):
            if given.growth_factor * given.backoff_factor != 1 or not given.enabled:
                raise UsageError("GradScalerKwargs must be enabled, with reciprocal factors")
            scale = {"initial": given.init_scale, "window": given.growth_interval}
            options.setdefault(
                "loss_scale", replace(FP16_SCALE, factor=given.growth_factor, **scale)
            )

    def shard_on_cpu(self, plugin: Any) -> None:
        """Without GPUs, Accelerate would take a request for FSDP2 for one for DDP."""
        if plugin and self.distributed_type == DistributedType.MULTI_CPU:
            self.state.distributed_type, self.state.fsdp_plugin = DistributedType.FSDP, plugin
            accelerate.PartialState().distributed_type = DistributedType.FSDP
            if self.mixed_precision != "no":
                plugin.set_mixed_precision(self.mixed_precision)

    @property
    def run(self) -> Run | None:
        optimizers: list[_Optimizer] = optimizers_of(self)
        return optimizers[0].run if optimizers else None

    @property
    def farstep(self) -> Optimizer:
        """Farstep's optimizer, for `last_step`, `move`, `close` and the like."""
        return self._needed_run().optimizer

    def _needed_run(self) -> Run:
        if self.run is None:
            raise UsageError("no optimizer has been prepared; pass it to accelerator.prepare()")
        return self.run

    def prepare(self, *args: Any, device_placement: list[bool] | None = None) -> Any:
        fresh = [
            a
            for a in args
            if isinstance(a, torch.optim.Optimizer) and not isinstance(a, _Optimizer)
        ]
        for optimizer in fresh:
            accept(optimizer, self.farstep_options)
        if fresh and len(fresh) + len(optimizers_of(self)) > 1:
            raise UsageError(
                "this Accelerator serves one optimizer; for several, give a farstep.AdamW of each "
                "model to Accelerate's own"
            )
        # A model goes to the GPU in 16 bits, and FSDP2 is not to widen it first.
        self._placed_later = bool(fresh) and self.device_placement and not device_placement
        try:
            with without_mixed_precision(self) if self.is_fsdp2 else nullcontext():
                prepared = super().prepare(*args, device_placement=device_placement)
        finally:
            placed_later, self._placed_later = self._placed_later, False
        if fresh:
            self._adopt(optimizers_of(self)[0], placed_later)
        if self.run:
            self._until_served.close()
            self._called.clear()
            self._round_copies(self.run)
        while self.run and self._unwrapped:
            model = self._unwrapped.pop(0)
            own = {id(param) for param in self.run.model.parameters()}
            if not all(id(param) in own for param in model.parameters()):
                broadcast([*model.parameters(), *model.buffers()])
                self.run.guard(model)
        return prepared

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        # For evaluation it does all the same, except to wrap in DDP.
        placement = False if self._placed_later else device_placement
        given, model = model, super().prepare_model(model, placement, evaluation_mode=True)
        self.prepared_models.add(given)
        if isinstance(given, AveragedModel):
            note_averaged_models(given)
        if evaluation_mode and self.run:
            self._round_copies(self.run)
        if not evaluation_mode and not self.farstep_options.get("device_memory"):
            self._called[given] = model
        if not evaluation_mode and any(param.requires_grad for param in model.parameters()):
            self._unwrapped.append(model)
            refuse_other_optimizers(model, self._until_served)
        return model

    def _round_copies(self, run: Run) -> None:
        for model in self.prepared_models:
            run.round_if_copy(model)

    def prepare_optimizer(
        self, optimizer: torch.optim.Optimizer, device_placement: bool | None = None
    ) -> Any:
        if not isinstance(optimizer, _Optimizer):
            optimizer = _Optimizer(optimizer, self._take_step)
        if optimizer not in optimizers_of(self):
            optimizers_of(self).append(optimizer)
        return optimizer

    def _adopt(self, wrapper: _Optimizer, placed_later: bool) -> None:
        params = {id(param) for group in wrapper.param_groups for param in group["params"]}
        trained = [m for m in models_of(self) if any(id(p) in params for p in m.parameters())]
        trained = list(dict.fromkeys(trained))
        try:
            if not trained:
                raise UsageError("prepare the optimizer together with its model, or after it")
            placing = placed_later and not self.is_fsdp2
            for model in models_of(self):
                if placing and model not in trained and not self.verify_device_map(model):
                    model.to(self.device)
            placing = placing and not any(map(self.verify_device_map, trained))
            roots = [self._called.get(model, model) for model in trained]
            wrapper.run = Run(
                self._framework,
                trained[0] if len(trained) == 1 else nn.ModuleList(trained),
                wrapper.optimizer,
                self.farstep_options,
                cast=Cast(self._dtype, "nothing" if self.keeps_dtypes else "autocast"),
                device=self.device if placing else None,
                root=roots[0] if len(roots) == 1 else nn.ModuleList(roots),
                sync_buffers=getattr(self.ddp_handler, "broadcast_buffers", None) is not False,
                rewinding=self.rewinding,
            )
        except BaseException:
            optimizers_of(self).clear()
            raise
        self.scaler = wrapper.run.scaler

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        run = self._needed_run()
        unsharded = self.is_fsdp2 and run.accumulation.place == "trainer"
        with super().no_sync(model) if unsharded else run.accumulating():
            yield

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        run = self._needed_run()  # Without one, nothing would average the gradients.
        run.before_backward()
        # With sync_each_batch, no pass is under no_sync. That is to spare p.grad, as a sum does.
        early = not self.sync_gradients and run.accumulation.place != "trainer"
        with run.accumulating() if early else nullcontext():
            super().backward(loss, **kwargs)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """The servers do that."""

    def clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        """Has the servers clip in the coming step, after which the result holds the norm."""
        if norm_type != 2:
            raise UsageError(f"the servers clip by the 2-norm, not by norm_type={norm_type}")
        run = self._needed_run()
        run.clip([parameters] if isinstance(parameters, Tensor) else parameters, max_norm)
        norm = torch.zeros((), dtype=torch.float32, device=run.device)
        set_class(norm, _Norm)
        optimizers_of(self)[0].norms.append(norm)
        return norm
