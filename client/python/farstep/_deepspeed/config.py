"""What a DeepSpeed config asks for, in Farstep's terms."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from .._settings import LossScale
from .._streaming.start import SoftBudget
from .file import Source
from .keys import ZERO
from .optimizer import read_optimizer
from .reader import Reader, flag, number, numbers, one_of, whole
from .schedule import KINDS, Schedule

# Among the options: what accumulate_on was by default, for runs that have no record of their own.
EARLIER_PLACE = "earlier default of accumulate_on"
_log = logging.getLogger("farstep")
_PLACE = one_of("cpu", "nvme", "none")


def _folder(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("the path of a folder")
    return value


class Config:
    """`native` is the model's dtype, which an "auto" precision keeps unless `auto` has another.

    `remote` says that the job has servers, and no embedded one.
    """

    def __init__(
        self,
        source: Source,
        auto: Mapping[str, Any],
        ranks: int,
        *,
        bound: Mapping[str, str] | None = None,
        native: torch.dtype | None = None,
        remote: bool = False,
    ) -> None:
        reader = Reader(source, auto, bound or {})
        self.options: dict[str, Any] = {}  # Farstep's own.
        self._read_precision(reader, native)
        self._read_zero(reader, ranks)
        self._read_nvme(reader, remote)
        self._read_batches(reader, ranks)
        self.max_grad_norm = reader.take("gradient_clipping", number, 1.0)
        block = self.optimizer = read_optimizer(reader) if reader.has("optimizer.") else None
        lr = block.arguments["lr"] if block else reader.given("optimizer.params.lr")
        self.schedule = _read_schedule(reader, lr) if reader.has("scheduler.") else None
        self.lr: float | None = lr or (
            max(self.schedule.high, default=None) if self.schedule else None
        )
        self.report = reader.finish()

    def log(self) -> None:
        reasons: dict[str, list[str]] = {}
        for entry in self.report:
            if entry.verdict == "not needed":
                reasons.setdefault(entry.note, []).append(entry.key)
        lines = [f"\n  {', '.join(keys)}: {reason}" for reason, keys in reasons.items()]
        if lines:
            _log.warning("Farstep does not need these keys of DeepSpeed's:%s", "".join(lines))

    def _read_precision(self, reader: Reader, native: torch.dtype | None) -> None:
        chosen = any(reader.given(f"{block}.enabled") for block in ("fp16", "bf16"))
        kept = None if chosen else native
        fp16 = reader.take("fp16.enabled", flag, False, auto=kept is torch.float16)
        bf16 = reader.take("bf16.enabled", flag, False, auto=kept is torch.bfloat16 and not fp16)
        if fp16 and bf16:
            reader.refuse("fp16.enabled", "bf16 is enabled too")
        self.dtype = torch.float16 if fp16 else torch.bfloat16 if bf16 else None
        self.cast_inputs = fp16 and reader.take("fp16.auto_cast", flag, False)
        if not bf16:
            reader.pass_over("bf16.", "bf16 is not enabled")
        elif reader.take("bf16.bf16_optimizer_states", flag, False):
            self.options["moments"] = "bf16"
            reader.pass_over("bf16.bf16_master_", "the masters stay fp32, beside bf16 moments")
        if not fp16:
            reader.pass_over("fp16.", "fp16 is not enabled")
        elif static := reader.take("fp16.loss_scale", number, 0.0):
            self.options["loss_scale"] = static
            for name in (
                "initial_scale_power",
                "loss_scale_window",
                "hysteresis",
                "min_loss_scale",
            ):
                reader.pass_over(f"fp16.{name}", "the loss scale is static")
        else:
            power = reader.take("fp16.initial_scale_power", partial(whole, least=-100), 16)
            if power > 100:
                reader.refuse("fp16.initial_scale_power", "it must be at most 100")
            initial = 2.0 ** min(power, 100)
            minimum = reader.take("fp16.min_loss_scale", number, 1.0)
            self.options["loss_scale"] = LossScale(
                initial=initial,
                window=reader.take("fp16.loss_scale_window", whole, 1000),
                hysteresis=max(1, reader.take("fp16.hysteresis", partial(whole, least=0), 2)),
                minimum=min(max(minimum, 2.0**-100), initial),
            )

    def _read_zero(self, reader: Reader, ranks: int) -> None:
        # At first the whole block was a truth value, which meant stage 1.
        oldest = int(reader.take(ZERO[:-1], flag, False))
        stage = reader.take(f"{ZERO}stage", partial(whole, least=0), oldest, auto=2)
        if stage > 3:
            reader.refuse(f"{ZERO}stage", "it must be 0, 1, 2 or 3")
        self.stage = stage
        if stage < 2:
            self.options[EARLIER_PLACE] = "trainer"
        streams = reader.take(f"{ZERO}offload_param.device", _PLACE, "none") != "none"
        streams = (reader.take(f"{ZERO}cpu_offload_param", flag, False) or streams) and stage == 3
        if streams:
            live = reader.take(f"{ZERO}stage3_max_live_parameters", number, 1e9)
            ahead = reader.take(f"{ZERO}stage3_prefetch_bucket_size", number, 5e7)
            width = self.dtype.itemsize if self.dtype else 4
            self.options["device_memory"] = SoftBudget(min(max(1, width * (live + ahead)), 2**52))
            reader.pass_over(f"{ZERO}stage3_max_reuse", "layers are kept while the budget allows")
        self.shard = stage == 3 and ranks > 1 and not streams
        served = "the state is on the servers in any case"
        reader.take(f"{ZERO}cpu_offload", flag, False, note=served)
        self.options["pin_memory"] = reader.take(f"{ZERO}offload_optimizer.pin_memory", flag, True)

    def _read_nvme(self, reader: Reader, remote: bool) -> None:
        """Streamed weights come from the server too, so one folder serves both kinds of offload."""
        for block in (f"{ZERO}offload_optimizer.", f"{ZERO}offload_param."):
            path = f"{block}nvme_path"
            if reader.take(f"{block}device", _PLACE, "none") != "nvme":
                reader.pass_over(path, "the device is not nvme")
            elif remote:
                reader.pass_over(path, "the servers use the disk of their own --spill-dir")
            elif "spill" in self.options:
                reader.pass_over(path, "the weights share offload_optimizer's folder")
            elif reader.has(path):
                self.options["spill"] = reader.take(path, _folder, "", auto=...)
            else:
                reader.refuse(path, "it is missing, and the device is nvme")

    def _read_batches(self, reader: Reader, ranks: int) -> None:
        """Any two of the three give the third."""
        total: int | None = reader.take("train_batch_size", whole, None)
        micro: int | None = reader.take("train_micro_batch_size_per_gpu", whole, None)
        passes: int | None = reader.take("gradient_accumulation_steps", whole, None)
        self.passes = passes or (max(1, total // (micro * ranks)) if total and micro else 1)
        self.micro_batch = micro or (total and max(1, total // (self.passes * ranks)))
        if total and self.micro_batch and total != self.micro_batch * self.passes * ranks:
            reader.refuse(
                "train_batch_size",
                f"it is not the micro-batch times the accumulation steps times the ranks, "
                f"{self.micro_batch} x {self.passes} x {ranks}",
            )


def _read_schedule(reader: Reader, lr: float | None) -> Schedule | None:
    kind = reader.take("scheduler.type", one_of(*KINDS), "")
    if not kind:
        reader.refuse("scheduler.type", f"it must be {' or '.join(KINDS)}")
        reader.pass_over("scheduler.", "")
        return None

    def take(name: str, *args: Any, **options: Any) -> Any:
        return reader.take(f"scheduler.params.{name}", *args, **options)

    common: dict[str, Any] = {
        "kind": kind,
        "warmup": take("warmup_num_steps", partial(whole, least=0), 1000, auto=...),
        "logarithmic": take("warmup_type", one_of("log", "linear"), "log") == "log",
    }
    if kind != "WarmupLR":
        common["total"] = take("total_num_steps", whole, 0, auto=...)
        if not common["total"]:
            reader.refuse("scheduler.params.total_num_steps", "it is missing")
    if kind == "WarmupCosineLR":
        low, floor = take("warmup_min_ratio", number, 0.0), take("cos_min_ratio", number, 1e-4)
        return Schedule(**common, low=(low,), floor=floor)
    high = take("warmup_max_lr", numbers, () if kind == "WarmupLR" else (1e-3,), auto=lr or ...)
    return Schedule(**common, low=take("warmup_min_lr", numbers, (0.0,)), high=high)
