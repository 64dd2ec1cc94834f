"""The same config, model and data, through DeepSpeed and through Farstep."""

import os
import shutil
import uuid
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from loops import (
    CLIP,
    DECAY,
    LR,
    PASSES,
    Plan,
    need_package,
    samples,
    spawn,
    tiny_gpt,
    train,
    whole,
    world,
)
from small_runs import Small
from torch.utils.data import default_collate

import farstep
from devices import also_on_gpu
from farstep._zero import command
from tensors import STATE
from zero.zero_runs import BF16_STATE, import_deepspeed

STEPS = 6


def config_of(stage, optimizer="AdamW", **more):
    adam = {"lr": LR, "weight_decay": DECAY, "eps": 1e-6, "torch_adam": True}
    return {
        "optimizer": {"type": optimizer, "params": {**adam, "adam_w_mode": optimizer == "AdamW"}},
        "scheduler": {
            "type": "WarmupCosineLR",
            "params": {"warmup_num_steps": 3, "warmup_min_ratio": 0.1, "total_num_steps": 9},
        },
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
        "gradient_clipping": CLIP,
        "gradient_accumulation_steps": PASSES,
        "train_micro_batch_size_per_gpu": 2,
        **more,
    }


def deepspeed_module():
    if not dist.is_initialized():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return import_deepspeed()


def go_on(engine, until=STEPS):
    """Returns the loss of each pass, and the rate and the norm of each step."""
    rank, ranks = world()
    losses, rates, norms = [], [], []
    for step in range(engine.global_steps, until):
        rates += engine.get_lr()
        for index in range(step * PASSES, (step + 1) * PASSES):
            torch.manual_seed(index)
            batch = default_collate((2 * samples())[rank::ranks][2 * index : 2 * index + 2])
            loss = engine(**{key: value.to(engine.device) for key, value in batch.items()}).loss
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
        norms.append(float(engine.get_global_grad_norm()))
    return losses, rates, norms


def assert_in_step(ours, theirs, tolerance):
    for mine, expected, factor in zip(ours, theirs, (1, 1e-6, 10), strict=True):
        assert mine == pytest.approx(expected, rel=tolerance * factor)


def matches_and_takes_over(config, folder, tolerance):
    model = tiny_gpt()
    trainable = [p for p in model.parameters() if p.requires_grad]
    theirs = deepspeed_module().initialize(model=model, model_parameters=trainable, config=config)[
        0
    ]
    early = go_on(theirs, 3)
    theirs.save_checkpoint(folder / "theirs")
    late = go_on(theirs)

    ours = farstep.from_deepspeed_config(tiny_gpt(), config)
    assert_in_step(go_on(ours, 3), early, tolerance)
    assert_in_step(go_on(ours), late, tolerance)
    sharded = config["zero_optimization"]["stage"] == 3
    assert {hasattr(p, "placements") for p in ours.parameters()} == {sharded}

    with pytest.raises(farstep.CheckpointError, match="farstep checkpoint import"):
        ours.load_checkpoint(folder / "theirs")
    if world()[0] == 0:
        assert command.main([str(folder / "theirs"), str(folder / "imported")]) == 0
    heir = farstep.from_deepspeed_config(tiny_gpt(), config)
    heir.load_checkpoint(folder / "imported")
    assert_in_step(go_on(heir), late, tolerance)


@also_on_gpu(ranks=[2])
@pytest.mark.parametrize(
    ("ranks", "config", "tolerance"),
    [
        (1, config_of(1, "Adam"), 1e-4),
        (2, config_of(2, bf16={"enabled": True}), 1e-2),
        (2, config_of(3), 1e-4),
    ],
)
def test_it_trains_in_step_with_deepspeed(ranks, config, tolerance, rank_servers, tmp_path):
    need_package("deepspeed")
    options = {"config": config, "folder": tmp_path, "tolerance": tolerance}
    spawn(matches_and_takes_over, ranks, rank_servers, **options)


