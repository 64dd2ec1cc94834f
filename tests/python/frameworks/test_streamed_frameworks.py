"""`device_memory=` in each integration, against the same run with the whole model."""

import os
from dataclasses import replace

import pytest
import torch
from loops import (
    FRAMEWORKS,
    PASSES,
    Plan,
    checkpoint_of,
    lightning_module,
    quiet,
    samples,
    spawn,
    tiny_gpt,
    train,
    world,
)
from test_deepspeed_engine import config_of, go_on
from torch.utils.data import DataLoader

import devices
import farstep
import farstep.transformers
import pretrained
from devices import also_on_gpu
from farstep._tensors.streamed_param import Streamed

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


@also_on_gpu(ranks=[1])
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
        settings = {
            "use_cpu": not devices.on_gpu(),
            "disable_tqdm": True,
            "report_to": "none",
            "max_steps": 2,
        }
        arguments = farstep.transformers.TrainingArguments(folder / "run", bf16=True, **settings)
        model = pretrained.on_meta(folder / "model", torch.float32)
        trainer = farstep.transformers.Trainer(
            model, arguments, train_dataset=samples(), init_from=folder / "model", **options
        )
        with pytest.raises(farstep.UsageError, match="eval_on_start=True"):
            trainer.evaluate(samples())
        trainer.train()
        results.append(trainer.farstep.state_dict()["state"])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@also_on_gpu()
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


def offloads_everything(folder):
    def start(**options):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(12)))
        model[3].requires_grad_(False)
        return farstep.from_deepspeed_config(model, config, **options)

    def trained(engine):
        for index in range(3 * PASSES):
            torch.manual_seed(index + 100 * world()[0])
            engine.backward(engine(torch.randn(2, 512).bfloat16()).square().sum())
            engine.step()
        return engine.optimizer.state_dict()["state"]

    os.environ.pop("FARSTEP_SERVERS")
    config = config_of(2, bf16={"enabled": True})
    expected = trained(start())
    nvme = {"device": "nvme", "nvme_path": str(folder / "nvme")}
    zero = {"offload_optimizer": nvme, "offload_param": nvme, "stage3_max_live_parameters": 0}
    config["zero_optimization"] = {"stage": 3, "stage3_prefetch_bucket_size": 0, **zero}
    # The state has 46 MB, so the second cannot do without its disk.
    for options in ({}, {"spill": farstep.Spill(folder / "small", "28MiB")}):
        engine = start(**options)
        assert all(isinstance(param, Streamed) for param in engine.parameters())
        torch.testing.assert_close(trained(engine), expected, rtol=0, atol=0)
    assert sorted(path.name for path in folder.iterdir()) == ["nvme", "small"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_streaming_and_spilling_together_are_bit_identical(ranks, rank_servers, tmp_path):
    spawn(offloads_everything, ranks, rank_servers, folder=tmp_path)


def fits_twice(folder):
    import lightning

    from farstep.lightning import FarstepStrategy

    pretrained.save("llama", folder)
    results = []
    for options in ({}, {"device_memory": 6000}):
        network = pretrained.on_meta(folder)
        module = lightning_module(network, lambda net: torch.optim.AdamW(net.parameters(), 0.1))
        trainer = lightning.Trainer(
            strategy=FarstepStrategy(init_from=folder, **options), **quiet()
        )
        loader = DataLoader(samples(), 2)
        with pytest.raises(farstep.UsageError, match="when training starts"):
            trainer.validate(module, loader)
        trainer.fit(module, loader)
        first = network.state_dict()["lm_head.weight"].clone()
        trainer.fit(module, loader)  # It has no step left to take.
        assert torch.equal(network.state_dict()["lm_head.weight"], first)
        trainer.fit_loop.epoch_loop.max_steps = 6
        trainer.fit(module, loader)
        results.append(network.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_second_fit_goes_on_from_the_first(rank_servers, tmp_path):
    spawn(fits_twice, 1, rank_servers, folder=tmp_path)


def adapts_from_the_meta_device(folder):
    import peft

    from farstep.accelerate import Accelerator

    results = []
    for options in ({}, {"device_memory": 12_000}):
        torch.manual_seed(world()[0])
        model = pretrained.on_meta(folder, torch.float32)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
        accelerator = Accelerator(
            cpu=not devices.on_gpu(), mixed_precision="bf16", init_from=folder, **options
        )
        trained = [param for param in model.parameters() if param.requires_grad]
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(trained))
        accelerator.backward(model(pretrained.TOKENS, labels=pretrained.TOKENS).loss)
        optimizer.step()
        results.append(accelerator.farstep.state_dict()["state"])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_new_adapters_are_the_first_ranks_either_way(rank_servers, tmp_path):
    pretrained.save("llama", tmp_path)
    spawn(adapts_from_the_meta_device, 2, rank_servers, folder=tmp_path)
