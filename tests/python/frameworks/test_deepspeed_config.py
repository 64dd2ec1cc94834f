"""Reading DeepSpeed's configs: every key's fate, "auto", and files as people save them."""

import inspect
import json
from fnmatch import fnmatchcase

import pytest
import torch

import farstep
from farstep._deepspeed.config import Config
from farstep._deepspeed.schedule import Scheduler

CLEAN = {
    "fp16": {"enabled": True, "initial_scale_power": 12, "min_loss_scale": 1e-20},
    "optimizer": {"type": "Adam", "params": {"lr": 1e-4, "betas": [0.8, 0.9]}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 2.5e7},
    "train_batch_size": 8,
    "train_micro_batch_size_per_gpu": 2,
}
TEXT = json.dumps(CLEAN, indent=2)


def read(source, ranks=1, native=None, **auto):
    return Config(source, auto, ranks, native=native)


def refusal(source, **auto):
    with pytest.raises(farstep.UsageError) as caught:
        read(source, **auto)
    return str(caught.value)


def test_every_key_has_a_verdict():
    config = read(CLEAN, ranks=2)
    verdicts = {entry.key: entry.verdict for entry in config.report}
    assert verdicts.pop("zero_optimization.reduce_bucket_size") == "not needed"
    assert (len(verdicts), set(verdicts.values())) == (9, {"applied"})
    assert (config.dtype, config.passes, config.max_grad_norm) == (torch.float16, 2, 1.0)
    assert config.options["loss_scale"] == farstep.LossScale(4096, 1000, 2, 1e-20)
    assert config.optimizer.arguments == {
        "lr": 1e-4,
        "betas": (0.8, 0.9),
        "eps": 1e-8,
        "weight_decay": 0,
        "amsgrad": False,
        "decoupled_weight_decay": True,
    }


def test_no_key_of_deepspeeds_own_blocks_is_unknown(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    from deepspeed.runtime import precision_config
    from deepspeed.runtime.zero import config, offload_config

    blocks = {
        "fp16": precision_config.DeepSpeedFP16Config,
        "bf16": precision_config.DeepSpeedBF16Config,
        "zero_optimization": config.DeepSpeedZeroConfig,
        "zero_optimization.offload_param": offload_config.DeepSpeedZeroOffloadParamConfig,
        "zero_optimization.offload_optimizer": offload_config.DeepSpeedZeroOffloadOptimizerConfig,
    }
    for block, model in blocks.items():
        keys = {
            f"{block}.{field.alias or name}": field.default
            for name, field in model.model_fields.items()
            if isinstance(field.default, bool | int | float | str)
            and not fnmatchcase(name, "*muon*")
        }
        assert len(keys) > 3
        enabled = {"enabled": True} if block.endswith("16") else {}
        assert read(keys | {f"{block}.{key}": value for key, value in enabled.items()}).report


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"bfloat16": {"enabled": True}}, {"bf16": {"enabled": True}}),
        ({"zero_optimization": True}, {"zero_optimization": {"stage": 1}}),
        (
            {"zero_optimization": {"cpu_offload": True, "cpu_offload_use_pin_memory": False}},
            {"zero_optimization": {"offload_optimizer": {"device": "cpu", "pin_memory": False}}},
        ),
        ({"optimizer": {"type": "adamw"}}, {"optimizer": {"type": "Adam"}}),
    ],
)
def test_older_spellings_mean_the_same(old, new):
    assert vars(read(old)) | {"report": 0} == vars(read(new)) | {"report": 0}
    assert {entry.verdict for entry in read(old).report} == {"applied"}


def test_keys_that_change_nothing_here_are_accepted():
    zero = {"cpu_offload": None, "reflow": {"num_threads": 4}}
    zero["save_muon_momentum_buffer_in_memory"] = False
    config = read({"zero_optimization": zero, "use_data_before_expert_parallelism": True})
    assert {entry.verdict for entry in config.report} == {"not needed"}
    assert vars(config) | {"report": 0} == vars(read({})) | {"report": 0}


