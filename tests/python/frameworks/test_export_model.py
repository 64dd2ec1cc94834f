"""`checkpoint export` on the frameworks' checkpoints, with PEFT and Transformers as the readers."""

import os
import pickle
import shutil
from dataclasses import replace

import pytest
import torch
from exports import export, forget_description, masters_of, plan_for, refusal
from loops import FRAMEWORKS, Plan, checkpoint_of, spawn, tiny_gpt, train, world
from safetensors.torch import load_file

import pretrained
from released import stored
from servers import run_command


def saved_run(plan):
    plan = replace(plan, precision="bf16", steps=1, save_every=1)
    return masters_of(train(plan)), checkpoint_of(plan.framework, plan.folder, 1)


def assert_loads(folder, expected, dtype=torch.float32):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert set(report["unexpected_keys"]) <= {"transformer.passes"}
    assert model.dtype is dtype
    for name, value in model.state_dict().items():
        assert torch.equal(value, expected[name].to(dtype)), name
    return model


def mixtral(_):
    """Half of the experts' tensors are frozen, and so come from the framework's files."""
    model = pretrained.save("mixtral", os.environ["BASE"])
    model.set_experts_implementation("eager")  # PyTorch 2.8 has no other on the CPU.
    for name, p in model.named_parameters():
        p.requires_grad_("down_proj" not in name)
    return model


def exports_a_mixtral(plan):
    base = os.environ["BASE"] = str(plan.folder / "base")
    expected, checkpoint = saved_run(replace(plan, build=mixtral))
    export(checkpoint, plan.folder / "out", "--dtype=fp32")
    assert_loads(plan.folder / "out", expected)
    on_disk = {
        key for file in (plan.folder / "base").glob("*.safetensors") for key in load_file(file)
    }
    assert load_file(plan.folder / "out/model.safetensors").keys() == on_disk
    assert any(".experts.11.w3." in key for key in on_disk)
    export(checkpoint, plan.folder / "rounded")
    assert_loads(plan.folder / "rounded", expected, torch.bfloat16)

    forget_description(checkpoint)
    if plan.framework != "trainer":
        assert "--base takes a folder" in export(checkpoint, plan.folder / "bare")
    # The base has the frozen weights as they were before the cast.
    export(checkpoint, plan.folder / "based", "--dtype=fp32", "--base", base)
    original = pretrained.from_pretrained(base, torch.float32).state_dict()
    frozen = {name: value for name, value in original.items() if "down_proj" in name}
    assert_loads(plan.folder / "based", expected | frozen)

    if plan.framework == "trainer":  # Which converts no names when it resumes.
        export(checkpoint, plan.folder / "resumable", "--optimizer")
        resumable = load_file(plan.folder / "resumable/model.safetensors")
        torch.testing.assert_close(resumable, expected, rtol=0, atol=0)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_experts_get_the_names_that_they_have_on_disk(framework, rank_servers, tmp_path):
    spawn(exports_a_mixtral, 1, rank_servers, plan=Plan(framework, tmp_path))


