"""State that is larger than the machine's memory. Each needs 17 GiB of that, and 26 GB of disk."""

import pytest
import torch

from servers import CHUNK
from tensors import ones

pytestmark = pytest.mark.large

SIZE = 2**31 + CHUNK + 17
MARKED = [0, 2**30, 2**31 - 1, 2**31, 2**31 + 1, SIZE - 1]
SLICE = 2**24
OPTIONS = {"lr": 0.1, "weight_decay": 0.0}


def stepped(weights, gradients, **options):
    """What PyTorch's AdamW makes of fp32 masters, and its first moments."""
    p = torch.nn.Parameter(weights.float())
    optimizer = torch.optim.AdamW([p], **{**OPTIONS, **options})
    for gradient in gradients:
        p.grad = gradient.float()
        optimizer.step()
    return p.detach(), optimizer.state[p]["exp_avg"]


def test_a_tensor_of_more_than_2_to_the_31_elements(adamw, start_server, tmp_path):
    server = start_server(f"--spill-dir={tmp_path}", memory="5GiB")
    p = ones(SIZE)
    opt = adamw([p], servers=server.address)
    assert server.status()["spill_used"] > 11 * SIZE
    p.grad = torch.zeros_like(p)
    # The second step differs for each element, and depends on the moments that the first has left.
    gradients = [torch.ones(len(MARKED)), torch.tensor([1.0, -8, -1, -0.25, 0, 16])]
    for gradient in gradients:
        p.grad[MARKED] = gradient.bfloat16()
        opt.step()
        assert opt.last_step.grad_norm == pytest.approx(gradient.norm().item())

    moved = [
        start + offset
        for start in range(0, SIZE, SLICE)
        for offset in (p.detach()[start : start + SLICE] != 1).nonzero().flatten().tolist()
    ]
    assert moved == MARKED
    assert torch.equal(p[MARKED], stepped(torch.ones(len(MARKED)), gradients)[0].bfloat16())


def gpt2_xl_shapes(width=1600):
    norm = [(width,), (width,)]
    linears = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block = [*norm, *norm, *linears, *[shape[1:] for shape in linears]]
    return [(50257, width), (1024, width), *block * 48, *norm]


def test_the_shapes_of_gpt2_xl(adamw, start_server, tmp_path):
    # Each tensor repeats values of its own. Their number is prime, so no two chunks are alike.
    def tiled(values, shape):
        count = torch.Size(shape).numel()
        return values.repeat(-(-count // len(values)))[:count].view(shape)

    shapes = gpt2_xl_shapes()
    weights, *gradients = (0.02 * torch.randn(4, len(shapes), 1009)).bfloat16()
    parameters = [torch.nn.Parameter(tiled(*pair)) for pair in zip(weights, shapes, strict=True)]
    assert sum(p.numel() for p in parameters) == 1_557_611_200
    server = start_server(f"--spill-dir={tmp_path}", memory="5GiB")
    opt = adamw(parameters, servers=server.address, lr=1e-3, weight_decay=0.1)
    assert server.status()["spill_used"] > 16e9
    for gradient in gradients:
        for p, values in zip(parameters, gradient, strict=True):
            p.grad = tiled(values, p.shape)
        opt.step()
        opt.zero_grad()

    masters, moments = stepped(weights, gradients, lr=1e-3, weight_decay=0.1)
    for p, master, moment in zip(parameters, masters, moments, strict=True):
        weight, state = p.detach().clone(), opt.read_state(p)
        assert torch.equal(weight, state["master"].bfloat16())
        assert (state["master"] - tiled(master, p.shape)).abs().max() < 1e-7
        assert (state["exp_avg"] - tiled(moment, p.shape)).abs().max() < 1e-8
