"""Gradients that are not yet, or not for long, what they seem when overlap's hook gets them."""

import copy
import os
import signal
import threading
from contextlib import ExitStack, closing

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy

import farstep
from devices import keep_busy, only_on_gpu
from overlapping import Weighted
from ranks.launch import on_ranks
from ranks.training import Twin, loss_of, network, optimizer_for, sharded
from relay import Relay
from servers import CHUNK, PATIENCE
from tensors import assert_state

pytestmark = [only_on_gpu, pytest.mark.usefixtures("device")]


@on_ranks(1)
def test_fsdps_offloaded_gradients_are_pushed_once_they_have_arrived(rank):
    twin, mesh = Twin(network()), init_device_mesh("cuda", (1,))
    model = sharded(network(), mesh, offload_policy=CPUOffloadPolicy())
    # Each gradient is then pushed from its own hook.
    farstep._overlap.gradient_pusher.BATCH_BYTES = 1
    with optimizer_for(model, True) as optimizer:
        for step in range(2):
            loss = loss_of(model, step, 0)
            keep_busy()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            twin.backward(step, 1)
            twin.step()
            twin.assert_norm(optimizer)


@pytest.mark.parametrize("slow", [0, 1], ids=["default", "side"])
def test_small_gradients_from_two_streams_each_leave_behind_their_own(adamw, slow):
    model = nn.ModuleList([Weighted(), Weighted()])
    optimizer = adamw(model.parameters())
    farstep.overlap(model, optimizer)
    streams, losses = [torch.cuda.default_stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for index in (1 - slow, slow):  # Backward begins with the last.
        with torch.cuda.stream(streams[index]):
            losses.append(model[index](3))
    seeds = [torch.ones_like(loss) for loss in losses]
    torch.cuda.synchronize()
    with torch.cuda.stream(streams[slow]):
        keep_busy(0.3)
    with torch.cuda.stream(streams[1 - slow]):
        torch.autograd.backward(losses, seeds)
        optimizer.step()
    for layer in model:
        assert_state(optimizer, layer.weight, exp_avg=0.3)


class HeldPushes(Relay):
    """Lets no gradient through while `open` is clear."""

    def __init__(self, server_address):
        self.open, self.holding = threading.Event(), threading.Event()
        self.open.set()
        super().__init__(server_address)

    def _due(self, direction, count):
        if direction == "push" and count > 4096 and not self.open.is_set():
            self.holding.set()
            self.open.wait(PATIENCE)
        return super()._due(direction, count)


class Product(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(40 * CHUNK, device="cuda"))

    def forward(self, factor):
        return (self.weight * factor).sum()


def graphed(model, factor):
    return torch.cuda.make_graphed_callables(model, (factor,), num_warmup_iters=1)


def compiled(model, _):
    return torch.compile(model, backend="cudagraphs")


@pytest.mark.parametrize("capture", [graphed, compiled])
def test_a_graphs_next_replay_does_not_change_gradients_on_their_way(adamw, server, capture):
    factors = [torch.tensor(value, device="cuda") for value in (1.0, 2.0)]
    model = Product()
    wrapped = capture(model, factors[0].clone())
    with closing(HeldPushes(server.address)) as link:
        optimizer = adamw(model.parameters(), servers=link.address)
        farstep.overlap(wrapped, optimizer)
        for step in range(1, 4):
            optimizer.synchronize()
            link.open.clear()
            torch.compiler.cudagraph_mark_step_begin()
            wrapped(factors[0]).backward()
            torch.compiler.cudagraph_mark_step_begin()
            loss = wrapped(factors[1])
            # The second pass has been replayed by the time that its gradient is seen.
            with model.weight.register_hook(
                lambda _: (torch.cuda.synchronize(), link.open.set())[1]
            ):
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            optimizer.synchronize()
            assert_state(optimizer, model.weight, exp_avg=3 * (1 - 0.9**step))
        optimizer.close()


def test_a_backward_pass_cannot_be_captured_with_overlap(adamw):
    model = Weighted()
    farstep.overlap(model, adamw(model.parameters()))
    refusal = pytest.raises(farstep.UsageError, match="cannot be captured in a CUDA graph")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), refusal:
        model(1).backward()


def test_pulls_that_are_under_way_do_not_spoil_a_capture(adamw, valve):
    model, values = Weighted(CHUNK), torch.zeros(1, device="cuda")
    optimizer = adamw(model.parameters(), servers=valve.address)
    farstep.overlap(model, optimizer)
    model(1).backward()
    graph = torch.cuda.CUDAGraph()
    with ExitStack() as capture:
        with valve.shut():
            optimizer.step()
            capture.enter_context(torch.cuda.graph(graph))
        values += 1
        optimizer.synchronize()
    graph.replay()
    assert values.item() == 1
    assert_state(optimizer, model.weight, master=0.9)


def test_moving_a_model_with_used_gradients_names_the_fix(adamw):
    model = Weighted()
    optimizer = adamw(model.parameters())
    farstep.overlap(model, optimizer)
    model(1).backward()
    optimizer.step()
    with pytest.raises(farstep.UsageError, match=r"call zero_grad\(\) before model.to"):
        model.cpu()
    optimizer.zero_grad()
    assert torch.equal(model.cpu().weight, torch.full([512], 0.9).bfloat16())


@pytest.fixture
def ctrl_c():
    """A shell has its background jobs ignore SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_ends_a_wait_within_backward(adamw, server, ctrl_c):
    layer = Weighted(8 * CHUNK)
    model = nn.ModuleList([layer, copy.deepcopy(layer)])
    with closing(HeldPushes(server.address)) as link:
        optimizer = adamw(model.parameters(), servers=link.address)
        farstep.overlap(model, optimizer, gradient_memory=0)

        def interrupt():
            link.holding.wait(PATIENCE)
            os.kill(os.getpid(), signal.SIGINT)

        link.open.clear()
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt) as caught:
            (model[0](5) + model[1](5)).backward()
        assert "gradient_pusher.py" in {entry.path.name for entry in caught.traceback}
        link.open.set()
        optimizer.zero_grad()
        (model[0](1) + model[1](1)).backward()
        optimizer.step()
        optimizer.synchronize()
        assert_state(optimizer, layer.weight, step=1, exp_avg=0.1)
        optimizer.close()


def test_ctrl_c_that_no_wait_hears_comes_when_backward_ends(adamw, ctrl_c):
    model = nn.ModuleList([Weighted(8 * CHUNK), Weighted()])
    farstep.overlap(model, adamw(model.parameters()))
    late = model[1](1)
    model[1].weight.register_post_accumulate_grad_hook(
        lambda _: os.kill(os.getpid(), signal.SIGINT)
    )
    with pytest.raises(KeyboardInterrupt):
        (late + model[0](1)).backward()
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