def follows_other_optimizers():
    import lion_pytorch

    def config_with(kind, bf16=None, **params):
        block = {"type": kind, "params": {"lr": LR, "weight_decay": DECAY, **params}}
        more = {"zero_allow_untested_optimizer": True, "bf16": bf16 or {}}
        return config_of(2, **more) | {"optimizer": block}

    def compare(config, tolerance=1e-4, make=None):
        model, library = Small(), deepspeed_module()
        own = {"optimizer": make(model.parameters())} if make else {}
        theirs = library.initialize(
            model=model, model_parameters=list(model.parameters()), config=config, **own
        )[0]
        ours = farstep.from_deepspeed_config(Small(), config)
        assert_in_step(go_on(ours), go_on(theirs), tolerance)
        torch.testing.assert_close(
            ours.module.state_dict(), model.state_dict(), rtol=tolerance, atol=tolerance
        )
        return ours

    compare(config_with("SGD", momentum=0.8, nesterov=True))
    compare(config_with("Adagrad", lr_decay=0.1, initial_accumulator_value=0.01))
    compare(config_with("AdamW", torch_adam=True, amsgrad=True, betas=[0.8, 0.5], eps=1e-5))
    # DeepSpeed's own would have to be compiled, and takes no sign to be 0.
    lion = partial(lion_pytorch.Lion, lr=LR, betas=(0.9, 0.999), weight_decay=DECAY)
    compare(config_with("Lion"), make=lion)
    narrow = compare(config_with("AdamW", BF16_STATE, torch_adam=True, eps=1e-3), 0.03)
    state = narrow.optimizer.read_state(narrow.head.weight)
    in_bf16 = {key for key in STATE if torch.equal(state[key], state[key].bfloat16().float())}
    assert in_bf16 == {"exp_avg", "exp_avg_sq"}


def test_other_optimizers_train_in_step_with_deepspeed(rank_servers):
    need_package("deepspeed")
    need_package("lion_pytorch")
    spawn(follows_other_optimizers, 1, rank_servers)


def saves_and_resumes(stage, folder, job):
    config = config_of(stage, fp16={"enabled": True, "initial_scale_power": 19, "hysteresis": 1})
    del config["optimizer"]

    def start(**options):
        return farstep.from_deepspeed_config(tiny_gpt(), config, auto={"lr": LR}, **options)

    def resumed(engine):
        assert engine.global_steps in (3, 4)
        losses, rates, _ = go_on(engine)
        assert (losses, rates) == (oracle[0][-len(losses) :], oracle[1][-len(rates) :])
        assert engine.transformer.passes == STEPS * PASSES
        assert 0 < engine.skipped_steps < STEPS

    oracle = go_on(start())
    first = start(job=job)
    assert first.load_checkpoint(folder) == (None, None)
    go_on(first, 3)
    first.save_checkpoint(folder, client_state={"seen": 12})
    go_on(first, 4)
    first.optimizer.close()
    engine = start(job=job, resume=True)
    resumed(engine)
    assert engine.load_checkpoint(folder) == (str(folder / "global_step3"), {"seen": 12})
    resumed(engine)
    engine.optimizer.close(delete=True)


@also_on_gpu()
@pytest.mark.parametrize(("ranks", "stage"), [(1, 0), (2, 3)])
def test_fp16_resumes_live_and_from_a_checkpoint(ranks, stage, rank_servers, tmp_path):
    spawn(
        saves_and_resumes, ranks, rank_servers, stage=stage, folder=tmp_path, job=uuid.uuid4().hex
    )


AUTO = {
    "bf16": {"enabled": "auto"},
    "optimizer": {
        "type": "AdamW",
        "params": {**dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    },
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(
            ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"
        ),
    },
    "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu", "pin_memory": False}},
    **dict.fromkeys(
        ("gradient_accumulation_steps", "gradient_clipping", "train_batch_size"), "auto"
    ),
}


