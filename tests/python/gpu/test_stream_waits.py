"""Every place where the package orders CUDA streams, with a case that needs it.

Each case passes as the package is, and fails with that one statement taken out.
"""

import ast
import importlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import devices
import farstep
from devices import keep_busy, only_on_gpu, only_simulated
from ranks.launch import launch
from ranks.training import Probe, plain_adamw
from servers import CHUNK
from tensors import assert_state

PACKAGE = Path(farstep.__file__).parent
# PyTorch's methods, and the package's own that only call those.
ORDERING = {"wait_stream", "wait_event", "record_stream"}
ORDERING |= {"wait_for_trainer", "make_trainer_wait", "follow"}
BUSY = 0.4


def trained(*shapes, overlap=True):
    """After one step, so that every layout has been learned and nothing below waits for that."""
    model = Probe(*shapes, dtype=torch.float32)
    optimizer = plain_adamw(model, overlap)
    one = torch.ones((), device="cuda")
    model(*[one] * len(shapes)).backward()
    optimizer.step()
    optimizer.zero_grad()
    with optimizer._session.handle.guard():
        optimizer._session.synchronize(together=True)
    torch.cuda.synchronize()
    dist.barrier()
    return model, optimizer, one


def finish(model, optimizer):
    optimizer.step()
    optimizer.synchronize()
    for p in model.weights:
        assert_state(optimizer, p, master=0.8, exp_avg=0.19)


def reduce_behind_backward():
    model, optimizer, one = trained([2 * CHUNK])
    loss = model(one)
    keep_busy(BUSY)
    loss.backward()
    # These take the memory of any gradient that has been let go.
    others = [torch.full_like(model.weights[0], 9) for _ in range(8)]
    finish(model, optimizer)
    del others


def gradients_from_two_streams():
    model, optimizer, one = trained([3], [3])
    losses, streams = [], [torch.cuda.Stream(), torch.cuda.Stream()]
    for p, stream in zip(model.weights, streams, strict=True):
        with torch.cuda.stream(stream):
            losses.append((p * one).sum())
    torch.cuda.synchronize()
    with torch.cuda.stream(streams[1]):
        keep_busy(BUSY)
    torch.autograd.backward(losses, [one, one])
    finish(model, optimizer)


def reduce_on_a_second_stream():
    """As when a streamed layer's fetch reduces the gradients of an earlier one."""
    _, optimizer, one = trained([3])
    session = optimizer._session
    (tensor,), (bucket,) = session.registry.tensors, session.node.buckets
    with session.handle.guard():
        keep_busy(BUSY)
        gradient = one.expand(3) * 2
        session.node.follow(tensor.device)
        with torch.cuda.stream(torch.cuda.Stream()):
            session.node.reduce(bucket, {tensor: gradient})
        session.node.finish()
        session.handle.drain()


def use_on_a_second_stream():
    model, optimizer, one = trained([3])
    model(one).backward()
    optimizer.step()
    session = optimizer._session
    with torch.cuda.stream(torch.cuda.Stream()), session.handle.guard():
        keep_busy(BUSY)
        session.weights.wait_for_all(together=True)
    assert model.weights[0].sum().item() == pytest.approx(2.4)


def gather_in_forward():
    """One rank has no part of so small a tensor, and so no transfer that would wait."""
    model, optimizer, one = trained([3])
    model(one).backward()
    keep_busy(BUSY)
    seen = model.weights[0].detach() + 0
    optimizer.step()
    assert model(one).item() == pytest.approx(2.4)
    assert seen.tolist() == pytest.approx([0.9] * 3)


def gather_at_a_load():
    model, optimizer, _ = trained([3], overlap=False)
    session = optimizer._session
    keep_busy(BUSY)
    model.weights[0].data.zero_()
    with session.handle.guard():
        session.reload_weights(session.registry.tensors)
    assert model.weights[0].tolist() == pytest.approx([0.9] * 3)


def gather_a_streamed_layer():
    _, optimizer, _ = trained([3])
    memory = torch.zeros(2, dtype=torch.uint8, device="cuda")
    keep_busy(BUSY)
    memory.fill_(1 + dist.get_rank())
    optimizer._session.node.gather_shares(memory)
    assert memory.tolist() == [1, 2]


def offloaded_gradient():
    """As FSDP2's CPUOffloadPolicy delivers it, up to PyTorch 2.11."""
    mesh = init_device_mesh("cuda", (2,))
    model = nn.ParameterList([distribute_tensor(torch.ones(4 * CHUNK), mesh, [Shard(0)])])
    p = model[0] = nn.Parameter(model[0].detach().cpu())
    optimizer = plain_adamw(model, True)
    on_gpu = torch.ones(2 * CHUNK, device="cuda")
    keep_busy(BUSY)
    p.grad = DTensor(on_gpu.to("cpu", non_blocking=True), p._spec, requires_grad=False)
    for hook in p._post_accumulate_grad_hooks.values():
        hook(p)
    optimizer.step()
    assert optimizer.last_step.grad_norm == pytest.approx((4 * CHUNK) ** 0.5)


