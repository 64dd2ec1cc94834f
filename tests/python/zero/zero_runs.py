"""Short runs that DeepSpeed itself trains, saves and continues. As a program, it does them all.

Each leaves its checkpoint in FOLDER/NAME, and what DeepSpeed held in FOLDER/NAME.pt.
"""

import multiprocessing
import os
import sys
from argparse import Namespace
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

from servers import CHUNK, PATIENCE

SAVED_AT, COMPARED_AT, END = 5, 9, 10
ADAM = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-6}
DECAYS = {"weight": 0.1, "bias": 0.0}
SCALE = {"initial": 256, "window": 6, "hysteresis": 2}
CPU = {"offload_optimizer": {"device": "cpu"}}


@dataclass(frozen=True)
class Run:
    stage: int
    dtype: torch.dtype
    ranks: int
    zero: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    overflows: tuple = ()
    universal: bool = False
    wrapper: str = ""  # The class that DeepSpeed is expected to choose, if it matters.


FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}
BF16_STATE = {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
RUNS = {
    "zero1_fp32": Run(1, FP32, 1),
    "zero1_fp16_two_ranks": Run(1, FP16, 2, overflows=(1, 2), universal=True),
    "bf16_optimizer": Run(1, BF16, 2, config=FP32_SUMS, universal=True, wrapper="BF16_Optimizer"),
    "zero2_bf16_offload": Run(2, BF16, 1, CPU, universal=True),
    "zero2_fp16_round_robin": Run(2, FP16, 2, {**CPU, "round_robin_gradients": True}, {}, (1, 6)),
    "zero2_aligned": Run(2, BF16, 2, {"parameter_alignment": True}, universal=True),
    "zero2_elastic": Run(2, FP32, 2, {"elastic_checkpoint": True}),
    "zero2_unzipped": Run(2, BF16, 1, config={"checkpoint": {"checkpoint_serialization": False}}),
    "zero3_bf16": Run(3, BF16, 1),
    "zero3_fp32_sub_groups": Run(3, FP32, 2, {"sub_group_size": 20}, universal=True),
    "zero3_fp16_offload": Run(3, FP16, 2, {**CPU, "sub_group_size": 20}, {}, (1, 2), True),
}


class Part(torch.nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(shape))
        self.bias = torch.nn.Parameter(torch.randn(shape[:1]))

    def forward(self, step):
        return sum((p.float() * gradient(step, p.shape)).sum() for p in (self.weight, self.bias))


def gradient(step, shape):
    """Exact in 16 bits and when averaged, so that only the optimizers can differ."""
    generator = torch.Generator().manual_seed(1000 * step + shape.numel())
    return torch.randint(-15, 16, shape, generator=generator) / 64


class Model(torch.nn.Module):
    """Its sizes are odd, so that all need padding, and two ranks meet within a chunk."""

    def __init__(self):
        super().__init__()
        self.embed, self.large, self.single = Part(7, 5), Part(3, CHUNK // 2 + 1), Part(1)
        self.frozen, self.head = Part(2, 3).requires_grad_(False), Part(7, 5)
        self.head.weight = self.embed.weight
        self.register_buffer("positions", torch.arange(3))

    def forward(self, step, overflow):
        return sum(part(step) for part in self.children()) * (torch.inf if overflow else 1)


def trained(model):
    return [(name, p) for name, p in model.named_parameters() if p.requires_grad]


def state_of(engine):
    from deepspeed import utils

    # Left alone, stages 1 and 2 show the moments of the first group only.
    getattr(engine.optimizer, "_relink_hp_params_optimizer_state", lambda: None)()
    return {
        name: {
            "master": utils.safe_get_full_fp32_param(p).detach().clone(),
            "exp_avg": utils.safe_get_full_optimizer_state(p, "exp_avg").clone(),
            "exp_avg_sq": utils.safe_get_full_optimizer_state(p, "exp_avg_sq").clone(),
        }
        for name, p in trained(engine.module)
    }


def start(model, stage, zero=None, groups=None, **config):
    import deepspeed

    # DeepSpeed's own Adam only where it insists on it, since each kind has to be compiled.
    adam = {**ADAM, "torch_adam": "offload_optimizer" not in (zero or {})}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "optimizer": {"type": "AdamW", "params": adam},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 2 * CHUNK,
            "allgather_bucket_size": 2 * CHUNK,
            **(zero or {}),
        },
        **config,
    }
    groups = groups or [p for _, p in trained(model)]
    return deepspeed.initialize(model=model, model_parameters=groups, config=config)[0]


def take_step(engine, step, overflow=False):
    engine.backward(engine(step, overflow))
    engine.step()


