"""A Lightning strategy with the optimizer on Farstep's servers. See docs/frameworks.md."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor

from ._compat import lightning as compat
from ._compat.distributed import default_store
from ._compat.interpreter import set_class
from ._compat.lightning_packages import FIRST, find, fitted, package_of, pass_for_strategy
from ._compat.optimizers import scaler_settings
from ._errors import CheckpointError, Error, OutOfMemoryError, UsageError
from ._frameworks import command
from ._frameworks import lightning_parts as parts
from ._frameworks.convert_optimizer import accept
from ._frameworks.host_memory import check_room, least_state, state_of
from ._frameworks.lightning_average import ServedAverage, servable_among, widen_averages
from ._frameworks.lightning_loop import Loop
from ._frameworks.order import Order, order_of
from ._frameworks.rendezvous import open_store, wait_for_all
from ._frameworks.run import FP16_SCALE, Run, check_untrained_use, split_options
from ._frameworks.saved import check_saved
from ._frameworks.stamps import LIGHTNING_STAMP, stand_in_state, state_beside
from ._job.bootstrap import StoreGroup, attempt_store, world
from ._optim.optimizer import Optimizer
from ._settings import count, number, parse_folder, parse_servers

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.strategies import DDPStrategy
else:
    DDPStrategy = find(FIRST, "strategies:DDPStrategy")

__all__ = ["FarstepStrategy"]

# In a checkpoint: whether the servers have kept the average of an EMAWeightAveraging.
_SERVED_AVERAGE = "served average"


class FarstepStrategy(DDPStrategy):
    """Lightning's data parallelism. It takes DDPStrategy's arguments and Farstep's options.

    timeout: Seconds that the ranks wait for each other, from the rendezvous on, or for a server.
    model_size: The bytes of host memory that one rank's `configure_model` or `setup` will load.

    Notes:

    Raise `timeout` if `prepare_data` takes longer. Before it starts more processes, it checks that
    their copies of the model, and an embedded server, fit in the host's memory. If they do not, use
    `init_from=`, whose files are those of the module's one network, or of
    `farstep.Pretrained(path, network)`.

    After `fit` the weights stay in 16 bits, until a training in fp32 widens them. A second `fit`
    first brings streamed weights to the CPU. With `start_method="spawn"`, `farstep` exists only in
    the spawned processes. As with "ddp", Lightning refuses `scale_batch_size`.

    A resume reads through the epoch's earlier batches without computing, unless a checkpoint holds
    the loader's own state. The loss of the step that a live resume repeats is of the newer weights.

    It fits the Trainer of both `lightning` and `pytorch_lightning`. A module that has its weights
    already is measured, and needs no `model_size`. `init_from` and `device_memory` take effect when
    training starts, so to evaluate first, use `num_sanity_val_steps=-1`. `lr_find` leaves a named
    job ready for `fit`, and will not start on a live job that has already been trained.

    An `EMAWeightAveraging` with the same decay as `average` uses the servers' average, and keeps
    only buffers and frozen tensors. Unlike the callback's own, that average takes the weights
    before any edit, and pauses in a skipped step. The callback keeps a whole copy with another
    schedule, streaming, `init_from`, the rate finder, or a checkpoint of such a copy.
    """

    strategy_name = "farstep"
    # Set where Lightning would have chosen its SingleDeviceStrategy, which the script then expects.
    _as_single_device = False

    def __init__(
        self, *, timeout: float | timedelta = 300, model_size: int | None = None, **kwargs: Any
    ) -> None:
        options = command.with_options(split_options(kwargs))
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        self._seconds = number("timeout", options.get("timeout", seconds), above_zero=True)
        self._options = {**options, "timeout": self._seconds}
        self._model_size = model_size and count("model_size", model_size, 1)
        if kwargs.get("ddp_comm_hook"):
            raise UsageError("ddp_comm_hook has no effect: Farstep reduces the gradients itself")
        super().__init__(timeout=timedelta(seconds=self._seconds), **kwargs)
        self._run: Run | None = None
        self._loop: Loop | None = None
        self._first_order: Order | None = None
        self._rewinding = False  # This `fit` was given a checkpoint.
        self._loads_average = False  # And that has the average that the servers keep.
        self._average: ServedAverage | None = None
        self._undo = ExitStack()
        pass_for_strategy(FarstepStrategy)

    @property
    def farstep(self) -> Optimizer:
        """Farstep's optimizer, from the start of `fit` until the next one."""
        if self._run is None:
            raise UsageError("there is no optimizer outside the processes that run trainer.fit()")
        return self._run.optimizer

    # Starting

    @property
    def accelerator(self) -> Any:
        return compat.given_accelerator(self)

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        """It is the first thing that a Trainer gives its strategy, and tells its package."""
        set_class(self, fitted(type(self), package_of(type(accelerator))))
        compat.set_accelerator(self, accelerator)

    def _fitted(self, kind: type) -> Any:
        return fitted(kind, package_of(type(self)))

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        if compat.launches_scripts(self):
            set_class(self.launcher, self._fitted(parts.CheckingLauncher))

    def check_host_memory(self, starting: int, fitting: bool) -> None:
        """`starting` more processes will each build the module as it is here."""
        module = self.lightning_module
        assert module is not None
        loaded = any(not param.is_meta for param in module.parameters())
        later = self._model_size if not loaded else None
        state = least_state(module, self._options) if fitting and self._embeds else 0
        check_room(module, self.num_processes if later else starting, later, state)

    @property
    def _embeds(self) -> bool:
        """Whether all of the state will be in the first rank's memory."""
        return not (parse_servers(self._options.get("servers")) or self._options.get("spill"))

    def setup_distributed(self) -> None:
        if not self._as_single_device:
            find(package_of(type(self)), "strategies.ddp:reset_seed")()
        self.set_world_ranks()
        backend = compat.choose_backend(self)
        cluster, rank, ranks = self.cluster_environment, self.global_rank, self.world_size
        assert cluster is not None
        if dist.is_initialized():
            store = default_store()
        else:
            store = open_store(cluster.main_address, cluster.main_port, rank, ranks, self._seconds)
        everyone = StoreGroup(attempt_store(store, "start"), [*range(ranks)], rank, self._seconds)
        try:
            if self.local_rank == 0:
                self.check_host_memory(0, self._fitting)
        except OutOfMemoryError as error:
            everyone.give_up("start training", error)
        wait_for_all(everyone, "start training", self.num_processes)
        if not dist.is_initialized():
            dist.init_process_group(
                backend,
                store=attempt_store(store, "process group"),
                rank=rank,
                world_size=ranks,
                timeout=compat.group_timeout(self),
                device_id=None if self.root_device.type == "cpu" else self.root_device,
            )

    def barrier(self, name: str | None = None, *_: Any, **__: Any) -> None:
        purpose = f"the barrier at {name}" if name else "a barrier"
        wait_for_all(world(self._seconds), purpose, self.num_processes)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return tensor if self._as_single_device else super().all_gather(tensor, group, sync_grads)

    def setup(self, trainer: "Trainer") -> None:
        module, chosen = self.lightning_module, self.precision_plugin
        if trainer.state.fn != "fit":
            if not self._streams:
                assert module is not None
                check_untrained_use(module, self._options, "num_sanity_val_steps=-1")
                super().setup(trainer)
            return
        assert module is not None
        assert self.accelerator is not None
        if chosen.precision not in parts.DTYPES:
            raise UsageError(f"Farstep serves {', '.join(parts.DTYPES)}, not {chosen.precision}")
        command.note_training(self, self._options, type(trainer))
        options = dict(self._options)
        if self._run and self._run.model is module:  # The files would undo its training.
            options.pop("init_from", None)
        self.accelerator.setup(trainer)
        compat.apply_layer_sync(self, module)
        self.setup_optimizers(trainer)
        if len(self.optimizers) != 1:
            raise UsageError(
                f"the strategy serves one optimizer, not {len(self.optimizers)}; for several, "
                "return a farstep.AdamW for each, and use Lightning's DDPStrategy"
            )
        recipe = accept(self.optimizers[0], options)
        if self._embeds:  # Only now is the rule known.
            state = state_of(self.optimizers[0], recipe, options)
            check = partial(check_room, module, 0, None, state)
            world(self._seconds).broadcast("check the host's memory", check)
        if scaler := getattr(chosen, "scaler", None):
            scale = scaler_settings(scaler) if scaler.is_enabled() else {}
            options.setdefault("loss_scale", replace(FP16_SCALE, **scale))
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        root, self._rewinding = parts.Root(module), trainer.ckpt_path is not None
        served = servable_among(callbacks, options, self._loads_average or not self._rewinding)
        run = self._run = Run(
            "Lightning",
            module,
            self.optimizers[0],
            options,
            cast=parts.choose_cast(chosen.precision, callbacks, served),
            device=self.root_device,
            root=root,
            sync_buffers=compat.broadcasts_buffers(self),
            rewinding=self._rewinding,
            follows=self._run,
        )
        widen_averages(callbacks, module)
        # Nothing is left to move or cast, but the module keeps a note of both.
        chosen.convert_module(module).to(self.root_device)
        self.model = root
        self.precision_plugin = self._fitted(parts.ServedPrecision)(chosen, run, self._step)
        self._undo.callback(compat.put_back, self, chosen, module)
        self.optimizers = [run.optimizer]
        self._loop = Loop(trainer, run, self._undo, served)
        self._average = ServedAverage(served, module, run, self._undo) if served else None
        if run.replay:
            parts.refuse_rate_finder(callbacks, options["job"], run.replay.step)
            self._loop.start_before(run.replay.parts["position"])

    # Stepping

    def process_dataloader(self, dataloader: object) -> object:
        # Lightning begins the first epoch's draws straight after this.
        module = self.lightning_module
        if module and compat.training_loaders(module.trainer) is None:
            self._first_order = order_of([dataloader])
        return dataloader

    def on_train_start(self) -> None:
        assert self._loop
        self._loop.order = self._first_order

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        assert self._loop
        assert self.model
        self.model.training = True  # After validating, Lightning resets only the module within.
        assert self._run
        self._run.check_optimizers(self.optimizers)
        self._loop.note_batch()

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        assert self._run
        with self._run.accumulating():
            yield

    def _step(self) -> None:
        assert self._run
        assert self._loop
        assert self.lightning_module
        self._run.check_optimizers(self.optimizers)
        with self._average.stepping() if self._average else nullcontext():
            self._run.step(self.lightning_module.trainer.global_step + 1, self._loop.position)

    def teardown(self) -> None:
        """The job stays open, for `trainer.save_checkpoint`."""
        self._undo.close()
        if self._run:
            with suppress(Error):  # Whatever has ended the training is being raised already.
                self._run.optimizer.synchronize()
            # Lightning moves the module to the CPU, and a gradient that has left cannot go along.
            self._run.model.zero_grad()
        # Moving a module that was never filled would hide the reason behind another error.
        unfilled = any(p.is_meta for p in (self.model.parameters() if self.model else ()))
        if not unfilled and not self._streams:
            super().teardown()

    def on_train_end(self) -> None:
        self.farstep.synchronize()

    # Checkpoints

    @property
    def checkpoint_io(self) -> Any:
        if not compat.given_checkpoint_io(self):
            compat.set_checkpoint_io(self, self._fitted(parts.LeanCheckpointIO)())
        return super().checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: Any) -> None:
        compat.set_checkpoint_io(self, io)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._run:
            self._run.synchronize()
        # Only the first rank writes, and a streamed module's is a copy.
        return (
            {}
            if self._streams and not self.is_global_zero
            else super().lightning_module_state_dict()
        )

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """Collective. What the file holds in the state's place."""
        assert self._run
        assert self._loop
        loops = world(self._seconds).all_gather("save a checkpoint", self._loop.for_checkpoint())
        trained = sorted(self._run.trained_names())
        own = {LIGHTNING_STAMP: self._run.stamp, "loops": list(loops.values()), "trained": trained}
        return own | {_SERVED_AVERAGE: self._average is not None} | stand_in_state(self._run)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        """The file always names a state that is whole, even while it is being replaced."""
        own = _own_entry(checkpoint)
        if own and self._run:
            parse_folder(filepath)
            self._run.save(state_beside(Path(filepath), own[LIGHTNING_STAMP])).wait()
        super().save_checkpoint(checkpoint, filepath, storage_options)
        if own and self.is_global_zero:
            current = state_beside(Path(filepath), own[LIGHTNING_STAMP])
            for older in set(current.parent.iterdir()) - {current}:
                shutil.rmtree(older, ignore_errors=True)

    def remove_checkpoint(self, filepath: str | Path) -> None:
        super().remove_checkpoint(filepath)
        if self.is_global_zero:
            shutil.rmtree(state_beside(Path(filepath), "").parent, ignore_errors=True)

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> Any:
        checkpoint = super().load_checkpoint(checkpoint_path, weights_only)
        self._loads_average = bool((_own_entry(checkpoint) or {}).get(_SERVED_AVERAGE))
        if self._fitting and (own := _own_entry(checkpoint)):
            stamp = own[LIGHTNING_STAMP]
            self._source = state_beside(Path(checkpoint_path).resolve(), stamp)
            check_saved(self._source, stamp)
            if stamp and not stamp.startswith(f"step {checkpoint['global_step']} "):
                raise CheckpointError(
                    f"{checkpoint_path} mixes two points in time: the loop is at step "
                    f"{checkpoint['global_step']}, and the optimizer's state is of {stamp}"
                )
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._fitting and (own := _own_entry(checkpoint)):
            # The masters will provide these, so their pages of the file are never read.
            present = super().lightning_module_state_dict()
            stay = {name: present[name] for name in own["trained"] if name in present}
            checkpoint = {"state_dict": {**checkpoint["state_dict"], **stay}}
        super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self._run
        assert self._loop
        if own := _own_entry(checkpoint):
            self._run.load(self._source)
            # The rate finder loads one too, and puts the loop back by itself.
            if self._rewinding and len(own["loops"]) == self.world_size:
                self._loop.start_after(own["loops"][self.global_rank])
        else:
            super().load_optimizer_state_dict(checkpoint)

    @property
    def _streams(self) -> bool:
        """Then the module's weights are on the servers, and it stays on its device."""
        return bool(self._run and self._run.streaming and self._run.model is self.lightning_module)

    @property
    def _fitting(self) -> bool:
        module = self.lightning_module
        return module is not None and module.trainer.state.fn == "fit"


def _own_entry(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    entries = checkpoint.get("optimizer_states", ())
    return next((entry for entry in entries if LIGHTNING_STAMP in entry), None)
