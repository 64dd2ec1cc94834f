"""Ranks that start from files, with their models on the meta device."""

import os
import signal
import time

import pytest
import torch
from launch import group_of, launch, on_ranks
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from training import Probe, Twin, network, optimizer_for, plain_adamw, sharded, state_of, train

import farstep
from farstep._loading import pretrained, sources
from pretrained import from_pretrained, logits_of, on_meta, save
from servers import CHUNK


def on_cpu(path):
    return farstep.Pretrained(path, device="cpu")


def saved_by_each(rank, tmp_path, model):
    path = tmp_path / f"{rank}.safetensors"
    save_file(model.state_dict(), path)
    return on_cpu(path)


@pytest.mark.parametrize("fsdp", [False, True], ids=["replicas", "fsdp"])
@on_ranks(2, 1)
def test_training_goes_on_from_the_file_as_in_one_process(rank, tmp_path, fsdp):
    pretrained._PIECE = 5
    twin, model = Twin(network()), network().to("meta")
    for each in (model, twin.model):
        each[0].up.requires_grad_(False)
    if fsdp:
        sharded(model, init_device_mesh("cpu", (3,)))
    optimizer = optimizer_for(model, True, init_from=saved_by_each(rank, tmp_path, network()))
    train(model, optimizer, twin, rank, 3)
    model.requires_grad_()
    twin.model.requires_grad_()
    train(model, optimizer, twin, rank, 3, [3])
    twin.assert_matches(optimizer)


@on_ranks(2)
def test_sharded_hugging_face_models_give_the_logits_of_from_pretrained(rank, tmp_path):
    pretrained._PIECE = 500
    for kind in ("tied llama", "mixtral"):
        folder = tmp_path / f"{kind} {rank}"
        # Under torch.distributed, only rank 0 would save.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.distributed, "is_initialized", lambda: False)
            saved = save(kind, folder)
        model = on_meta(folder)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        with plain_adamw(model, False, init_from=on_cpu(folder)) as optimizer:
            for state, p in zip(state_of(optimizer), saved.parameters(), strict=True):
                assert torch.equal(state["master"], p)
            assert torch.equal(logits_of(model), logits_of(from_pretrained(folder)))


@on_ranks(4)
def test_each_rank_reads_only_its_own_part_of_any_layout(rank, tmp_path):
    mesh = init_device_mesh("cpu", (2, 2))
    layouts = [[Shard(1), Shard(0)], [Shard(2), Shard(2)], [Replicate(), Shard(1)]]
    saved = nn.ParameterList([*(torch.randn(5, 7, 9) for _ in layouts), torch.randn(8, CHUNK)])
    model = nn.ParameterList(p.to("meta", torch.bfloat16) for p in saved)
    for index, placements in enumerate(layouts):
        model[index] = nn.Parameter(distribute_tensor(model[index], mesh, placements))
    counts, read = [], sources._read

    def counting(*arguments):
        piece = read(*arguments)
        counts.append(piece.numel())
        return piece

    sources._read = counting
    optimizer = plain_adamw(model, False, init_from=saved_by_each(rank, tmp_path, saved))
    assert 2 * CHUNK <= sum(counts) < 2 * CHUNK + 1000
    for state, p in zip(state_of(optimizer), saved, strict=True):
        assert torch.equal(state["master"], p)
        assert torch.equal(state["weight"], p.bfloat16())


@on_ranks(2)
def test_a_stage_may_take_longer_than_the_timeout_to_load(rank, tmp_path):
    saved = Probe(*[[3]] * 25, dtype=torch.float32)
    origin = saved_by_each(rank, tmp_path, saved)
    read = sources._read
    sources._read = lambda *arguments: time.sleep(0.1 * rank) or read(*arguments)
    model = Probe(*[[3]] * (25 if rank else 1)).to("meta")
    plain_adamw(model, False, init_from=origin, timeout=2, replica_group=group_of([[0], [1]]))
    assert all(p.tolist() == [1, 1, 1] for p in model.weights)


def load_with_a_victim(rank, path):
    if rank == 4:
        sources._read = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    plain_adamw(Probe([6 * CHUNK]).to("meta"), False, init_from=on_cpu(path), timeout=3)


def test_one_of_six_ranks_that_dies_while_it_loads_is_named(rank_servers, tmp_path):
    path = tmp_path / "model.safetensors"
    save_file(Probe([6 * CHUNK]).state_dict(), path)
    outcomes = launch(load_with_a_victim, [6], rank_servers[:1], options={"path": path})
    assert outcomes.pop(4).error == "died"
    for outcome in outcomes.values():
        assert "rank 4 " in outcome.error, outcome