def test_every_key_of_reflow_has_a_reason_and_a_misspelt_one_is_refused(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig, ReflowConfig

    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}}
    without = read({"zero_optimization": zero})
    every = {name: field.default or 1 for name, field in ReflowConfig.model_fields.items()}
    for block in ({}, every):
        assert DeepSpeedZeroConfig(**zero, reflow=block).reflow is not None
        config = read({"zero_optimization": {**zero, "reflow": block}})
        assert vars(config) | {"report": 0} == vars(without) | {"report": 0}
        entries = [entry for entry in config.report if "reflow" in entry.key]
        assert len(entries) == max(len(block), 1)
        assert all(entry.verdict == "not needed" and entry.note for entry in entries)
    misspelt = refusal({"zero_optimization": {**zero, "reflow": {"num_thread": 4}}})
    assert "did you mean zero_optimization.reflow.num_threads?" in misspelt


def test_auto_comes_from_the_caller_the_model_or_a_default():
    rates = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto")
    source = {
        **{block: {"enabled": "auto"} for block in ("fp16", "bf16")},
        "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps"), "auto")},
        "scheduler": {"type": "WarmupDecayLR", "params": {**rates, "total_num_steps": "auto"}},
        **dict.fromkeys(("train_batch_size", "gradient_clipping"), "auto"),
    }
    for name in ("lr", "warmup_num_steps", "total_num_steps"):
        assert f"auto={{'{name}': ...}}" in refusal(source)
    auto = {"lr": 0.5, "warmup_num_steps": 3, "total_num_steps": 9}
    config = read(source, native=torch.bfloat16, **auto)
    assert (config.dtype, config.max_grad_norm, config.passes) == (torch.bfloat16, 1, 1)
    assert (config.schedule.low, config.schedule.high, config.schedule.total) == ((0,), (0.5,), 9)
    assert read(source, native=torch.bfloat16, **auto, **{"fp16.enabled": 1}).dtype is torch.float16
    assert "auto has 'learning_rate'" in refusal(source, **auto, learning_rate=1)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"optimizer": {"type": "Lamb"}}, "optimizer.type = 'Lamb': it must be Adam or AdamW"),
        ({"optimizer": {"type": "Lion", "params": {"eps": 1}}}, "eps = 1: Farstep does not know"),
        ({"optimizer": {"type": "SGD", "params": {"nesterov": True}}}, "it needs a momentum"),
        ({"bf16": {"enabled": True, "bf16_master_weights_and_grads": True}}, "masters are fp32"),
        ({"optimizer": {"type": "Adam", "params": {"betas": [1]}}}, "two numbers below 1"),
        ({"scheduler": {"type": "OneCycle"}}, "scheduler.type = 'OneCycle'"),
        ({"scheduler": {"type": "WarmupCosineLR"}}, "total_num_steps: it is missing"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "bf16 is enabled too"),
        ({"bf16": {"enabled": True}, "bfloat16": {"enabled": True}}, "it repeats bf16.enabled"),
        ({"amp": {"enabled": True, "opt_level": "O1"}}, "amp.enabled = True: use the bf16"),
        ({"zero_optimization": {"stage": 4}}, "0, 1, 2 or 3"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "zero_quantized_weights"),
        ({"optimizer": {"type": "Adam", "params": {"lr": None}}}, "lr = None: it must be a number"),
        ({"gradient_cliping": 1}, "did you mean gradient_clipping?"),
        ({"gradient_clipping": float("nan")}, "a number from 0 up"),
        ({**CLEAN, "gradient_accumulation_steps": 3}, "train_batch_size = 8: it is not"),
    ],
)
def test_a_key_is_refused_by_name(source, message):
    assert message in refusal(source)