def llama(_):
    """Its files have the queries and the frozen keys in another order, as some models' do."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    rules = [
        loading.WeightConverter(f"w{part}.weight", f"{part}_proj.weight", [loading.Interleave()])
        for part in "qk"
    ]
    conversion_mapping.register_checkpoint_conversion_mapping("llama", rules, overwrite=True)
    model = pretrained.save("llama", os.environ["BASE"])
    for name, p in model.named_parameters():
        p.requires_grad_("k_proj" not in name)
    return model


def converts_values_too(plan):
    os.environ["BASE"] = str(plan.folder / "base")
    plan = replace(plan, build=llama)
    expected, checkpoint = saved_run(plan)
    export(checkpoint, plan.folder / "out", "--dtype=fp32")
    assert "model.layers.1.self_attn.wk.weight" in load_file(plan.folder / "out/model.safetensors")
    assert_loads(plan.folder / "out", expected)
    resumed = train(replace(plan, precision="bf16", steps=1, checkpoint=checkpoint))
    for name, value in resumed.model.state_dict().items():
        assert torch.equal(value, expected[name].bfloat16()), name


def test_files_with_values_in_another_order_export_and_resume(rank_servers, tmp_path):
    spawn(converts_values_too, 1, rank_servers, plan=Plan("trainer", tmp_path))


def exports_ties_and_buffers(plan):
    expected, checkpoint = saved_run(plan)
    if world()[0] == 0:
        export(checkpoint, plan.folder / "out", "--dtype=fp32")
        model = assert_loads(plan.folder / "out", expected)
        assert model.lm_head.weight is model.transformer.wte.weight
        assert load_file(plan.folder / "out/model.safetensors")["transformer.passes"] == 2
    if world()[0] == 0 and "fsdp" in plan.variant:
        (metadata,) = checkpoint.glob("*/.metadata")
        metadata.write_bytes(pickle.dumps(os.getpid))
        assert "it names posix.getpid" in refusal(checkpoint, plan.folder / "other")


@pytest.mark.parametrize(
    ("framework", "variant", "ranks"),
    [*((framework, "", 1) for framework in FRAMEWORKS), ("trainer", "fsdp shards", 2)],
)
def test_a_model_has_its_frozen_tensors_buffers_and_ties(
    framework, variant, ranks, rank_servers, tmp_path
):
    plan = plan_for(framework, tmp_path, variant)
    spawn(exports_ties_and_buffers, ranks, rank_servers, plan=plan)


def with_adapters(variant):
    """DoRA, a module that is trained whole, a frozen half of an adapter, and a second adapter."""
    from peft import LoraConfig, get_peft_model

    options = {"r": 4, "fan_in_fan_out": True, "init_lora_weights": False}
    if "fsdp" not in variant:
        options |= {"use_dora": True, "modules_to_save": ["ln_f"]}
    model = get_peft_model(tiny_gpt(), LoraConfig(target_modules=["c_attn"], **options))
    if "fsdp" not in variant:
        model.add_adapter("other", LoraConfig(target_modules=["c_fc"], r=2, fan_in_fan_out=True))
        model.transformer.h[0].attn.c_attn.lora_A.requires_grad_(False)
    return model


def exports_adapters(plan):
    from peft import PeftModel

    def assert_adapter_loads(folder, adapter="default"):
        loaded = PeftModel.from_pretrained(tiny_gpt(), folder, adapter).state_dict()
        own = [name for name in loaded if f".{adapter}." in name]
        assert len(own) >= 4
        for name in own:
            assert torch.equal(loaded[name], expected[name].float()), name

    expected, checkpoint = saved_run(replace(plan, build=with_adapters))
    if world()[0] > 0:
        return
    out = plan.folder / "out"
    export(checkpoint, out, "--dtype=fp32")
    assert_adapter_loads(out)
    if "fsdp" not in plan.variant:
        assert_adapter_loads(out / "other", "other")
    assert "leave out --base" in refusal(checkpoint, plan.folder / "no", "--base", plan.folder)

    forget_description(checkpoint)
    has_config = (checkpoint / "adapter_config.json").exists()
    export(
        checkpoint, plan.folder / "old", "--dtype=fp32", *([] if has_config else ["--base", out])
    )
    assert_adapter_loads(plan.folder / "old")


@pytest.mark.parametrize(
    ("framework", "variant", "ranks"),
    [*((framework, "peft", 1) for framework in FRAMEWORKS), ("trainer", "fsdp shards peft", 2)],
)
def test_peft_loads_the_adapters(framework, variant, ranks, rank_servers, tmp_path):
    spawn(exports_adapters, ranks, rank_servers, plan=plan_for(framework, tmp_path, variant))


def exports_a_base_with_other_names(folder):
    import farstep

    os.environ["BASE"] = str(folder / "base")
    model = mixtral("")
    with farstep.AdamW(model.named_parameters("module")) as optimizer:
        model(pretrained.TOKENS).logits.square().mean().backward()
        optimizer.step()
        optimizer.save(folder / "saved")
    export(folder / "saved", folder / "out", "--base", folder / "base")
    assert_loads(folder / "out", model.state_dict())
    pretrained.save("llama", folder / "llama")
    said = refusal(folder / "saved", folder / "no", "--base", folder / "llama")
    assert "the base has no tensor 'model.layers.0.mlp.gate.weight'" in said


def test_a_plain_checkpoint_joins_a_base_with_other_names(rank_servers, tmp_path):
    spawn(exports_a_base_with_other_names, 1, rank_servers, folder=tmp_path)


@pytest.fixture
def checkpoint(tmp_path):
    """Accelerate's, from the release."""
    return shutil.copytree(stored.STORED / "accelerate", tmp_path / "a b")


