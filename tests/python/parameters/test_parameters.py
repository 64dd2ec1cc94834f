"""The tensors that an optimizer can be given: shapes, layouts, dtypes, ties and swaps."""

import warnings

import pytest
import torch
from torch import nn

import farstep
from reference import Reference
from servers import CHUNK, addresses, parameters_on
from tensors import assert_state, fill_gradients, ones, randn, randomize_gradients, step_with


def assert_trains_like_pytorch(params, servers, set_gradients=randomize_gradients):
    reference = Reference(params, lr=0.01, max_grad_norm=1.0)
    with farstep.AdamW(params, lr=0.01, max_grad_norm=1.0, servers=servers) as opt:
        for _ in range(2):
            set_gradients(params)
            opt.step()
            assert opt.last_step.grad_norm == pytest.approx(reference.step())
        reference.assert_matches(opt)


def test_scalars_and_empty_tensors_are_updated(servers):
    assert_trains_like_pytorch([randn(), randn(0), randn(1), randn(3, 0, 2)], servers)


def test_a_job_of_one_empty_tensor_steps(servers):
    assert_trains_like_pytorch([randn(0)], servers)


def test_sizes_around_a_chunk_are_updated(servers):
    sizes = (CHUNK - 1, 1, CHUNK, CHUNK + 1, 2 * CHUNK + 17)
    assert_trains_like_pytorch([randn(size) for size in sizes], servers)


def test_thousands_of_small_tensors_are_updated(servers):
    assert_trains_like_pytorch([randn(1 + index % 67) for index in range(2000)], servers)


LAYOUTS = {
    "contiguous": lambda: torch.randn(600, 500).bfloat16(),
    "transposed": lambda: torch.randn(500, 600).bfloat16().t(),
    "strided": lambda: torch.randn(600, 1000).bfloat16()[:, ::2],
    "unaligned": lambda: torch.randn(300_001).bfloat16()[1:].view(600, 500),
}


@pytest.mark.parametrize("gradient", ["contiguous", "transposed", "unaligned"])
@pytest.mark.parametrize("weight", LAYOUTS)
def test_elements_are_matched_by_index_not_by_address(servers, weight, gradient):
    p = nn.Parameter(LAYOUTS[weight]())
    place = (p.data_ptr(), p.stride())

    def set_gradients(_):
        p.grad = LAYOUTS[gradient]()

    assert_trains_like_pytorch([p], servers, set_gradients)
    assert (p.data_ptr(), p.stride()) == place


def test_a_channels_last_convolution_is_updated(servers):
    conv = nn.Conv2d(3, 8, 3).bfloat16().to(memory_format=torch.channels_last)
    assert_trains_like_pytorch(list(conv.parameters()), servers)


def test_a_broadcast_gradient_is_read_in_full(adamw, servers):
    p = ones(40, 50)
    opt = adamw([p], servers=servers)
    p.grad = torch.tensor(2.0, dtype=p.dtype).expand(p.shape)
    opt.step()
    assert_state(opt, p, master=0.9, exp_avg=0.2)


def test_a_view_does_not_write_outside_itself(adamw, servers):
    buffer = torch.ones(1000, dtype=torch.bfloat16)
    opt = adamw([nn.Parameter(buffer[3:200]), nn.Parameter(buffer[301:900:2])], servers=servers)
    expected = buffer.clone()
    expected[3:200] = expected[301:900:2] = 0.9
    step_with(opt, 1.0)
    assert torch.equal(buffer, expected)


def test_tied_weights_are_held_once_and_each_dtype_is_kept(adamw, three_servers):
    embedding, head = nn.Embedding(50, 8).bfloat16(), nn.Linear(8, 50, bias=False).bfloat16()
    norm = nn.LayerNorm(8)
    head.weight = embedding.weight
    model = nn.ModuleList([embedding, norm, head])
    reference = Reference(model.parameters(), lr=0.1, weight_decay=0.0)
    opt = adamw(model.named_parameters(), servers=addresses(three_servers))
    assert sum(parameters_on(three_servers)) == 50 * 8 + 2 * 8

    head(norm(embedding(torch.arange(50)).float()).bfloat16()).square().mean().backward()
    opt.step()
    reference.step()
    reference.assert_matches(opt)
    assert head.weight is embedding.weight
    assert (head.weight.dtype, norm.weight.dtype) == (torch.bfloat16, torch.float32)


def test_a_frozen_tensor_costs_nothing_and_starts_fresh_when_unfrozen(adamw, server):
    busy, frozen = ones(1), ones(8 * CHUNK).requires_grad_(False)
    opt = adamw([busy, frozen], servers=server.address)
    fill_gradients([busy], 1.0)
    for _ in range(1000):
        opt.step()
    (job,) = server.jobs()
    assert (job["step"], job["parameters"]) == (1000, 1)
    assert job["memory"] < 4 * frozen.numel()

    frozen.requires_grad_(True)
    step_with(opt, 1.0)
    assert_state(opt, frozen, master=0.9, exp_avg=0.1, step=1)
    assert server.jobs()[0]["memory"] >= 14 * frozen.numel()


