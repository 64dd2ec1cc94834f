"""`farstep checkpoint import`, on checkpoints that DeepSpeed writes during the test."""

import os
import pickle
import shutil
import subprocess
import tracemalloc
import venv

import pytest
import torch
from imported import TAG, assert_holds, edit, inspect
from zero_runs import ADAM, COMPARED_AT, DECAYS, END, RUNS, SAVED_AT, SCALE, Model, trained

import farstep
from servers import CHUNK, MIB, run_command
from tensors import STATE

# The first test on a machine waits for DeepSpeed to compile its kernel.
pytestmark = pytest.mark.timeout(900)

UNIVERSAL = [f"{name}_universal" for name, run in RUNS.items() if run.universal]


@pytest.mark.parametrize("name", [*RUNS, *UNIVERSAL])
def test_training_continues_in_step_with_deepspeed(adamw, saved, convert, out, name):
    convert(saved / name)
    name = name.removesuffix("_universal")
    run, record = RUNS[name], torch.load(saved / f"{name}.pt")
    model = Model().to(run.dtype)
    # In the other order than DeepSpeed's, so that no option may be restored by position.
    groups = [
        {"params": [(n, p) for n, p in trained(model) if n.endswith(kind)], "weight_decay": decay}
        for kind, decay in reversed(DECAYS.items())
    ]
    scale = farstep.LossScale(**SCALE) if run.dtype is torch.float16 else None
    optimizer = adamw(groups, **ADAM, loss_scale=scale)
    optimizer.load(out)
    applied = SAVED_AT - sum(step < SAVED_AT for step in run.overflows)
    assert_holds(optimizer, trained(model), record[SAVED_AT], applied, rtol=0, atol=0)
    assert optimizer.user_state == b""
    dtype = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}[run.dtype]
    assert {tensor["dtype"] for tensor in inspect(out)["tensors"]} == {dtype}

    for step in range(SAVED_AT, END):
        # Before the scale grows, since DeepSpeed unscales that step with the new one.
        if step == COMPARED_AT:
            assert_holds(optimizer, trained(model), record[step], applied, rtol=1e-5, atol=1e-7)
        optimizer.zero_grad()
        optimizer.scale(model(step, step in run.overflows)).backward()
        optimizer.step()
        applied += step not in run.overflows
        assert optimizer.last_step.step == applied
        assert optimizer.loss_scale == record["scales"][step]
    if scale:
        assert record["scales"][END - 1] != record["scales"][SAVED_AT - 1]


def test_options_follow_the_tensors_into_other_groups(adamw, saved, convert, out):
    convert(saved / "zero3_fp32_sub_groups")
    params = dict(trained(Model()))
    alone = [{"params": [(name, params.pop(name))]} for name in ("head.bias", "large.weight")]
    optimizer = adamw([*alone, {"params": list(params.items())}], weight_decay=0.5)
    with pytest.warns(farstep.FarstepWarning, match=r"group 2 had weight_decay \[0.1, 0.0\]"):
        optimizer.load(out)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.0, 0.1, 0.5]
    for group in optimizer.param_groups:
        assert {key: group[key] for key in ADAM} == ADAM


def test_a_pipeline_is_imported_once_it_is_universal(adamw, saved, convert, out):
    convert(saved / "pipeline_universal")
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    optimizer = adamw(model.named_parameters())
    optimizer.load(out)
    expected = torch.load(saved / "pipeline_0.pt") | torch.load(saved / "pipeline_1.pt")
    assert_holds(optimizer, trained(model), expected, 1, rtol=0, atol=0)


def test_a_checkpoint_from_before_the_first_step_has_zero_moments(adamw, saved, convert, out):
    convert(saved / "unstepped")
    model = Model()
    optimizer = adamw(model.named_parameters())
    optimizer.load(out)
    expected = {
        name: {"master": weight, "exp_avg": 0 * weight, "exp_avg_sq": 0 * weight}
        for name, weight in torch.load(saved / "unstepped.pt").items()
    }
    assert_holds(optimizer, trained(model), expected, 0, rtol=0, atol=0)


@pytest.mark.parametrize(
    "name", ["zero1_fp32", "zero3_fp32_sub_groups", "zero2_bf16_offload_universal"]
)
def test_it_says_what_is_not_carried(saved, convert, name):
    report = convert(saved / name)
    assert "into the model: 'positions', 'frozen.weight', 'frozen.bias'\n" in report
    options = "lr=0.01, betas=(0.8, 0.95), eps=1e-06"
    assert f"group 0 had {options}, weight_decay=0.1: 'embed.weight', 'large.weight'" in report
    assert f"group 1 had {options}, weight_decay=0.0: 'embed.bias', 'large.bias'" in report
    assert "group 2" not in report
    assert "farstep.Adam" not in report


def test_it_says_where_deepspeed_did_other_arithmetic(saved, convert):
    report = convert(saved / "coupled")
    assert "use farstep.Adam, not AdamW" in report
    assert "without bias correction" in report


@pytest.mark.parametrize("given", ["tag", "trainer", "no_latest", "edited_latest"])
def test_the_source_may_be_any_folder_that_names_one_save(copy, convert, assert_loads, given):
    source = copy("zero3_bf16")
    if given == "tag":
        source /= TAG
    elif given == "no_latest":
        (source / "latest").unlink()
    else:
        shutil.copytree(source / TAG, source / "other", ignore=shutil.ignore_patterns("*optim*"))
    if given == "trainer":
        source = source.rename(source.with_name(f"checkpoint-{SAVED_AT}"))
        for name in ("trainer_state.json", "scheduler.pt", "rng_state.pth", "training_args.bin"):
            (source / name).touch()
    if given == "edited_latest":
        (source / "latest").write_text(f"\ufeff{TAG}\r\n")
    convert(source)
    assert_loads("zero3_bf16")


