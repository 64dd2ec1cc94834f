"""What a streamed step with micro-batches reads and writes of a spilling server's disk."""

import json
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import devices
import farstep
from devices import also_on_gpu
from servers import CHUNK, MIB, run_command, wait_until

LAYERS, WIDTH, STEPS, PASSES = 12, 512, 6, 4
PAGE, WEIGHTS = 12 * CHUNK, 2 * CHUNK  # Of one layer.
BUDGET = 4 * WEIGHTS
# For two buffers, the slots and the sums, and without sums for two pages.
MEMORY = 19 * MIB


def network(dtype=torch.bfloat16, frozen=0):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    for layer in model[::3][:frozen]:
        layer.requires_grad_(False)
    return model.to(devices.current(), dtype)


def loss_of(model, index, dtype=torch.bfloat16):
    inputs = 100 * torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(index))
    return model(inputs.to(devices.current(), dtype)).float().square().mean()


def train(place, servers, dtype=torch.bfloat16, frozen=0, then=lambda: None):
    """Returns the state, and what `then` gave before that was read."""
    model = network(dtype, frozen)
    options = {"delta": True, "servers": servers} if servers else {}
    with farstep.AdamW(model.named_parameters(), 1e-5, **options) as optimizer:
        if servers:
            farstep.stream_weights(model, optimizer, BUDGET)
        else:
            farstep.overlap(model, optimizer)
        for index in range(STEPS * PASSES):
            last = (index + 1) % PASSES == 0
            early = not last and place != "servers"
            with optimizer.no_sync(accumulate_on=place) if early else nullcontext():
                loss_of(model, index, dtype).backward()
            if last:
                optimizer.step()
                optimizer.zero_grad()
        seen = then()
        return optimizer.state_dict()["state"], seen


def settled(server, frozen=0):
    """The status, and the bytes of trained state on disk, once the last update has read those."""
    state = (server.jobs()[0]["spilled"] - frozen * WEIGHTS + PAGE // 2) // PAGE * PAGE
    assert state >= (LAYERS - frozen - 4) * PAGE
    wait_until(lambda: server.status()["spill_read"] >= STEPS * state, "every step has read")
    return server.status(), state


def assert_each_step_moves_the_state_once(status, state, summed, frozen=0):
    read, written = STEPS * state, (1 + STEPS) * state + frozen * WEIGHTS
    read += STEPS * 2 * PASSES * frozen * WEIGHTS
    if summed:
        # The first micro-batch finds the weights in the slots. The first step has no copy of them
        # on the disk yet, and may have read both buffers ahead in vain.
        read += STEPS * 2 * (PASSES - 1) * state // 6 + state + 2 * PAGE
        written += (1 + STEPS) * state // 6
    assert status["spill_read"] <= read
    assert status["spill_written"] <= written


@also_on_gpu(place=["gpu", "servers"], dtype=[torch.bfloat16], frozen=[0])
@pytest.mark.parametrize(
    ("place", "dtype", "frozen"),
    [
        *((place, torch.bfloat16, 0) for place in ("trainer", "host", "gpu", "servers")),
        ("servers", torch.float16, 0),
        ("servers", torch.bfloat16, 4),
        ("host", torch.bfloat16, 4),
    ],
)
def test_a_step_moves_the_state_once(place, dtype, frozen, start_server, tmp_path):
    memory = MEMORY - 2 * frozen * WEIGHTS
    server = start_server(f"--spill-dir={tmp_path}", memory=str(memory))
    state, seen = train(place, server.address, dtype, frozen, lambda: settled(server, frozen))
    assert_each_step_moves_the_state_once(*seen, place == "servers", frozen)
    torch.testing.assert_close(state, train(place, None, dtype, frozen)[0], rtol=0, atol=0)


@pytest.mark.parametrize("place", ["auto", "servers"])
def test_so_it_does_under_an_infinity_config(place, start_server, tmp_path):
    nvme = {"device": "nvme", "nvme_path": str(tmp_path)}
    zero = {"stage": 3, "offload_optimizer": nvme, "offload_param": nvme}
    zero |= {"stage3_max_live_parameters": 3 * CHUNK, "stage3_prefetch_bucket_size": CHUNK}
    config = {"zero_optimization": zero, "gradient_accumulation_steps": PASSES}
    config |= {"bf16": {"enabled": True}, "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}}}
    server = start_server(f"--spill-dir={tmp_path}", memory=str(MEMORY))
    engine = farstep.from_deepspeed_config(
        network(), config, servers=server.address, accumulate_on=place
    )
    with engine.optimizer:
        for index in range(STEPS * PASSES):
            engine.backward(loss_of(engine, index))
            engine.step()
        assert_each_step_moves_the_state_once(*settled(server), place == "servers")


def test_plan_counts_the_copy_of_the_weights_and_a_disk_without_room_is_only_slower(
    start_server, tmp_path
):
    flags = ["--server-memory=278MiB", "--server-spill=1GiB", f"--device-memory={BUDGET}", "--json"]
    flags += [f"--micro-batches={PASSES}", "--accumulate-on=servers"]
    plan = json.loads(run_command("plan", str(LAYERS * CHUNK), *flags).stdout)
    states = []
    for spill, copies in ((1024 * MIB, LAYERS), (LAYERS * PAGE, 0)):
        server = start_server(f"--spill-dir={tmp_path}", f"--spill={spill}", memory=str(MEMORY))
        state, status = train("servers", server.address, then=server.status)
        states.append(state)
        assert status["spill_used"] == LAYERS * PAGE + copies * WEIGHTS
        assert ("no room for a copy of streamed weights" in server.log()) == (not copies)
    assert plan["memory"]["server_disk"] == pytest.approx(LAYERS * (PAGE + WEIGHTS), abs=PAGE / 2)
    torch.testing.assert_close(*states, rtol=0, atol=0)