def sum_behind_backward(place):
    model, optimizer, one = trained([2 * CHUNK])
    with optimizer.no_sync(accumulate_on=place):
        loss = model(one)
        keep_busy(BUSY)
        loss.backward()
    # A push is ordered after the current stream, which must not happen to be late enough.
    with torch.cuda.stream(torch.cuda.Stream()):
        optimizer.step()
    optimizer.synchronize()
    assert_state(optimizer, model.weights[0], master=0.8, exp_avg=0.19)


def sum_on_the_host():
    sum_behind_backward("host")


def sum_on_the_gpu():
    sum_behind_backward("gpu")


# By function, and the method that the statement calls.
CASES = {
    "_job.node_reducer.wait_for_trainer.wait_stream": reduce_behind_backward,
    "_job.node_reducer.make_trainer_wait.wait_stream": gather_in_forward,
    "_job.node_reducer.follow.wait_stream": gradients_from_two_streams,
    "_overlap.gradient_pusher._release.follow": gradients_from_two_streams,
    "_job.node_reducer.reduce.follow": reduce_on_a_second_stream,
    "_job.node_reducer.gather.follow": use_on_a_second_stream,
    "_job.weight_sync.wait.follow": use_on_a_second_stream,
    "_job.node_reducer.reduce.wait_for_trainer": reduce_behind_backward,
    "_job.node_reducer.reduce.record_stream": reduce_behind_backward,
    "_job.node_reducer.finish.wait_for_trainer": gather_in_forward,
    "_job.node_reducer.gather.wait_for_trainer": gather_at_a_load,
    "_job.node_reducer.gather.make_trainer_wait": gather_in_forward,
    "_job.node_reducer.gather_shares.wait_for_trainer": gather_a_streamed_layer,
    "_job.node_reducer.gather_shares.make_trainer_wait": gather_a_streamed_layer,
    "_job.collectives.all_to_all.wait": reduce_behind_backward,
    "_job.collectives.all_gather.wait": gather_in_forward,
    "_overlap.borrowing.safe_to_borrow.synchronize": offloaded_gradient,
    "_job.sums.add.wait_event": sum_on_the_host,
    "_job.sums._arrived.synchronize": sum_on_the_host,
    "_job.sums.add.synchronize": sum_on_the_gpu,
}


def orders_streams(call):
    name, text = call.func.attr, ast.unparse(call)
    collective = name == "wait" and "_group(" in text and "_CPU" not in text
    if name == "follow" and "device" not in text:  # The streaming has a method of that name too.
        return False
    blocks = name == "synchronize" and ("cuda" in text or "event" in text)
    return name in ORDERING or collective or blocks


def waits_in(path):
    """Yields the name of each such statement, with it and its function."""
    module = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
    for function in ast.walk(ast.parse(path.read_text())):
        for node in ast.walk(function) if isinstance(function, ast.FunctionDef) else ():
            match node:
                case ast.Expr(ast.Call(ast.Attribute()) as call) if orders_streams(call):
                    yield f"{module}.{function.name}.{call.func.attr}", node, function


def take_out(name):
    module = importlib.import_module("farstep." + name.rsplit(".", 2)[0])
    _, statement, function = next(w for w in waits_in(Path(module.__file__)) if w[0] == name)
    statement.value = (
        statement.value.func.value
    )  # The object is left, and its method is not called.
    scope = {}
    exec(compile(ast.Module([function], []), module.__file__, "exec"), vars(module), scope)
    classes = (each for each in vars(module).values() if isinstance(each, type))
    owner = next(
        (c for c in classes if c.__module__ == module.__name__ and function.name in vars(c)), module
    )
    getattr(owner, function.name).__code__ = scope[function.name].__code__


def run_case(rank, case, without=None):
    if without:
        take_out(without)
    globals()[case]()
    devices.assert_no_faults()
    dist.barrier()


def test_every_wait_in_the_package_has_a_case():
    found = [name for path in PACKAGE.rglob("*.py") for name, *_ in waits_in(path)]
    assert sorted(found) == sorted(CASES)


@only_on_gpu
@pytest.mark.parametrize("case", sorted({case.__name__ for case in CASES.values()}))
def test_the_case_passes(device, rank_servers, case):
    for outcome in launch(run_case, [2], rank_servers[:1], options={"case": case}).values():
        assert not outcome.error, outcome.trace


@only_on_gpu
@only_simulated
@pytest.mark.parametrize("wait", CASES)
def test_the_case_fails_without_the_wait(device, rank_servers, wait):
    options = {"case": CASES[wait].__name__, "without": wait}
    # On a host that stalls for longer than the GPU is kept busy, there is no race to find.
    for _ in range(3):
        outcomes = launch(run_case, [2], rank_servers[:1], fail_fast=True, options=options)
        if errors := [outcome.error for outcome in outcomes.values() if outcome.error]:
            break
    # Wrong values, a race, or gradients that are not finite.
    assert any(error.startswith(("AssertionError", "FarstepWarning")) for error in errors), errors