def test_a_model_may_start_wholly_frozen(adamw, servers):
    p = ones(5).requires_grad_(False)
    opt = adamw([p], servers=servers)
    opt.step()
    p.requires_grad_(True)
    step_with(opt, 1.0)
    assert_state(opt, p, master=0.9, step=1)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64], ids=str)
def test_an_unsupported_dtype_is_refused_by_tensor(adamw, dtype):
    with pytest.raises(farstep.UsageError, match=r"odd\.weight"):
        adamw([("plain.weight", ones(5)), ("odd.weight", ones(5, dtype=dtype))])


def test_a_frozen_tensor_may_have_any_dtype(adamw):
    p = ones(5)
    quantized = nn.Parameter(torch.ones(5, dtype=torch.int8), requires_grad=False)
    opt = adamw([quantized, p])
    fill_gradients([p], 1.0)
    opt.step()
    assert_state(opt, p, master=0.9)


def test_a_sparse_gradient_is_refused_by_tensor_and_changes_nothing(adamw, servers):
    dense, table = ones(5), nn.Embedding(10, 4, sparse=True)
    opt = adamw([("dense", dense), ("table.weight", table.weight)], servers=servers)
    (dense.sum() + table(torch.tensor([1])).sum()).backward()
    with pytest.raises(farstep.UsageError, match=r"table\.weight"):
        opt.step()
    table.weight.grad = None
    opt.step()
    assert_state(opt, dense, master=0.9, exp_avg=0.1, step=1)


def swap(opt):
    opt.param_groups[0]["params"][0] = nn.Parameter(torch.full((6,), 5.0, dtype=torch.bfloat16))


def cast(opt):
    p = opt.param_groups[0]["params"][0]
    p.data = torch.full((6,), 5.0, dtype=torch.float16)


def reshape(opt):
    p = opt.param_groups[0]["params"][0]
    p.data = torch.full((2, 3), 5.0, dtype=torch.bfloat16)


@pytest.mark.parametrize("change", [swap, cast, reshape])
def test_a_change_before_the_first_step_is_followed(adamw, servers, change):
    opt = adamw([("layer.weight", ones(6))], servers=servers)
    change(opt)
    step_with(opt, 1.0)
    assert_state(opt, opt.param_groups[0]["params"][0], master=4.9, step=1)


@pytest.mark.parametrize("change", [swap, cast, reshape])
def test_a_change_after_the_first_step_is_refused_by_tensor(adamw, change):
    opt = adamw([("layer.weight", ones(6))])
    step_with(opt, 1.0)
    opt.zero_grad()
    change(opt)
    with pytest.raises(farstep.UsageError, match=r"layer\.weight"):
        step_with(opt, 1.0)


def test_casting_a_model_before_the_first_step_leaves_no_old_state_behind(adamw, server):
    model = nn.Linear(512, 512)
    opt = adamw(model.named_parameters(), servers=server.address)
    model.bfloat16()
    nn.init.ones_(model.weight)
    step_with(opt, 1.0)
    assert_state(opt, model.weight, master=0.9)
    assert [job["parameters"] for job in server.jobs()] == [512 * 513]


def test_a_large_fp32_model_works_with_one_warning(adamw):
    first = ones(50_000_000, dtype=torch.float32)
    opt = adamw([first])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        opt.add_param_group({"params": [ones(50_000_000, dtype=torch.float32)]})
        step_with(opt, 1.0)
        opt.add_param_group({"params": [ones(1, dtype=torch.float32)]})
        step_with(opt, 1.0)
    (warning,) = (w for w in caught if w.category is farstep.FarstepWarning)
    assert "16" in str(warning.message)
    assert [bound.item() for bound in first.detach().aminmax()] == pytest.approx([0.8, 0.8])


def test_a_lazy_module_joins_once_it_has_run(adamw):
    model = torch.nn.LazyLinear(2, bias=False)
    opt = adamw(model.named_parameters())
    with pytest.raises(farstep.UsageError, match="'weight' is lazy"):
        opt.step()
    model(torch.ones(3)).sum().backward()
    opt.step()
    assert_state(opt, model.weight, exp_avg=0.1, step=1)


def test_gradients_that_are_wider_than_their_parameters_give_a_warning(adamw):
    p = ones(3)
    opt = adamw([p])
    p.grad_dtype = torch.float32
    p.grad = torch.ones(3)
    with pytest.warns(farstep.FarstepWarning, match="rounded to torch.bfloat16"):
        opt.step()
    assert_state(opt, p, exp_avg=0.1)
