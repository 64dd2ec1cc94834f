"""What is particular to Accelerate on its own."""

import uuid

import accelerate
import pytest
import torch
from loops import spawn, world
from torch import nn

import farstep
from farstep.accelerate import Accelerator


def wraps_without_moving_state():
    model = nn.Linear(4, 4)
    optimizer = farstep.AdamW(model.named_parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    job = optimizer._session.handle.job
    version, reads = job.version(), []
    farstep._job.state_io.read, read = (
        lambda *args, **_: reads.append(args),
        farstep._job.state_io.read,
    )
    accelerate.Accelerator(cpu=True).prepare(model, optimizer)
    farstep._job.state_io.read = read
    assert (job.version(), reads) == (version, [])
    assert optimizer.state_dict()["state"][0]["step"] == 1


def test_accelerates_own_wrapper_moves_no_state(rank_servers):
    spawn(wraps_without_moving_state, 1, rank_servers)


def refuses():
    accelerator, model = Accelerator(cpu=True), nn.Linear(4, 4)
    model = accelerator.prepare(model)
    with pytest.raises(farstep.UsageError, match="no optimizer has been prepared"):
        accelerator.backward(model(torch.ones(4)).sum())
    optimizer = accelerator.prepare(torch.optim.Adam(model.parameters()))
    with pytest.raises(farstep.UsageError, match="serves one optimizer"):
        accelerator.prepare(torch.optim.Adam(nn.Linear(1, 1).parameters()))
    accelerator.backward(model(torch.ones(4)).sum())
    with pytest.raises(farstep.UsageError, match="exactly its parameters"):
        accelerator.clip_grad_norm_(model.bias, 1)
    with pytest.raises(farstep.UsageError, match="2-norm"):
        accelerator.clip_grad_norm_(model.parameters(), 1, norm_type=1)
    with pytest.raises(farstep.UsageError, match="max_grad_norm="):
        accelerator.clip_grad_value_(model.parameters(), 1)
    norm = accelerator.clip_grad_norm_(model.parameters(), 1)
    with pytest.raises(farstep.UsageError, match="after that"):
        torch.isfinite(norm)
    optimizer.step()
    assert norm.item() == pytest.approx(20**0.5)
    moment = accelerator.farstep.read_state(model.bias)["exp_avg"]
    assert moment.tolist() == pytest.approx([0.1 / 20**0.5] * 4)

    # Clipping lasts for one step, as it would in PyTorch.
    optimizer.zero_grad()
    accelerator.backward(model(torch.ones(4)).sum())
    optimizer.step()
    later = accelerator.farstep.read_state(model.bias)["exp_avg"]
    assert later.tolist() == pytest.approx((0.9 * moment + 0.1).tolist())


def test_what_the_servers_cannot_do_is_refused(rank_servers):
    spawn(refuses, 1, rank_servers)


def loop_with_its_own_data(job):
    def start():
        accelerator, model = Accelerator(cpu=True, job=job, resume="auto"), nn.Linear(1, 1)
        optimizer = torch.optim.AdamW(model.parameters())
        model, optimizer = accelerator.prepare(model, optimizer)

        def step():
            accelerator.backward(model(torch.ones(1)).sum())
            optimizer.step()
            optimizer.zero_grad()

        return accelerator, step

    accelerator, step = start()
    for _ in range(3):
        step()
    accelerator, step = start()
    with pytest.raises(farstep.UsageError, match="has not asked where to start"):
        step()
    accelerator, step = start()
    for _ in range(accelerator.completed_steps, 5):
        step()
    assert accelerator.completed_steps == accelerator.farstep.last_step.step == 5
    accelerator.farstep.close(delete=True)


def test_a_resumed_loop_must_ask_where_it_stands(rank_servers):
    spawn(loop_with_its_own_data, 1, rank_servers, job=uuid.uuid4().hex)


def two_models_with_statistics():
    rank, _ = world()
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    first, second = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), nn.Linear(2, 1)
    optimizer = torch.optim.AdamW([*first.parameters(), *second.parameters()])
    first, second, optimizer = accelerator.prepare(first, second, optimizer)
    assert [p.dtype for p in first.parameters()] == [torch.bfloat16] * 2 + [torch.float32] * 2
    for _ in range(2):
        accelerator.backward(second(first(torch.randn(4, 2) + rank)).square().sum())
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        output = accelerator.gather(second(first.eval()(torch.ones(1, 2))))
    assert output[0] == output[1]


def test_replicas_of_two_models_agree_on_weights_and_buffers(rank_servers):
    spawn(two_models_with_statistics, 2, rank_servers)


def has_parameters_outside_the_optimizer():
    torch.manual_seed(world()[0])
    accelerator = Accelerator(cpu=True)
    model, teacher = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(model[1].parameters())
    model[0].requires_grad_(False)
    model, teacher, optimizer = accelerator.prepare(model, teacher, optimizer)
    model[0].requires_grad_()
    first, second = accelerator.gather(teacher.weight.detach())
    assert torch.equal(first, second)
    with pytest.raises(farstep.UsageError, match="nothing averages that over the ranks"):
        accelerator.backward(teacher(torch.ones(2)).sum())
    with pytest.raises(farstep.UsageError, match=r"tensor '0\.\w+' has a gradient"):
        accelerator.backward(model[0](torch.ones(2)).sum())

    model.zero_grad()
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.1})
    assert optimizer.param_groups[1]["param_names"] == ["0.weight", "0.bias"]
    accelerator.backward(model(torch.randn(2)).sum())
    optimizer.step()
    assert accelerator.farstep.read_state(model[0].weight)["step"] == 1
    first, second = accelerator.gather(model[0].weight.detach()[None])
    assert torch.equal(first, second)


def steps_an_optimizer_that_was_not_prepared():
    model = Accelerator(cpu=True).prepare(nn.Linear(2, 1))
    before = model.weight.clone()
    model(torch.ones(2)).sum().backward()
    torch.optim.SGD(nn.Linear(2, 1).parameters()).step()
    with pytest.raises(farstep.UsageError, match="this AdamW has not been prepared"):
        torch.optim.AdamW(model.parameters()).step()
    assert torch.equal(model.weight, before)
    with farstep.AdamW(model.named_parameters()) as averaging:
        averaging.step()


def test_replicas_cannot_drift_without_a_prepared_optimizer(rank_servers):
    spawn(steps_an_optimizer_that_was_not_prepared, 2, rank_servers)


def test_replicas_cannot_drift_outside_the_optimizer(rank_servers):
    spawn(has_parameters_outside_the_optimizer, 2, rank_servers)
