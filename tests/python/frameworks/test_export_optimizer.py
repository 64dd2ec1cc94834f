"""`checkpoint export --optimizer`: the stock framework goes on where Farstep's run was saved."""

import argparse
import os
import zipfile
from dataclasses import replace
from unittest import mock

import loops
import pytest
import torch
import torch.distributed as dist
from exports import export, forget_description, plan_for, refusal
from loops import FRAMEWORKS, Plan, checkpoint_of, spawn, tiny_gpt, train, world
from safetensors.torch import load_file
from test_training import assert_same_run
from torch import nn
from torch.optim import optimizer as hooks

import farstep
from farstep._frameworks.stamps import read_stamp
from released import stored
from servers import run_command
from tensors import randn, step_with


def without_dropout(variant):
    model = tiny_gpt(variant)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def same_samples(samples=loops.samples):
    """Stock Lightning restores neither the order of the data nor the random generators."""
    return [samples()[1]] * len(samples())


def stock_fsdp():
    """Accelerate's own shards only on GPUs."""
    import accelerate

    from farstep._frameworks.accelerator_base import AcceleratorBase

    start = accelerate.Accelerator.__init__

    def on_cpu(self, *args, **kwargs):
        start(self, *args, **kwargs)
        AcceleratorBase.shard_on_cpu(self, kwargs.get("fsdp_plugin"))

    return mock.patch.object(accelerate.Accelerator, "__init__", on_cpu)


def converted(plan, name="converted"):
    source, out = checkpoint_of(plan.framework, plan.folder, 3), plan.folder / name
    if world()[0] == 0:
        export(source, out, "--optimizer")
    if dist.is_initialized():
        dist.barrier()
    return out / source.name if plan.framework == "lightning" else out


def stock(plan, checkpoint):
    # That loop counts from its own start.
    steps = plan.steps - 3 if plan.framework == "accelerate" else plan.steps
    changes = {"kind": "torch", "options": {}, "save_every": 0, "folder": plan.folder / "stock"}
    with stock_fsdp():
        return train(replace(plan, checkpoint=checkpoint, steps=steps, **changes))


def takes_the_same_steps(plan):
    loops.samples = same_samples
    ours = train(plan)
    if "fsdp" not in plan.variant:
        with pytest.raises(ValueError, match=r"Farstep.*farstep checkpoint export .* --optimizer"):
            stock(plan, checkpoint_of(plan.framework, plan.folder, 3))
    theirs = stock(plan, converted(plan))
    assert type(theirs.optimizer) is not type(ours.optimizer)
    ours.losses = ours.losses[3 * loops.PASSES :]
    for record in (ours, theirs):  # FSDP2's loader takes an empty step of its own.
        record.rates, record.norms = record.rates[-2:], record.norms[-2:]
    assert_same_run(ours, theirs)
    mine = ours.state()
    for name, state in theirs.state().items():
        # A key's bias has a gradient of pure noise, which Adam makes as large as any other.
        if isinstance(state, dict) and not name.endswith("c_attn.bias"):
            torch.testing.assert_close(mine[name]["master"], state["master"], rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("framework", "variant", "ranks"),
    [
        *((framework, "", 1) for framework in FRAMEWORKS),
        *(("trainer", "peft", 1), ("trainer", "fsdp", 2), ("trainer", "fsdp shards peft", 2)),
        ("accelerate", "fsdp", 2),
    ],
)
def test_the_stock_framework_takes_the_same_steps(
    framework, variant, ranks, rank_servers, tmp_path
):
    plan = plan_for(framework, tmp_path, variant, steps=5, save_every=3, build=without_dropout)
    spawn(takes_the_same_steps, ranks, rank_servers, plan=plan)


