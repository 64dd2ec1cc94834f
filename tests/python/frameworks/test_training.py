"""Each integration against the same run of the framework's own, with PyTorch's AdamW."""

import math
from dataclasses import replace

import pytest
import torch
from loops import FRAMEWORKS, PASSES, Plan, spawn, tiny_gpt, train, world
from torch.nn.parallel import DistributedDataParallel

import farstep
from devices import also_on_gpu

each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)
one_and_two = pytest.mark.parametrize("ranks", [1, 2])
VARIANTS = [
    *((framework, "", ranks) for framework in FRAMEWORKS for ranks in (1, 2)),
    *(("trainer", "peft", 1), ("trainer", "peft", 2), ("trainer", "fsdp", 2)),
    *(("trainer", "fsdp peft", 2), ("accelerate", "fsdp", 2)),
]


def assert_same_run(ours, theirs):
    assert ours.rates == pytest.approx(theirs.rates, rel=1e-12)
    assert ours.losses == pytest.approx(theirs.losses, rel=1e-4)
    assert ours.norms == pytest.approx(theirs.norms, rel=1e-3)
    mine, expected = ours.state(), theirs.state()
    for name, state in expected.items():
        if not isinstance(state, dict):
            assert torch.equal(mine[name], state), name
            continue
        assert mine[name]["step"] == state["step"]
        # Adam hardly notices the gradient's scale, so clipping and averaging show only here.
        for key in ("exp_avg", "exp_avg_sq"):
            scale = state[key].abs().max().item()
            torch.testing.assert_close(mine[name][key], state[key], rtol=1e-3, atol=2e-3 * scale)


def matches_pytorch(plan):
    theirs = train(replace(plan, kind="torch", variant=plan.variant.replace("fsdp", "")))
    ours = train(plan)
    assert_same_run(ours, theirs)
    assert min(report.grad_norm for report in ours.reports[:2]) > 0.5 or "peft" in plan.variant
    sharded = [hasattr(p, "placements") for p in ours.model.parameters()]
    assert set(sharded) == {"fsdp" in plan.variant}

    for precision, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        options = {"loss_scale": 1024} if precision == "fp16" else {}
        mixed = train(replace(plan, precision=precision, options=options))
        assert {p.dtype for p in mixed.model.parameters()} == {dtype}
        assert mixed.losses == pytest.approx(theirs.losses, rel=0.02)
        assert mixed.norms[:3] == pytest.approx(theirs.norms[:3], rel=0.05)
    assert "peft" in plan.variant or sum(theirs.losses[-2:]) < 0.92 * sum(theirs.losses[:2])


@also_on_gpu(variant=["", "fsdp"])
@pytest.mark.parametrize(("framework", "variant", "ranks"), VARIANTS)
def test_the_run_matches_pytorchs_adamw(framework, variant, ranks, rank_servers, tmp_path):
    spawn(matches_pytorch, ranks, rank_servers, plan=Plan(framework, tmp_path, variant=variant))


def plain_matches_pytorch(plan):
    theirs = train(replace(plan, kind="torch"))
    assert_same_run(train(replace(plan, kind="plain")), theirs)
    with pytest.raises(farstep.UsageError, match=r"not scaled the loss.*farstep\.\w+\."):
        train(replace(plan, kind="plain", options={"loss_scale": "dynamic"}))


@each_framework
@one_and_two
def test_a_plain_optimizer_is_right_or_refused(framework, ranks, rank_servers, tmp_path):
    spawn(plain_matches_pytorch, ranks, rank_servers, plan=Plan(framework, tmp_path))


def keeps_original_values(plan):
    rank, _ = world()

    def build(variant):
        model = tiny_gpt(variant)
        if "fsdp" not in variant:  # As with DDP, the first rank's weights count.
            model.lm_head.weight.data += rank
        return model

    # The only step is skipped.
    record = train(replace(plan, build=build, precision="bf16", overflow_at=1, steps=1))
    assert record.reports[0].skipped
    state = record.state()
    for name, original in tiny_gpt().named_parameters():
        if original.requires_grad:
            assert torch.equal(state[name]["master"], original), name


@pytest.mark.parametrize(
    ("framework", "variant"), [*((each, "") for each in FRAMEWORKS), ("trainer", "fsdp")]
)
def test_masters_start_from_the_fp32_weights(framework, variant, rank_servers, tmp_path):
    plan = Plan(framework, tmp_path, variant=variant, options={"loss_scale": "dynamic"})
    spawn(keeps_original_values, 2, rank_servers, plan=plan)


def skips_together(plan):
    scale = farstep.LossScale(initial=1024, window=3)
    plan = replace(plan, precision="fp16", options={"loss_scale": scale})
    clean, record = train(plan), train(replace(plan, overflow_at=3))
    assert [report.skipped for report in record.reports] == [step == 2 for step in range(8)]
    assert [report.loss_scale for report in record.reports] == [1024] * 3 + [512] * 3 + [1024] * 2
    assert record.rates == clean.rates[:3] + clean.rates[2:-1]
    assert not record.norms or not math.isfinite(record.norms[2])


@also_on_gpu(framework=["trainer"])
@each_framework
def test_an_overflow_on_one_rank_holds_every_scheduler(framework, rank_servers, tmp_path):
    spawn(skips_together, 2, rank_servers, plan=Plan(framework, tmp_path))


def moves_and_holds_little(plan):
    _, ranks = world()
    held, wrappers = [], []

    def build(variant):
        model = tiny_gpt(variant)

        def look(*_):
            wrappers.append(DistributedDataParallel._get_active_ddp_module())
            gradients = [p.grad for p in model.parameters() if p.grad is not None]
            held.append(sum(g.nbytes for g in gradients if type(g) is torch.Tensor))

        model.register_forward_pre_hook(look)
        return model

    size = 2 * sum(p.numel() for p in tiny_gpt().parameters() if p.requires_grad)
    for place, pushes, gradient in (("servers", PASSES, 0), ("trainer", 1, size), ("auto", 1, 0)):
        held.clear()
        options = {"accumulate_on": place, "delta": False}
        record = train(replace(plan, precision="bf16", build=build, options=options))
        traffic = torch.tensor([[r.bytes_pushed, r.bytes_pulled] for r in record.reports[4::3]])
        if ranks > 1:
            torch.distributed.all_reduce(traffic)
        # After an evaluation each rank pulls for itself, so these steps follow none.
        assert traffic[1].tolist() == [pushes * size, size]
        assert max(held) == gradient
    assert set(wrappers) == {None}


@each_framework
@one_and_two
def test_bytes_and_gradient_memory_of_a_step(framework, ranks, rank_servers, tmp_path):
    spawn(moves_and_holds_little, ranks, rank_servers, plan=Plan(framework, tmp_path))


def has_early_weights(plan):
    plain = train(replace(plan, precision="bf16"))
    early = train(replace(plan, precision="bf16", options={"early_weights": True}))
    assert early.optimizer._settings.early_weights
    assert (early.losses, early.norms) == (plain.losses, plain.norms)
    torch.testing.assert_close(early.state(), plain.state(), rtol=0, atol=0)


@each_framework
def test_early_weights_change_nothing(framework, rank_servers, tmp_path):
    spawn(has_early_weights, 1, rank_servers, plan=Plan(framework, tmp_path))