def test_older_spellings_are_read(copy, convert, assert_loads):
    def age(contents):
        optimizer = contents["optimizer_state_dict"]
        del optimizer["param_alignment_paddings"], optimizer["param_slice_mappings"]
        optimizer["partition_count"] = 2
        adam = optimizer["base_optimizer_state"]
        for group, state in zip(adam["param_groups"], adam["state"].values(), strict=True):
            group["step"] = int(state.pop("step"))

    source = copy("zero1_fp16_two_ranks") / TAG
    for path in source.glob("*optim_states.pt"):
        edit(path, age)
        path.rename(path.with_name(f"fp16_{path.name}"))
    convert(source)
    assert_loads("zero1_fp16_two_ranks")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_moments_of_16_bits_are_widened(adamw, saved, copy, convert, out, dtype):
    def narrow(contents):
        for state in contents["optimizer_state_dict"]["base_optimizer_state"]["state"].values():
            state["exp_avg"] = state["exp_avg"].to(dtype)

    source = copy("zero1_fp32") / TAG
    edit(next(source.glob("*optim_states.pt")), narrow)
    convert(source)
    model = Model()
    optimizer = adamw([{"params": [pair]} for pair in trained(model)])
    optimizer.load(out)
    expected = torch.load(saved / "zero1_fp32.pt")[SAVED_AT]
    for state in expected.values():
        state["exp_avg"] = state["exp_avg"].to(dtype).float()
    assert_holds(optimizer, trained(model), expected, SAVED_AT, rtol=0, atol=0)


@pytest.mark.parametrize("zipped", [True, False])
def test_no_code_from_a_pickle_is_run(copy, convert, assert_loads, tmp_path, zipped):
    marker = tmp_path / "marker"

    class Call:
        def __init__(self, *reduced):
            self.reduced = reduced

        def __reduce__(self):
            return self.reduced

    touch = f"touch {marker}"
    calls = [
        Call(os.system, (touch,)),
        Call(exec, (f"open({str(marker)!r}, 'w').close()",)),
        Call(torch._tensor._rebuild_from_type_v2, (os.system, int, (touch,), {})),
        Call(torch.storage._load_from_bytes, (pickle.dumps(Call(os.system, (touch,))),)),
    ]
    source = copy("zero1_fp32") / TAG
    files = list(source.glob("*.pt"))
    for path in files:
        edit(path, lambda saved: saved.update(extra=calls), _use_new_zipfile_serialization=zipped)
    convert(source)
    assert not marker.exists()
    assert_loads("zero1_fp32")
    with pytest.raises(RuntimeError, match="magic number"):
        torch.load(files[0], weights_only=False)
    assert marker.exists()


def test_no_whole_tensor_is_held_in_memory(convert, copy, out):
    size = 100 * CHUNK  # More than one shard of the result holds, too.

    def grow_model(contents):
        contents["param_shapes"][0] = {"huge": torch.Size([size])}

    def grow_state(contents):
        optimizer, huge = contents["optimizer_state_dict"], torch.ones(size)
        optimizer["single_partition_of_fp32_groups"][0] = huge
        optimizer["base_optimizer_state"]["state"][0].update(exp_avg=huge, exp_avg_sq=huge)
        optimizer["param_alignment_paddings"][0] = [0]

    source = copy("zero1_fp32") / TAG
    edit(next(source.glob("*model_states.pt")), grow_model)
    edit(next(source.glob("*optim_states.pt")), grow_state)
    tracemalloc.start()
    try:
        convert(source)
        assert tracemalloc.get_traced_memory()[1] < 16 * MIB
    finally:
        tracemalloc.stop()
    assert inspect(out)["shards"] == 2
    assert run_command("checkpoint", "verify", out).returncode == 0


def test_the_command_needs_no_activation_and_no_deepspeed(saved, assert_loads, out, tmp_path):
    for folder, module in (("hidden", "deepspeed"), ("current", "argparse")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{module}.py").write_text("raise SystemExit('it was imported')")
    (tmp_path / "farstep").symlink_to(shutil.which("farstep"))
    subprocess.run(
        ["farstep", "checkpoint", "import", saved / "zero3_fp16_offload", out],
        env={"PATH": str(tmp_path), "PYTHONPATH": str(tmp_path / "hidden")},
        cwd=tmp_path / "current",
        check=True,
    )
    assert_loads("zero3_fp16_offload")


@pytest.mark.parametrize(
    ("folder", "words"), [("bare/bin", "bare/bin/python3 has not"), (".", "does not start")]
)
def test_without_the_python_package_the_command_says_so(tmp_path, folder, words):
    venv.create(tmp_path / "bare", symlinks=True)
    # As a repaired wheel starts it: from elsewhere, under the name of its script.
    result = subprocess.run(
        [tmp_path / folder / "farstep", "checkpoint", "import", "a", "b"],
        executable=shutil.which("farstep"),
        env={"PATH": str(tmp_path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 1
    assert "needs the Python package" in result.stderr
    assert words in result.stderr


def test_bf16_optimizer_states_are_carried_exactly(adamw, saved, convert, out):
    convert(saved / "bf16_state")
    named = trained(Model())
    optimizer, flat = adamw(named), torch.load(saved / "bf16_state.pt")
    optimizer.load(out)
    for key in STATE:
        ours = torch.cat([optimizer.read_state(p)[key].flatten() for _, p in named])
        assert flat[key].dtype is torch.bfloat16
        assert ours.any()
        assert torch.equal(ours, flat[key][: len(ours)].float())