def state_before_stepping(plan, checkpoint):
    """As the stock framework has loaded it."""
    found = {}

    def look(optimizer, *_):
        params = (p for group in optimizer.param_groups for p in group["params"])
        for p in params if not found else ():
            found[p] = {"master": p.detach().clone()}
            found[p] |= {key: value.clone() for key, value in optimizer.state.get(p, {}).items()}

    with hooks.register_optimizer_step_pre_hook(look):
        record = stock(replace(plan, steps=4), checkpoint)
    return record, {name: found[p] for name, p in record.model.named_parameters() if p in found}


def loads_every_bit(plan):
    if plan.framework != "trainer":  # Frozen tensors take places in the groups too.
        loops.adamw = lambda _, model: torch.optim.AdamW(
            [{"params": [*model.parameters()][:5]}, {"params": [*model.parameters()][5:]}]
        )
    expected = train(plan).state()
    checkpoint = converted(plan)
    if plan.framework != "lightning":  # Without a GPU, these two make no scaler.
        (checkpoint / "scaler.pt").rename(plan.folder / "scaler.pt")
    _, loaded = state_before_stepping(replace(plan, precision="fp32"), checkpoint)
    for name, state in loaded.items():
        if isinstance(expected[name], dict):
            state["step"] = int(state["step"])
            torch.testing.assert_close(state, expected[name], rtol=0, atol=0)
            assert not torch.equal(state["master"], state["master"].half().float())
    assert len(loaded) >= 27

    if plan.framework == "lightning":
        scaler = stock(replace(plan, steps=3), checkpoint).driver.precision_plugin.scaler
    else:
        scaler = torch.amp.GradScaler("cpu")
        scaler.load_state_dict(torch.load(plan.folder / "scaler.pt"))
    assert list(scaler.state_dict().values()) == [1024, 4, 0.25, 2, 1]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_masters_moments_and_the_loss_scale_arrive_exactly(framework, rank_servers, tmp_path):
    options = {"loss_scale": farstep.LossScale(256, window=2, factor=4)}
    plan = Plan(framework, tmp_path, precision="fp16", steps=3, save_every=3, options=options)
    spawn(loads_every_bit, 1, rank_servers, plan=plan)


class Hyperparameters(argparse.Namespace):
    def __setstate__(self, state):
        os.environ["UNPICKLED"] = "yes"
        vars(self).update(state)


def older_checkpoint_resumes(plan):
    from farstep._job import rank_state

    rank_state._members = lambda _: {}  # The release had no checksums of the groups.
    expected = train(plan).state()
    source = checkpoint_of(plan.framework, plan.folder, 3)
    forget_description(source)
    record, loaded = state_before_stepping(plan, converted(plan))
    assert len(record.optimizer.param_groups) == (2 if plan.framework == "trainer" else 1)
    for name, state in loaded.items():
        torch.testing.assert_close(state | {"step": 3}, expected[name], rtol=0, atol=0)

    if plan.framework == "lightning":
        torch.save(torch.load(source) | {"hyper_parameters": Hyperparameters(depth=3)}, source)
        checkpoint = converted(plan, "foreign")
        assert "UNPICKLED" not in os.environ
        assert zipfile.ZipFile(checkpoint).testzip() is None
        again = torch.load(checkpoint, weights_only=False, mmap=True)
        assert again["hyper_parameters"] == Hyperparameters(depth=3)
        assert again["state_dict"]["network.lm_head.weight"].dtype is torch.float32


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_a_checkpoint_without_a_description_resumes_too(framework, rank_servers, tmp_path):
    plan = Plan(framework, tmp_path, precision="bf16", steps=3, save_every=3)
    spawn(older_checkpoint_resumes, 1, rank_servers, plan=plan)