def flip_a_bit(folder):
    (shard,) = folder.glob("farstep/*.safetensors")
    shard.write_bytes((data := shard.read_bytes())[:-1] + bytes([data[-1] ^ 1]))


def change_the_stamp(folder):
    file = folder / "optimizer.bin"
    torch.save(dict.fromkeys(torch.load(file), "step 9 of run 0"), file)


@pytest.mark.parametrize("flags", [[], ["--optimizer"]])
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (flip_a_bit, "cannot be exported"),
        (change_the_stamp, "mixes two points in time"),
        (lambda folder: (folder / "farstep/manifest.json").unlink(), "never finished"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no file of weights"),
        (lambda folder: os.truncate(folder / "model.safetensors", 99), "cut short"),
        (lambda folder: os.truncate(folder / "optimizer.bin", 99), "is damaged"),
        (lambda folder: torch.save({}, folder / "optimizer.bin"), "is not Farstep's"),
    ],
)
def test_a_damaged_checkpoint_leaves_nothing(checkpoint, tmp_path, damage, words, flags):
    damage(checkpoint)
    assert words in refusal(checkpoint, tmp_path / "new/out", *flags)
    assert not (tmp_path / "new").exists()


def test_a_transformers_that_is_too_old_is_named(checkpoint, tmp_path, monkeypatch):
    pretrained.save("llama", base := tmp_path / "base")
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    said = refusal(checkpoint, tmp_path / "out", "--base", base)
    assert 'Transformers 4.57.1; run `pip install "transformers>=5.6,<6"`' in said


def test_the_result_may_lie_in_the_checkpoint_but_replaces_nothing(checkpoint):
    out = checkpoint / "exports/out"
    (out / "model.safetensors.unfinished/left").mkdir(parents=True)
    export(checkpoint, out, "--optimizer")
    names = {"model.safetensors", "optimizer.bin", "random_states_0.pkl"}
    assert {path.name for path in out.rglob("*") if path.is_file()} == names
    with pytest.raises(AssertionError, match="is not empty"):
        export(checkpoint, out)
    assert all((out / name).exists() for name in names)


@pytest.fixture
def stand_in_package(tmp_path):
    """An environment in which the Python package only prints what it is given."""
    (tmp_path / "python/farstep/_export").mkdir(parents=True)
    (tmp_path / "python/farstep/__init__.py").touch()
    (tmp_path / "python/farstep/_export/command.py").write_text(
        "def main(words):\n    print(*words, sep='|')\n"
    )
    return {"PYTHONPATH": str(tmp_path / "python")}


def test_the_command_takes_either_half(checkpoint, tmp_path, stand_in_package):
    file = tmp_path / "last.ckpt"
    file.touch()
    state = shutil.copytree(checkpoint / "farstep", tmp_path / "last.ckpt.farstep/step-7")
    for given in (checkpoint, checkpoint / "farstep", file, state.parent, state):
        whole = checkpoint if checkpoint in (given, given.parent) else file
        words = ("checkpoint", "export", given, out := tmp_path / "out", "--dtype", "fp32")
        said = run_command(*words, env=stand_in_package).stdout
        assert said.startswith("--dtype=fp32|--|")
        assert said.endswith(f"|{whole}|{out}\n")
        assert "4 trained" in run_command(*words, "--trained-only", env=stand_in_package).stdout
        shutil.rmtree(out)


def test_a_folder_of_checkpoints_is_not_called_unfinished(checkpoint, tmp_path):
    said = run_command("checkpoint", "export", tmp_path, tmp_path / "out").stderr
    assert f"name one of them, such as '{checkpoint}'" in said


def test_a_checkpoint_to_resume_has_no_other_dtype(checkpoint, tmp_path):
    flags = ("--optimizer", "--dtype", "bf16")
    said = run_command("checkpoint", "export", checkpoint, tmp_path / "out", *flags).stderr
    assert "leave out --dtype" in said


def test_the_states_own_folder_needs_no_python(checkpoint, tmp_path):
    command = shutil.copy(shutil.which("farstep"), tmp_path)
    program = ("env", f"PATH={tmp_path}", command)
    done = run_command("checkpoint", "export", checkpoint, tmp_path / "out", program=program)
    assert "this export needs the Python package" in done.stderr
    state = checkpoint / "farstep"
    done = run_command("checkpoint", "export", state, tmp_path / "out", program=program)
    assert "is passed over" in done.stderr
    assert len(load_file(tmp_path / "out/model.safetensors")) == 4
