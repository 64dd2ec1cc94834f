"""One small fine-tuning run, written for each framework as its users would, with or without us."""

import gc
import importlib.util
import os
import signal
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.optim import optimizer as hooks
from torch.utils.data import DataLoader

import devices
import farstep
from ranks.launch import launch

FRAMEWORKS = ("trainer", "accelerate", "lightning")
BATCH, PASSES, STEPS_AN_EPOCH = 2, 2, 3
LR, DECAY, CLIP = 0.02, 0.1, 0.5


@dataclass
class Plan:
    """`kind` is "farstep", "torch", or "plain" for a farstep.AdamW in the framework's own loop."""

    framework: str
    folder: Path
    kind: str = "farstep"
    precision: str = "fp32"
    variant: str = ""  # "fsdp", "peft" or both.
    steps: int = 8
    save_every: int = 0
    checkpoint: Path | bool | None = None
    kill_at: int = 0  # As soon as the servers have that step.
    overflow_at: int = 0  # On the last rank.
    options: dict = field(default_factory=dict)
    arguments: dict = field(default_factory=dict)  # The framework's own.
    build: object = None
    own_place: bool = False  # Accelerate is not asked for the epoch.
    left_out: tuple = ()  # Trainable tensors that the optimizer is not given.
    optimizer: object = None  # Makes one of the parameters, in AdamW's place.


@dataclass
class Record:
    losses: list = field(default_factory=list)
    rates: list = field(default_factory=list)
    reports: list = field(default_factory=list)
    norms: list = field(default_factory=list)  # As the framework tells them.
    model: object = None
    optimizer: object = None
    driver: object = None

    def state(self):
        """Each trained tensor's master and moments, and the model's other tensors."""
        state = {}
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if not tensor.requires_grad:
                state[name] = whole(tensor)
            elif isinstance(self.optimizer, farstep.Optimizer):
                state[name] = self.optimizer.read_state(tensor)
            else:
                own = {"master": tensor, **self.optimizer.state[tensor]}
                state[name] = {k: int(v) if k == "step" else whole(v) for k, v in own.items()}
        return state


def whole(tensor):
    full = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return full.detach().to("cpu", copy=True)


def world():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _enter(rank, body, options):
    size = dist.get_world_size()
    if size == 1:
        dist.destroy_process_group()
    else:
        names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        names |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1, "TORCHELASTIC_RUN_ID": "test"}
        os.environ.update({name: str(value) for name, value in names.items()})
    os.environ["OMP_NUM_THREADS"] = "1"
    gc.freeze()  # The frameworks collect often, and would go through all that has been imported.
    body(**options)
    if dist.is_initialized():
        dist.barrier()


def need_package(name):
    """The GPU bundle runs with what its host has."""
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"needs the package {name}")


def spawn(body, ranks, servers, expect="", **options):
    """Runs `body(**options)` on fresh processes, as torchrun or plain Python would."""
    if plan := options.get("plan"):
        need_package({"trainer": "transformers"}.get(plan.framework, plan.framework))
        if "peft" in plan.variant:
            need_package("peft")
    options = {"body": body, "options": options}
    outcomes = launch(_enter, [ranks], servers, fail_fast=not expect, options=options)
    for rank, outcome in outcomes.items():
        assert outcome.error == expect, f"rank {rank}: {outcome.trace or outcome.error}"