def follows_the_config(plan):
    record = train(replace(plan, arguments={"deepspeed": AUTO}, precision="bf16", save_every=4))
    rates = [0, 0, LR, *(LR * (8 - step) / 6 for step in range(2, 7))]
    assert record.rates == pytest.approx(rates)
    (group,) = record.optimizer.param_groups
    assert (group["weight_decay"], record.optimizer._settings.pin_memory) == (DECAY, False)
    assert {hasattr(p, "placements") for p in record.model.parameters()} == {world()[1] > 1}
    checkpoint = plan.folder / "checkpoint-4"
    again = train(
        replace(plan, arguments={"deepspeed": AUTO}, precision="bf16", checkpoint=checkpoint)
    )
    assert (again.losses, again.rates) == (record.losses[8:], record.rates[4:])

    # Without those blocks, the Trainer's own optimizer and schedule.
    bare = train(replace(plan, arguments={"deepspeed": {"zero_optimization": {"stage": 2}}}))
    assert bare.losses == pytest.approx(train(replace(plan, kind="torch")).losses, rel=1e-4)
    with pytest.raises(
        farstep.UsageError, match=r"gradient_clipping = 2: the Trainer's max_grad_norm"
    ):
        train(replace(plan, arguments={"deepspeed": {"gradient_clipping": 2}}))


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_trainer_fills_in_auto(ranks, rank_servers, tmp_path):
    spawn(follows_the_config, ranks, rank_servers, plan=Plan("trainer", tmp_path))


def keeps_deepspeeds_habits(stage, folder):
    def start():
        model = tiny_gpt()
        model.spare = torch.nn.Parameter(torch.ones(1))
        own = [p for p in model.transformer.parameters() if p.requires_grad]
        return farstep.from_deepspeed_config(model, config_of(stage), model_parameters=own)

    expected, engine = go_on(start()), start()

    def clear(*_):
        engine.zero_grad(set_to_none=not engine.is_gradient_accumulation_boundary())
        engine.optimizer.zero_grad()

    engine.register_forward_pre_hook(clear)
    assert go_on(engine) == expected
    assert (engine.was_step_applied(), engine.train_batch_size()) == (True, 4 * engine.world_size)

    engine.save_16bit_model(folder)
    saved = torch.load(folder / "pytorch_model.bin", weights_only=True)
    wanted = {name: whole(tensor) for name, tensor in engine.module.state_dict().items()}
    torch.testing.assert_close(saved, wanted, rtol=0, atol=0)
    if stage < 3:
        engine.save_checkpoint(folder)
        engine.spare.data.zero_()
        engine.load_checkpoint(folder)
        assert engine.spare == 1

    engine(**default_collate(samples()[:2])).loss.backward()
    with pytest.raises(farstep.UsageError, match=r"must follow engine\.backward"):
        engine.step()


@pytest.mark.parametrize(("ranks", "stage"), [(1, 2), (2, 3)])
def test_zero_grad_between_passes_and_other_habits(ranks, stage, rank_servers, tmp_path):
    spawn(keeps_deepspeeds_habits, ranks, rank_servers, stage=stage, folder=tmp_path)


def takes_the_trainers_checkpoint_over(plan):
    config = {key: AUTO[key] for key in ("optimizer", "gradient_accumulation_steps")}
    config["zero_optimization"] = {"stage": 2}
    rates = train(replace(plan, arguments={"deepspeed": config}, save_every=4)).rates

    # What DeepSpeed leaves there in place of the optimizer's and the scheduler's files.
    model, checkpoint = tiny_gpt(), plan.folder / "checkpoint-4"
    trainable = [p for p in model.parameters() if p.requires_grad]
    theirs, *_ = deepspeed_module().initialize(
        model=model, model_parameters=trainable, config=config_of(2)
    )
    go_on(theirs, 4)
    theirs.save_checkpoint(checkpoint)
    for folder in (checkpoint / "farstep", plan.folder / "checkpoint-8"):
        shutil.rmtree(folder)
    for name in ("optimizer.pt", "scheduler.pt"):
        (checkpoint / name).unlink()

    plan = replace(plan, arguments={"deepspeed": config}, checkpoint=True)
    with pytest.raises(farstep.CheckpointError, match="farstep checkpoint import"):
        train(plan)
    assert command.main([str(checkpoint), str(checkpoint / "farstep")]) == 0
    assert train(plan).rates == pytest.approx(rates[4:])


def test_the_trainers_own_schedule_goes_on_after_an_import(rank_servers, tmp_path):
    spawn(takes_the_trainers_checkpoint_over, 1, rank_servers, plan=Plan("trainer", tmp_path))
