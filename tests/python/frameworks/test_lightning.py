"""What is particular to the Lightning strategy."""

import os
import shutil
import socket
import uuid
from dataclasses import replace

import pytest

pytest.importorskip("lightning", reason="the GPU bundle runs with what its host has")

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, WeightAveraging
from loops import Plan, lightning_module, quiet, samples, spawn, tiny_gpt, train
from torch.utils.data import DataLoader

import farstep
from devices import also_on_gpu
from farstep.lightning import FarstepStrategy
from ranks.launch import launch


def module():
    return lightning_module(tiny_gpt(), lambda network: torch.optim.AdamW(network.parameters()))


def fit(strategy, model=None, **options):
    trainer = lightning.Trainer(strategy=strategy, **quiet() | options)
    trainer.fit(model or module(), DataLoader(samples(), 2))
    return trainer


def join_two_nodes(rank, port, absent=(), dies=(), timeout=3, **options):
    """As a scheduler would start them, each knowing only where the first one listens."""
    dist.destroy_process_group()
    names = {"NODE_RANK": rank // 2, "LOCAL_RANK": rank % 2, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in names.items()}, MASTER_ADDR="127.0.0.1")
    if rank in absent:
        return
    model = module()
    if rank in dies:
        model.setup = lambda stage: os._exit(1)
    strategy = FarstepStrategy(timeout=timeout, **options)
    fit(strategy, torch.nn.Module.to(model, "meta") if options else model, devices=2, num_nodes=2)


@pytest.fixture
def four_ranks(rank_servers):
    def start(**options):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        outcomes = launch(join_two_nodes, [2, 2], rank_servers, options={"port": port, **options})
        return [outcomes[rank].error for rank in range(4)]

    return start


def test_the_strategy_starts_its_own_process_group(four_ranks):
    assert four_ranks(timeout=60) == [""] * 4


def test_the_rendezvous_names_a_rank_that_never_comes(four_ranks):
    for error in four_ranks(absent=[3])[:3]:
        assert "rank 3 of 4 did not come to start training within 3 s" in error
        assert "process 1 of node 1" in error


def test_a_rank_that_dies_while_loading_is_named(four_ranks):
    errors = four_ranks(dies=[2])
    for rank in (0, 1, 3):
        assert "rank 2 of 4 did not come to the barrier at post_setup" in errors[rank]


def test_the_others_name_a_first_rank_that_never_listens(four_ranks):
    for error in four_ranks(absent=[0], timeout=1)[1:]:
        assert "UnavailableError: rank 0 did not answer within 1 s at 127.0.0.1:" in error


def test_every_rank_hears_that_the_models_will_not_fit(four_ranks):
    for error in four_ranks(model_size=44 * 10**12, timeout=30):
        assert "2 more ranks x 44000.0 GB of model" in error
        assert "init_from=" in error


def would_not_fit():
    model = module()
    # Untouched, so it costs nothing here.
    size = farstep._native.available_memory() // 3
    model.register_buffer("large", torch.empty(size, dtype=torch.uint8))
    strategy = FarstepStrategy()
    with pytest.raises(farstep.OutOfMemoryError, match="5 more ranks x"):
        fit(strategy, model, devices=6)
    assert strategy.launcher.procs == []


def test_no_process_is_started_whose_model_would_not_fit(rank_servers):
    spawn(would_not_fit, 1, rank_servers)


def rotates_and_saves_after_fitting(folder):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_last=True)
    model = module()
    options = {"callbacks": [saver], "enable_checkpointing": True, "precision": "bf16-true"}
    trainer = fit(FarstepStrategy(), model, **options)
    trainer.save_checkpoint(folder / "end.ckpt")
    kept = ("end.ckpt", "last.ckpt", "step=3.ckpt")
    assert sorted(os.listdir(folder)) == [name + end for name in kept for end in ("", ".farstep")]  # noqa: PTH208
    assert len(list((folder / "last.ckpt.farstep").iterdir())) == 1
    saved = torch.load(folder / "end.ckpt", weights_only=True)["state_dict"]
    torch.testing.assert_close(saved, dict(model.state_dict()), rtol=0, atol=0)
    (result,) = trainer.validate(model, DataLoader(samples(), 2), verbose=False)
    assert 0 < result["loss"] < 4

    later = lightning.Trainer(strategy=FarstepStrategy(), **quiet() | {"max_steps": 5})
    later.fit(module(), DataLoader(samples(), 2), ckpt_path=folder / "end.ckpt")
    assert later.strategy.farstep.last_step.step == later.global_step == 5


