"""What only ranks on GPUs have: a choice of GPU, NCCL groups, and collectives that end late."""

import os
import uuid

import pytest
import torch
import torch.distributed as dist

import farstep
from devices import only_on_gpu, only_simulated
from ranks.launch import launch, on_ranks
from ranks.training import Probe, Twin, network, optimizer_for, plain_adamw, train
from servers import CHUNK, wait_until
from tensors import assert_state

pytestmark = [only_on_gpu, pytest.mark.usefixtures("device")]
SIZES = [[5 * CHUNK + 1], [7], [300]]
REMOTE_ERROR = 6


def store():
    return dist.distributed_c10d._get_default_store()


def step(model, optimizer, *gradients):
    model(*gradients).backward()
    optimizer.step()
    optimizer.zero_grad()


@on_ranks(2, gpus=[3, 1])
def test_ranks_may_have_any_gpus_and_touch_no_other(rank):
    for overlap in (False, True):
        twin, model = Twin(network()), network()
        with optimizer_for(model, overlap) as optimizer:
            train(model, optimizer, twin, rank, 2)
            twin.assert_matches(optimizer)
    used = [gpu for gpu in range(4) if torch._C._cuda_hasPrimaryContext(gpu)]
    assert used == [[3, 1][rank]]


@on_ranks(2, gpus=[0, 0], backend="gloo")
def test_two_ranks_may_share_a_gpu_over_gloo(rank):
    for overlap in (False, True):
        model = Probe(*SIZES)
        with plain_adamw(model, overlap) as optimizer:
            for _ in range(2):
                step(model, optimizer, *[1 + 2 * rank] * 3)
            optimizer.synchronize()
            for p in model.weights:
                assert_state(optimizer, p, master=0.8, exp_avg=0.38)


@only_simulated
@on_ranks(2)
def test_closing_and_failing_leave_no_communicator(rank):
    import simulated_gpu

    before, model = simulated_gpu.get("communicators"), Probe([3])
    with plain_adamw(model, False) as optimizer:
        step(model, optimizer, 1)
        assert simulated_gpu.get("communicators") == before + 1
    assert simulated_gpu.get("communicators") == before
    optimizer = plain_adamw(model, False)
    with pytest.raises(KeyboardInterrupt), optimizer._session.handle.guard():
        raise KeyboardInterrupt
    assert simulated_gpu.get("communicators") == before


@on_ranks(2)
def test_backward_does_not_wait_for_a_slow_neighbours_reductions(rank):
    model = Probe(*SIZES)
    with plain_adamw(model, True) as optimizer:
        if rank == 1:
            reduce = optimizer._session.node.reduce
            optimizer._session.node.reduce = lambda *args: (store().wait(["done"]), reduce(*args))
        model(1, 1, 1).backward()
        if rank == 0:
            wait_until(torch.cuda.current_stream().query, "the trainer's stream is idle")
            store().set("done", "")
        optimizer.step()
        assert_state(optimizer, model.weights[0], master=0.9, exp_avg=0.1)


def lose_a_neighbour(rank, method, overlap):
    model = Probe(*SIZES)
    optimizer = plain_adamw(model, overlap, timeout=3)
    step(model, optimizer, 1, 1, 1)
    optimizer.synchronize()
    if rank == 1:
        setattr(optimizer._session.node, method, lambda *_: os._exit(1))
    with pytest.raises(farstep.UnavailableError, match=r"rank 1\b"):
        step(model, optimizer, 1, 1, 1)
    # Nothing is left pending, and each weight is that of one step or the next.
    values = {value for p in model.weights for value in p.data.unique().tolist()}
    assert values <= set(torch.tensor([0.9, 0.8]).bfloat16().tolist())


@pytest.mark.parametrize(
    ("method", "overlap"), [("reduce", False), ("reduce", True), ("gather", False)]
)
def test_a_neighbour_that_dies_before_a_collective_is_named_and_spoils_no_weight(
    rank_servers, method, overlap
):
    options = {"method": method, "overlap": overlap}
    outcome = launch(lose_a_neighbour, [2], rank_servers[:1], [1], options=options)[0]
    assert not outcome.error, outcome.trace


def abort_a_reduction(rank, job):
    """PyTorch's watchdog sees an error of NCCL's, and has been told not to end the process."""
    import simulated_gpu

    os.environ.update(TORCH_NCCL_ASYNC_ERROR_HANDLING="2", TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="10")
    model = Probe([3], [3 * CHUNK])
    optimizer = plain_adamw(model, True, timeout=10, job=job)
    step(model, optimizer, 1, 1)
    node = optimizer._session.node
    if rank == 1:
        node.reduce = lambda *_: store().wait(["aborted"])
    loss = model(1, 1)
    torch.cuda.synchronize()
    loss.backward()
    if rank == 0:
        with simulated_gpu.setting("nccl_error", REMOTE_ERROR):
            wait_until(node._collectives.stream(model.weights[0].device).query, "it is aborted")
        store().set("aborted", "")
    with pytest.raises(farstep.Error):
        optimizer.step()
    store().set(f"failed {rank}", "")
    store().wait(["failed 0", "failed 1"])
    optimizer.close()
    model.zero_grad()
    with plain_adamw(model.cpu(), False, job=job, resume=True) as heir:
        assert heir.read_state(model.weights[1])["step"] == 1


@only_simulated
def test_the_sums_of_an_aborted_collective_are_not_committed(rank_servers):
    options = {"job": uuid.uuid4().hex}
    for outcome in launch(abort_a_reduction, [2], rank_servers[:1], options=options).values():
        assert not outcome.error, outcome.trace