def train(folder, run):
    model = Model().to(run.dtype)
    groups = [
        {"params": [p for name, p in trained(model) if name.endswith(kind)], "weight_decay": decay}
        for kind, decay in DECAYS.items()
    ]
    fp16 = {
        "enabled": run.dtype is FP16,
        "initial_scale_power": SCALE["initial"].bit_length() - 1,
        "loss_scale_window": SCALE["window"],
        "hysteresis": SCALE["hysteresis"],
    }
    bf16 = {"enabled": run.dtype is BF16}
    engine = start(model, run.stage, run.zero, groups, fp16=fp16, bf16=bf16, **run.config)
    assert run.wrapper in type(engine.optimizer).__name__
    if run.zero.get("round_robin_gradients"):
        # DeepSpeed's accessors overlook that it has reordered the tensors.
        with patch.object(
            engine.optimizer, "bit16_groups", engine.optimizer.round_robin_bit16_groups
        ):
            engine.optimizer._link_all_hp_params()
    record = {"scales": {}}
    for step in range(END):
        if step == SAVED_AT:
            engine.save_checkpoint(folder)
        if step in (SAVED_AT, COMPARED_AT):
            record[step] = state_of(engine)
        take_step(engine, step, step in run.overflows)
        record["scales"][step] = engine.optimizer.loss_scale if run.dtype is FP16 else 1
    if dist.get_rank() == 0:
        torch.save(record, folder.with_suffix(".pt"))


def save_oddities(folder):
    """On one rank."""
    engine = start(Model(), 2)
    engine.save_checkpoint(folder / "unstepped")
    torch.save({name: p.data for name, p in trained(engine.module)}, folder / "unstepped.pt")
    engine = start(Model().bfloat16(), 2, bf16=BF16_STATE)
    take_step(engine, 0)
    engine.save_checkpoint(folder / "bf16_state")
    (state,) = engine.optimizer.optimizer.state.values()
    arrays = {"master": engine.optimizer.single_partition_of_fp32_groups[0].detach(), **state}
    torch.save(arrays, folder / "bf16_state.pt")
    amsgrad = {"type": "Adam", "params": {"torch_adam": True, "amsgrad": True}}
    coupled = {"type": "Adam", "params": {"adam_w_mode": False, "bias_correction": False}}
    for name, stage, config in (
        ("coupled", 2, {"optimizer": coupled, "zero": CPU}),
        ("sgd", 2, {"optimizer": {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9}}}),
        ("radam", 2, {"optimizer": {"type": "RAdam"}}),
        ("amsgrad", 3, {"optimizer": amsgrad}),
        ("without_zero", 0, {}),
    ):
        engine = start(Model(), stage, zero_allow_untested_optimizer=True, **config)
        take_step(engine, 0)
        engine.save_checkpoint(folder / name)


def save_split_models(folder):
    """On two ranks."""
    from deepspeed.moe.layer import MoE
    from deepspeed.pipe import PipelineModule

    experts = MoE(3, torch.nn.Linear(3, 3), num_experts=2, ep_size=2)
    start(experts, 2).save_checkpoint(folder / "experts")

    # Last, since its layout of the ranks stays in force.
    layers = [torch.nn.Linear(3, 3) for _ in range(2)]
    pipeline = PipelineModule(layers, 2, loss_fn=torch.nn.MSELoss(), partition_method="uniform")
    engine = start(pipeline, 1)
    engine.train_batch(iter([(torch.ones(1, 3), torch.zeros(1, 3))]))
    engine.save_checkpoint(folder / "pipeline")
    torch.save(state_of(engine), folder / f"pipeline_{dist.get_rank()}.pt")


def rank_main(folder, rank, ranks):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    store = dist.FileStore(str(folder / f"store_{ranks}"), ranks)
    patience = timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=patience)
    torch.manual_seed(int(os.environ.get("FARSTEP_TEST_SEED", "0")))
    for name, run in RUNS.items():
        if run.ranks == ranks:
            train(folder / name, run)
    (save_oddities if ranks == 1 else save_split_models)(folder)


def make_universal(folder):
    from deepspeed.checkpoint import ds_to_universal

    arguments = Namespace(
        input_folder=str(folder / (folder / "latest").read_text()),
        output_folder=f"{folder}_universal/merged",
        num_extract_workers=1,
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=True,
    )
    ds_to_universal.main(arguments)


def import_deepspeed():
    os.environ.update(
        DS_ACCELERATOR=os.environ.get("FARSTEP_TEST_DEVICE", "cpu"), GLOO_SOCKET_IFNAME="lo"
    )
    import deepspeed

    # DeepSpeed allows fp16 only on CPUs that multiply such matrices fast, and none are here.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    # Gloo serves as well as its shared-memory collectives, and needs no compiling.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def main(folder):
    torch.set_num_threads(1)
    import_deepspeed().ops.op_builder.CPUAdamBuilder().load()
    # The ranks are forked, since all of the above takes seconds.
    fork = multiprocessing.get_context("fork")
    ranks = [
        fork.Process(target=rank_main, args=(folder, rank, size), daemon=True)
        for rank, size in ((0, 1), (0, 2), (1, 2))
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
        assert process.exitcode == 0
    sound = [name for name, run in RUNS.items() if run.universal]
    for name in (*sound, "pipeline", "zero2_fp16_round_robin"):
        make_universal(folder / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