@also_on_gpu()
def test_checkpoints_are_rotated_with_their_state_and_saved_after_fit(rank_servers, tmp_path):
    spawn(rotates_and_saves_after_fitting, 1, rank_servers, folder=tmp_path)


def optimizes_by_hand(job):
    def manual():
        model = module()
        model.automatic_optimization = False

        def training_step(batch):
            optimizer = model.optimizers()
            for _ in range(2):
                optimizer.zero_grad()
                model.manual_backward(model.network(**batch).loss)
                model.clip_gradients(optimizer, 0.5, "norm")
                optimizer.step()
            model.lr_schedulers().step()

        model.training_step = training_step
        return model

    theirs, first, ours = manual(), manual(), manual()
    torch.manual_seed(0)
    fit("ddp", theirs, max_steps=8)
    torch.manual_seed(0)
    fit(FarstepStrategy(job=job), first, max_steps=4)
    trainer = fit(FarstepStrategy(job=job, resume=True), ours, max_steps=8)
    assert trainer.strategy.farstep.last_step.step == 8
    with torch.no_grad():
        batch = next(iter(DataLoader(samples(), 2)))
        losses = [model.eval().network(**batch).loss.item() for model in (ours, theirs)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    trainer.strategy.farstep.close(delete=True)


def test_manual_optimization_matches_and_resumes(rank_servers):
    spawn(optimizes_by_hand, 1, rank_servers, job=uuid.uuid4().hex)


def refuses(plan):
    with pytest.raises(farstep.UsageError, match="clip by the norm"):
        train(replace(plan, arguments={"gradient_clip_algorithm": "value"}))
    with pytest.raises(farstep.UsageError, match="not 64-true"):
        fit(FarstepStrategy(), precision="64-true")
    other = lightning_module(tiny_gpt(), lambda network: torch.optim.Rprop(network.parameters()))
    with pytest.raises(farstep.UsageError, match="Rprop"):
        fit(FarstepStrategy(), other)


def test_what_the_servers_cannot_do_is_refused(rank_servers, tmp_path):
    spawn(refuses, 1, rank_servers, plan=Plan("lightning", tmp_path))


class Unsized(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(samples()[:6])


def resumes_without_a_length(folder):
    def steps_taken(checkpoint=None, **saving):
        taken = []
        counter = LambdaCallback(
            on_train_batch_end=lambda t, *_: taken.append((t.current_epoch, t.global_step))
        )
        saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)
        options = {"enable_checkpointing": True, "max_steps": -1, "max_epochs": 3}
        trainer = lightning.Trainer(
            strategy=FarstepStrategy(), callbacks=[counter, saver], **quiet() | options
        )
        trainer.fit(module(), DataLoader(Unsized(), 2), ckpt_path=checkpoint)
        return taken

    for saving in ({"every_n_train_steps": 1}, {"every_n_epochs": 1}):
        shutil.rmtree(folder, ignore_errors=True)
        oracle = steps_taken(**saving)
        for step in (2, 3) if "every_n_train_steps" in saving else (3,):
            assert steps_taken(folder / f"step={step}.ckpt", **saving) == oracle[step:], saving


def test_a_loader_without_a_length_loses_no_epoch(rank_servers, tmp_path):
    spawn(resumes_without_a_length, 1, rank_servers, folder=tmp_path / "run")


def averages_weights(job):
    with pytest.warns(farstep.FarstepWarning, match="what WeightAveraging keeps"):
        trainer = fit(FarstepStrategy(job=job), callbacks=[WeightAveraging()])
    trainer.strategy.farstep.close(delete=True)


def test_what_a_live_resume_would_lack_is_named(rank_servers):
    spawn(averages_weights, 1, rank_servers, job=uuid.uuid4().hex)