def test_defaults_are_those_of_the_classes_that_deepspeed_chooses(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    from deepspeed.ops import adagrad, lion

    for name, kinds in {
        "lion": (lion.DeepSpeedCPULion, lion.FusedLion),
        "Adagrad": (adagrad.DeepSpeedCPUAdagrad, torch.optim.Adagrad),
        "SGD": (torch.optim.SGD,),
    }.items():
        ours = read({"optimizer": {"type": name}}).optimizer.arguments
        for kind in kinds:
            theirs = inspect.signature(kind).parameters
            shared = ours.keys() & theirs.keys()
            assert len(shared) >= 3
            assert {key: ours[key] for key in shared} == {k: theirs[k].default for k in shared}


def test_a_block_that_is_switched_off_is_not_needed():
    config = read({"amp": {"enabled": False, "opt_level": "O1"}, "fp16": {"hysteresis": 2}})
    assert {entry.verdict for entry in config.report} == {"not needed"}


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r").encode(),
        f"// caf\u00e9 \u201cnotes\u201d\n{TEXT} # the end".encode("cp1252"),
        TEXT.replace("\n}", ",\n}").replace('"stage": 2,', '"stage": 2, /* 3? */').encode(),
        TEXT.replace("true", "True").replace("0.0001", '"1e-4"').replace('"', "'").encode(),
    ],
)
def test_a_file_reads_like_the_clean_one(data, tmp_path):
    (tmp_path / "ds.json").write_bytes(data)
    assert vars(read(tmp_path / "ds.json")) | {"report": 0} == vars(read(CLEAN)) | {"report": 0}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.replace('"stage"', "\u201cstage\u201d"), "line 18: the character U+201C"),
        (TEXT.replace('"stage": 2', '"stage": two'), "zero_optimization.stage (line 18)"),
        (
            TEXT.replace('"stage": 2,', '"stage": 2,\n"stage": 3,'),
            "twice in one block; see line 18",
        ),
        (TEXT[:-1], "line 23"),
        ("", "is empty"),
        ("[1]", "not a JSON object"),
        ("{/*", "cut short"),
        ('{"a":' * 5000, "nested too deeply"),
        (" " * 2**21, "over 1,048,576 bytes"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_named_with_its_line_and_cause(text, message, tmp_path):
    (tmp_path / "ds.json").write_text(text)
    assert message in refusal(tmp_path / "ds.json")
    assert "ds.json" in refusal(tmp_path / "ds.json")


@pytest.mark.parametrize("warmup", [1, 2, 7])
@pytest.mark.parametrize("shape", ["log", "linear"])
@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("WarmupLR", {}),
        ("WarmupLR", {"warmup_min_lr": [0.01, 0.02], "warmup_max_lr": 0.3}),
        ("WarmupDecayLR", {"total_num_steps": 15}),
        ("WarmupDecayLR", {"total_num_steps": 15, "warmup_min_lr": 0.1, "warmup_max_lr": 0.3}),
        ("WarmupCosineLR", {"total_num_steps": 15}),
        ("WarmupCosineLR", {"total_num_steps": 5, "warmup_min_ratio": 0.2, "cos_min_ratio": 0.1}),
    ],
)
def test_the_schedules_are_deepspeeds(kind, params, shape, warmup, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    from deepspeed.runtime import lr_schedules

    params = {**params, "warmup_num_steps": warmup, "warmup_type": shape}
    ours, theirs = (
        torch.optim.SGD([{"params": [torch.ones(1)], "lr": lr} for lr in (0.5, 0.25)]) for _ in "ab"
    )
    schedule = read({"scheduler": {"type": kind, "params": params}}).schedule
    schedulers = Scheduler(ours, schedule), getattr(lr_schedules, kind)(theirs, **params)
    for _ in range(20):
        assert schedulers[0].get_last_lr() == pytest.approx(schedulers[1].get_last_lr(), abs=1e-15)
        ours.step()
        for scheduler in schedulers:
            scheduler.step()


def test_nvme_path_is_an_embedded_servers_disk():
    def offload(**block):
        return {"zero_optimization": {"stage": 2, "offload_optimizer": block}}

    config = offload(device="nvme", nvme_path="/nvme")
    assert read(config).options["spill"] == "/nvme"
    served = Config(config, {}, 1, remote=True)
    assert "spill" not in served.options
    assert "--spill-dir" in served.report[-1].note
    assert "spill" not in read(offload(device="cpu", nvme_path="/nvme")).options
    assert "nvme_path: it is missing" in refusal(offload(device="nvme"))
    assert "the path of a folder" in refusal(offload(device="nvme", nvme_path=7))