def tiny_gpt(variant=""):
    """It has dropout, a tied head, a frozen tensor and a buffer that training changes."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(1)
    sizes = {"vocab_size": 40, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.transformer.wpe.requires_grad_(False)
    if "peft" in variant:
        from peft import LoraConfig, get_peft_model

        lora = LoraConfig(r=4, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
        return get_peft_model(model, lora)
    model.transformer.register_buffer("passes", torch.zeros(()))

    def count(module, *_):
        module.passes += module.training

    model.transformer.register_forward_pre_hook(count)
    return model


def samples():
    count = BATCH * PASSES * STEPS_AN_EPOCH * world()[1]
    rows = ((torch.arange(8) * (1 + row % 3) + row) % 13 for row in range(count))
    return [{"input_ids": row, "labels": row} for row in rows]


def warm_up_and_decay(optimizer, every=1):
    return torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step // every + 1) / 2, 1 - step // every / 12)
    )


def adamw(plan, model):
    trainable = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    trainable = [entry for entry in trainable if entry[0] not in plan.left_out]
    if plan.optimizer:
        return plan.optimizer([p for _, p in trainable])
    if plan.kind == "plain":
        return farstep.AdamW(trainable, lr=LR, weight_decay=DECAY, **plan.options)
    return torch.optim.AdamW([p for _, p in trainable], lr=LR, weight_decay=DECAY)


def train(plan):
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.pop("ACCELERATE_USE_FSDP", None)
    record = Record(model=(plan.build or tiny_gpt)(plan.variant))
    rank, ranks = world()

    def after_forward(module, _, output):
        if not module.training:
            return
        record.losses.append(output.loss.item())
        if len(record.rates) + 1 == plan.overflow_at and rank == ranks - 1:
            output.loss.register_hook(lambda gradient: gradient * torch.inf)

    def after_step(optimizer, *_):
        record.optimizer = optimizer
        record.rates.append(float(optimizer.param_groups[0]["lr"]))
        record.reports.append(getattr(optimizer, "last_step", None))
        if len(record.rates) == plan.kill_at:
            if ranks > 1:
                dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    with ExitStack() as stack:
        stack.enter_context(record.model.register_forward_hook(after_forward))
        stack.enter_context(hooks.register_optimizer_step_post_hook(after_step))
        torch.manual_seed(2)
        globals()[f"_with_{plan.framework}"](plan, record)
    return record


def _with_trainer(plan, record):
    import transformers

    import farstep.transformers

    library = farstep.transformers if plan.kind == "farstep" else transformers
    settings = {
        "use_cpu": not devices.on_gpu(),
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": PASSES,
        "learning_rate": LR,
        "weight_decay": DECAY,
        "max_grad_norm": CLIP,
        "warmup_steps": 2,
        "max_steps": plan.steps,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_strategy": "steps" if plan.save_every else "no",
        "save_steps": plan.save_every or 500,
        "bf16": plan.precision == "bf16",
        "fp16": plan.precision == "fp16",
        "fsdp": "fsdp" in plan.variant,
        "disable_tqdm": True,
        "report_to": "none",
    }
    arguments = library.TrainingArguments(plan.folder, **settings | plan.arguments)
    extra = plan.options if plan.kind == "farstep" else {}
    if plan.kind == "plain":
        decaying = transformers.Trainer.get_decay_parameter_names(None, record.model)
        named = [entry for entry in record.model.named_parameters() if entry[1].requires_grad]
        groups = [
            {"params": [e for e in named if e[0] in decaying], "weight_decay": DECAY},
            {"params": [e for e in named if e[0] not in decaying], "weight_decay": 0},
        ]
        extra = {"optimizers": (farstep.AdamW(groups, lr=LR, **plan.options), None)}
    if plan.left_out or plan.optimizer:
        extra = {**extra, "optimizers": (adamw(plan, record.model), None)}
    data = {"train_dataset": samples(), "eval_dataset": samples()[:4]}
    trainer = record.driver = library.Trainer(record.model, arguments, **data, **extra)
    trainer.train(plan.checkpoint)
    record.norms = [e["grad_norm"] for e in trainer.state.log_history if "grad_norm" in e]


def _with_accelerate(plan, record):
    import accelerate

    import farstep.accelerate

    settings = {
        "cpu": not devices.on_gpu(),
        "gradient_accumulation_steps": PASSES,
        **plan.arguments,
    }
    settings["mixed_precision"] = plan.precision.replace("fp32", "no")
    if "fsdp" in plan.variant:
        settings["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
        )
    if plan.kind == "farstep":
        accelerator = farstep.accelerate.Accelerator(**settings, **plan.options)
    else:
        accelerator = accelerate.Accelerator(**settings)
    record.driver = accelerator
    optimizer = adamw(plan, record.model)
    # Accelerate steps a scheduler once for each rank.
    scheduler = warm_up_and_decay(optimizer, every=world()[1])
    loader = DataLoader(samples(), BATCH, shuffle=True)
    model, optimizer, loader, scheduler = accelerator.prepare(
        record.model, optimizer, loader, scheduler
    )
    if plan.checkpoint:
        accelerator.load_state(plan.checkpoint)
    step = getattr(accelerator, "completed_steps", 0)
    for _ in range(0 if plan.own_place else getattr(accelerator, "epoch", 0), 100):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_(model.parameters(), CLIP)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                step += 1
                record.norms.append(norm.item())
                if plan.save_every and step % plan.save_every == 0:
                    accelerator.save_state(plan.folder / f"checkpoint-{step}")
                if step == plan.steps:
                    return


def quiet():
    """Arguments of a short run of Lightning's Trainer."""
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return {"accelerator": devices.current().type, "max_steps": 3, **dict.fromkeys(off, False)}


def lightning_module(network, make_optimizer):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network

        def on_fit_start(self):
            # Lightning makes its DDP wrapper on a side stream, for which nothing waits.
            if devices.on_gpu() and not hasattr(type(self.trainer.strategy), "farstep"):
                torch.cuda.synchronize()

        def training_step(self, batch):
            return self.network(**batch).loss

        def validation_step(self, batch):
            self.log("loss", self.network(**batch).loss, batch_size=BATCH, sync_dist=True)

        def configure_optimizers(self):
            optimizer = make_optimizer(self.network)
            return [optimizer], [{"scheduler": warm_up_and_decay(optimizer), "interval": "step"}]

    return Module()


def _with_lightning(plan, record):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins import MixedPrecision

    from farstep.lightning import FarstepStrategy

    settings = {
        "accelerator": devices.current().type,
        "devices": world()[1],
        "strategy": FarstepStrategy(**plan.options) if plan.kind == "farstep" else "ddp",
        "accumulate_grad_batches": PASSES,
        "gradient_clip_val": CLIP,
        "max_steps": plan.steps,
        "logger": False,
        "enable_checkpointing": bool(plan.save_every),
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    if plan.precision != "fp32":
        precision = "16-mixed" if plan.precision == "fp16" else "bf16-mixed"
        scaler = torch.amp.GradScaler(devices.current().type) if plan.precision == "fp16" else None
        settings["plugins"] = [MixedPrecision(precision, devices.current().type, scaler)]
    if plan.save_every:
        naming = {"filename": "checkpoint-{step}", "auto_insert_metric_name": False}
        every = {"every_n_train_steps": plan.save_every, "save_top_k": -1}
        settings["callbacks"] = [ModelCheckpoint(plan.folder, **naming, **every)]
    trainer = record.driver = lightning.Trainer(**settings | plan.arguments)
    module = lightning_module(record.model, partial(adamw, plan))
    loader = DataLoader(samples(), BATCH, shuffle=True)
    validation = DataLoader(samples()[:4], BATCH) if not plan.save_every else None
    trainer.fit(module, loader, validation, ckpt_path=plan.checkpoint)


def checkpoint_of(framework, folder, step):
    return folder / f"checkpoint-{step}{'.ckpt' if framework == 'lightning' else ''}"