def resumes_the_releases(folder):
    from accelerate import Accelerator

    export(stored.STORED / "accelerate", folder, "--optimizer")
    accelerator, model = Accelerator(cpu=True), stored.make_model().float()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=5))
    accelerator.load_state(folder)
    assert optimizer.param_groups[0]["lr"] == 1e-3
    expected = torch.load(stored.STORED / "expected.pt")["accelerate"]
    for p, state in zip(model.parameters(), expected, strict=True):
        loaded = optimizer.state[p] | {"master": p.data, "step": int(optimizer.state[p]["step"])}
        torch.testing.assert_close(loaded | {"weight": p.data.bfloat16()}, state, rtol=0, atol=0)


def test_the_releases_own_checkpoint_resumes(rank_servers, tmp_path):
    spawn(resumes_the_releases, 1, rank_servers, folder=tmp_path / "out")


def tells_models_apart(folder, trained):
    import accelerate

    import farstep.accelerate

    def prepare(kind):
        models = [nn.Linear(3, 3) for _ in range(3)]
        optimizer = torch.optim.AdamW([p for i in trained for p in models[i].parameters()])
        accelerator = kind(cpu=True, mixed_precision="bf16")
        return accelerator, *accelerator.prepare(*models, optimizer)

    accelerator, *models, optimizer = prepare(farstep.accelerate.Accelerator)
    accelerator.backward(sum(models[i](torch.ones(3)).sum() for i in trained))
    optimizer.step()
    accelerator.save_state(folder / "saved", safe_serialization=len(trained) == 1)
    export(folder / "saved", folder / "out", "--optimizer")
    other, *loaded, _ = prepare(accelerate.Accelerator)
    other.load_state(folder / "out")
    for ours, theirs in zip(models, loaded, strict=True):
        is_trained = models.index(ours) in trained
        expected = accelerator.farstep.read_state(ours.weight)["master"] if is_trained else None
        assert torch.equal(theirs.weight, expected if is_trained else ours.weight)


@pytest.mark.parametrize("trained", [(1,), (0, 2)])
def test_each_of_accelerates_models_gets_its_own_masters(rank_servers, tmp_path, trained):
    spawn(tells_models_apart, 1, rank_servers, folder=tmp_path, trained=trained)


def resumes_with_many_tensors(folder):
    from farstep.accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model = nn.ParameterDict({f"{'long' * 50}{index}": torch.ones(1) for index in range(400)})
    accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    accelerator.save_state(folder)
    assert (folder / "optimizer.bin").stat().st_size > 1 << 16
    assert read_stamp(folder / "optimizer.bin") == ""
    accelerator.load_state(folder)


def test_a_long_description_is_not_taken_for_an_optimizers_state(rank_servers, tmp_path):
    spawn(resumes_with_many_tensors, 1, rank_servers, folder=tmp_path)


def test_a_loop_of_ones_own_leaves_through_the_command(adamw, tmp_path):
    params = {name: randn(2, 3) for name in "abcd"}

    def groups(entries):
        first, second, third = entries[:1], entries[1:3], entries[3:]
        return [{"params": first}, {"params": second, "lr": 0.5}, {"params": third, "eps": 1}]

    ours = adamw(groups([*params.items()]))
    step_with(ours, 1)
    ours.save(tmp_path / "saved")
    done = run_command("checkpoint", "export", tmp_path / "saved", tmp_path / "out", "--optimizer")
    assert done.returncode == 0, done.stderr

    weights = load_file(tmp_path / "out/model.safetensors")
    theirs = torch.optim.AdamW(groups([weights[name].requires_grad_() for name in params]))
    theirs.load_state_dict(torch.load(tmp_path / "out/optimizer.pt"))
    step_with(ours, -2)
    step_with(theirs, -2)
    for name, p in params.items():
        torch.testing.assert_close(weights[name].data, ours.read_state(p)["master"])


def test_groups_that_cannot_be_told_apart_are_refused(adamw, tmp_path):
    optimizer = adamw([("a", randn(2)), ("frozen", randn(2).requires_grad_(False))])
    optimizer.save(tmp_path / "saved")
    assert "opt.state_dict()" in refusal(tmp_path / "saved", tmp_path / "out", "--optimizer")
