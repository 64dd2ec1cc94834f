"""`device_memory=` in each integration, against the same run with the whole model."""

from dataclasses import replace

import pytest
import torch
from loops import FRAMEWORKS, Plan, checkpoint_of, samples, spawn, tiny_gpt, train
from test_deepspeed_engine import config_of, go_on

import farstep
import farstep.transformers
import pretrained
from farstep._streaming.parameter import Streamed

BUDGET = 8192  # The model has 15,000 bytes.


def is_bit_identical(plan):
    oracle = train(replace(plan, folder=plan.folder / "oracle"))
    plan = replace(
        plan, options={"device_memory": BUDGET, "job": str(plan.folder), "resume": "auto"}
    )
    record = train(plan)
    assert all(isinstance(param, Streamed) for param in record.model.parameters())
    assert record.losses == oracle.losses
    torch.testing.assert_close(record.state(), oracle.state(), rtol=0, atol=0)
    record = train(replace(plan, checkpoint=checkpoint_of(plan.framework, plan.folder, 4)))
    assert record.losses == oracle.losses[8:]
    record.optimizer.close(delete=True)


@pytest.mark.parametrize(
    ("framework", "variant", "ranks"),
    [*((each, "", 2) for each in FRAMEWORKS), ("trainer", "peft", 1), ("lightning", "", 1)],
)
def test_a_run_and_its_resume_are_bit_identical(framework, variant, ranks, rank_servers, tmp_path):
    plan = Plan(framework, tmp_path, precision="bf16", variant=variant, save_every=4)
    spawn(is_bit_identical, ranks, rank_servers, plan=plan)


def starts_from_the_meta_device(folder):
    results = []
    for options in ({}, {"device_memory": 6000}):
        quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "max_steps": 2}
        arguments = farstep.transformers.TrainingArguments(folder / "run", bf16=True, **quiet)
        model = pretrained.on_meta(folder / "model", torch.float32)
        trainer = farstep.transformers.Trainer(
            model, arguments, train_dataset=samples(), init_from=folder / "model", **options
        )
        trainer.train()
        results.append(trainer.farstep.state_dict()["state"])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_the_trainer_streams_a_model_from_the_meta_device(rank_servers, tmp_path):
    pretrained.save("llama", tmp_path / "model")
    spawn(starts_from_the_meta_device, 2, rank_servers, folder=tmp_path)


def offloads_parameters(folder):
    config = config_of(2, bf16={"enabled": True})
    expected = go_on(farstep.from_deepspeed_config(tiny_gpt(), config))
    sizes = {"stage3_max_live_parameters": 0, "stage3_prefetch_bucket_size": 10}
    config["zero_optimization"] = {"stage": 3, "offload_param": {"device": "cpu"}, **sizes}
    engine = farstep.from_deepspeed_config(tiny_gpt(), config)
    assert all(isinstance(param, Streamed) for param in engine.parameters())
    go_on(engine, 3)
    engine.save_checkpoint(folder)
    go_on(engine)
    engine.load_checkpoint(folder)
    assert go_on(engine)[0] == expected[0][6:]


def test_deepspeeds_offload_param_streams(rank_servers, tmp_path):
    spawn(offloads_parameters, 2, rank_servers, folder=tmp_path)
