"""A hundred steps of a small transformer, with every optimizer fed the same gradients."""

import pytest
import torch
from torch import nn

import farstep
from reference import Reference
from servers import parameters_on
from tensors import assert_identical, clones, snapshot

VOCABULARY, WIDTH, LENGTH = 4200, 64, 16
STEPS = 100
OPTIONS = {"lr": 3e-3, "betas": (0.9, 0.95), "weight_decay": 0.1, "max_grad_norm": 1.0}


class Transformer(nn.Module):
    """Its embedding, which is also its head, spans two chunks."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Parameter(0.02 * torch.randn(VOCABULARY, WIDTH))
        self.position = nn.Parameter(0.02 * torch.randn(LENGTH, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 2048, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, tokens):
        hidden = self.embedding[tokens] + self.position
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.norm(hidden) @ self.embedding.t()


def groups(params):
    return [
        {"params": [p for p in params if p.dim() > 1]},
        {"params": [p for p in params if p.dim() == 1], "weight_decay": 0.0},
    ]


def backward(model):
    """Computes in fp32, which is far quicker on most CPUs; the gradients are still 16-bit."""
    tokens = torch.randint(32, (4, 1)) + torch.arange(LENGTH + 1)
    weights = {name: p.float() for name, p in model.named_parameters()}
    logits = torch.func.functional_call(model, weights, (tokens[:, :-1],))
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    model.zero_grad()
    loss.backward()
    return loss.item()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_it_matches_pytorch_and_is_bit_identical_on_any_servers(
    adamw, layouts, three_servers, dtype
):
    model = Transformer().to(dtype)
    model.norm.float()
    params = list(model.parameters())
    reference = Reference(groups(params), **OPTIONS)
    copies = {"three_servers": params, "one_server": clones(params), "embedded": clones(params)}
    optimizers = [
        adamw(groups(copy), farstep.AdamW, **OPTIONS, servers=layouts[layout])
        for layout, copy in copies.items()
    ]
    assert all(parameters_on(three_servers))
    schedulers = [
        torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
        for optimizer in (*optimizers, reference.optimizer)
    ]

    losses, norms = [], []
    for _ in range(STEPS):
        losses.append(backward(model))
        for p, *others in zip(*copies.values(), strict=True):
            for other in others:
                other.grad = p.grad
        norms.append(reference.step())
        for optimizer in optimizers:
            optimizer.step()
        (norm,) = {optimizer.last_step.grad_norm for optimizer in optimizers}
        assert norm == pytest.approx(norms[-1])
        for scheduler in schedulers:
            scheduler.step()

    assert losses[-1] < losses[0] / 4
    assert min(norms) < OPTIONS["max_grad_norm"] < max(norms), "some steps clip, some do not"
    reference.assert_matches(optimizers[0])
    for optimizer in optimizers[1:]:
        assert_identical(snapshot(optimizer), snapshot(optimizers[0]))
