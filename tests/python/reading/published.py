"""A job that publishes, whose trainer's own weights are the reference for its readers."""

import torch
from torch import nn

import farstep
from servers import CHUNK
from tensors import randomize_gradients


class Net(nn.Module):
    """Its head is tied, one bias is frozen, one tensor is fp32, and one spans three chunks."""

    def __init__(self, dtype=torch.bfloat16):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 16), nn.Linear(16, 50)
        self.wide = nn.Linear(515, 2 * CHUNK // 512 + 1)
        self.head.weight = self.embed.weight
        self.head.bias.requires_grad_(False)
        self.to(dtype)
        self.gain = nn.Parameter(torch.rand(()))


def trained(model):
    named = model.named_parameters()
    return {name: p.detach().to("cpu", copy=True) for name, p in named if p.requires_grad}


def assert_equal(actual, expected):
    torch.testing.assert_close(dict(actual), expected, rtol=0, atol=0, check_device=False)


class Job:
    def __init__(self, name, servers, model=None, **options):
        self.name, self.servers, self.model = name, servers, model or Net()
        self._readers = []
        self.open(**options)

    def open(self, **options):
        options = {"lr": 0.01, "publish_every": 1, **options}
        self.optimizer = farstep.AdamW(
            self.model.named_parameters(), servers=self.servers, job=self.name, **options
        )

    def step(self):
        """Returns the new weights."""
        randomize_gradients([p for p in self.model.parameters() if p.requires_grad])
        self.optimizer.step()
        return trained(self.model)

    def reader(self, **options):
        self._readers.append(farstep.Reader(self.servers, job=self.name, **options))
        return self._readers[-1]

    def close(self):
        for reader in self._readers:
            reader.close()
        self.optimizer.close(delete=True)
