"""A model whose layers sleep in place of GPU compute, and give seeded random gradients."""

import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from workload import MI

LAYERS = 24
LAYER_SIZE = 128 * MI // LAYERS
BYTES = 2 * LAYERS * LAYER_SIZE


class Gpu:
    """Draws the gradients, and watches how many of their bytes are alive."""

    def __init__(self, backward_seconds: float) -> None:
        # Otherwise the gradients share memory, and cost the host nothing, as a GPU's do.
        self.copies_gradients = True
        self.set_pace(backward_seconds)
        self.peak_gradient_bytes = 0
        self._generator = torch.Generator().manual_seed(0)
        # Each gradient is a random stretch of this, since drawing one takes longer than a layer.
        self._noise = torch.randn(3 * LAYER_SIZE, generator=self._generator).bfloat16()
        self._alive: list[StorageWeakRef] = []

    def set_pace(self, backward_seconds: float) -> None:
        self.backward_seconds = backward_seconds / LAYERS
        self.forward_seconds = self.backward_seconds / 2

    def draw(self) -> Tensor:
        start = int(torch.randint(2 * LAYER_SIZE, (), generator=self._generator))
        stretch = self._noise[start : start + LAYER_SIZE]
        return stretch.clone() if self.copies_gradients else stretch

    def gradient(self) -> Tensor:
        gradient = self.draw()
        self._alive = [storage for storage in self._alive if not storage.expired()]
        self._alive.append(StorageWeakRef(gradient.untyped_storage()))
        self.peak_gradient_bytes = max(self.peak_gradient_bytes, len(self._alive) * gradient.nbytes)
        return gradient


class _Compute(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, gpu: Gpu) -> Tensor:
        context.gpu = gpu
        context.save_for_backward(weight)
        time.sleep(gpu.forward_seconds)
        return hidden.clone()

    @staticmethod
    def backward(context: Any, *incoming: Tensor) -> tuple[Tensor, Tensor, None]:
        _ = context.saved_tensors  # As a real layer's, its backward needs the weight.
        done = time.perf_counter() + context.gpu.backward_seconds
        gradient = context.gpu.gradient()
        time.sleep(max(0, done - time.perf_counter()))
        return incoming[0], gradient, None


class Layer(nn.Module):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self.gpu = gpu
        self.weight = nn.Parameter(0.02 * gpu.draw())

    def forward(self, hidden: Tensor) -> Tensor:
        result: Tensor = _Compute.apply(hidden, self.weight, self.gpu)
        return result


class Model(nn.Sequential):
    def __init__(self, backward_seconds: float) -> None:
        gpu = Gpu(backward_seconds)
        super().__init__(*(Layer(gpu) for _ in range(LAYERS)))
        self.gpu = gpu

    def train_step(self, optimizer: torch.optim.Optimizer | None) -> None:
        self(torch.zeros(())).backward()
        if optimizer:
            optimizer.step()
        self.zero_grad()
