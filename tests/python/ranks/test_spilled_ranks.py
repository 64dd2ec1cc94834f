"""Two ranks on servers that spill, against the same run on servers that do not."""

import pytest
import torch
from launch import launch
from torch.distributed.device_mesh import init_device_mesh
from training import network, optimizer_for, sharded, state_of, train

from servers import CHUNK, addresses, wait_until
from tensors import assert_identical


def run_and_record(rank, layout, folder, others, resume):
    model = network(hidden=CHUNK // 4).bfloat16()
    if layout == "sharded":
        model = sharded(model, init_device_mesh("cpu", (2,)))
    with optimizer_for(model, overlap=True) as optimizer:
        if resume:
            optimizer.load(folder)
            train(model, optimizer, None, rank, 2, range(2, 3))
            optimizer.move(others)
            train(model, optimizer, None, rank, 2, range(3, 4))
        else:
            train(model, optimizer, None, rank, 2, range(2))
            optimizer.save(folder)
        state = state_of(optimizer)
        if rank == 0:
            torch.save(state, f"{folder}.pt")


# Ranks on two nodes are summed by the server.
@pytest.mark.parametrize(("layout", "nodes"), [("replicas", (1, 1)), ("sharded", (2,))])
def test_state_is_the_same_through_a_save_a_kill_a_load_and_a_move(
    start_server, tmp_path, layout, nodes
):
    def run(name, *flags, memory):
        options = {"layout": layout, "folder": tmp_path / name}
        for resume in (False, True):
            servers = [start_server(*flags, memory=memory) for _ in range(1 + resume)]
            options |= {"others": addresses(servers), "resume": resume}
            outcomes = launch(run_and_record, nodes, addresses(servers[:1]), options=options)
            assert not any(outcome.error for outcome in outcomes.values()), outcomes
            if flags:
                wait_until(lambda first=servers[0]: first.status()["spill_read"], "it has spilled")
            servers[0].kill()
        return torch.load(tmp_path / f"{name}.pt")

    spilled = run("spilled", f"--spill-dir={tmp_path}", memory="14MiB")
    assert_identical(spilled, run("resident", memory="1GiB"))
