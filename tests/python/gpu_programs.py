"""What test_gpu.py runs in processes of their own: python gpu_programs.py NAME ARGUMENT."""

import ctypes
import os
import sys
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist

import farstep
from farstep import _native
from farstep._channel import Channel
from farstep._timeline import Timeline
from farstep._tracked import Tracked
from servers import CHUNK


def two_ranks(kind):
    """Under torchrun. Each rank must end with the step of the mean gradient, clipped."""
    rank = int(os.environ["RANK"])
    device = {"cpu": "cpu", "one_gpu": "cuda:0", "two_gpus": f"cuda:{rank}"}[kind]
    if kind != "cpu":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if kind == "two_gpus" else "gloo")
    sizes = [5 * CHUNK + 1, 7, 300]
    for overlap in (False, True):
        model = torch.nn.ParameterList(torch.ones(size, device=device) for size in sizes).bfloat16()
        options = {"lr": 0.1, "weight_decay": 0.0, "max_grad_norm": 1.0, "timeout": 60}
        with farstep.AdamW(model.parameters(), **options) as optimizer:
            if overlap:
                farstep.overlap(model, optimizer)
            for _ in range(2):
                sum((1 + 2 * rank) * p.float().sum() for p in model).backward()
                optimizer.step()
                optimizer.zero_grad()
            optimizer.synchronize()
            norm = 2 * sum(sizes) ** 0.5
            torch.testing.assert_close(optimizer.last_step.grad_norm, norm, rtol=1e-5, atol=0)
            assert optimizer.last_step.bytes_pushed < 2 * sum(sizes)
            for p in model:
                assert torch.equal(p, torch.full_like(p, 0.8))
                moment = optimizer.read_state(p)["exp_avg"]
                expected = torch.full_like(moment, 0.19 * 2 / norm)
                torch.testing.assert_close(moment, expected, rtol=1e-5, atol=0)
            dist.barrier()
    dist.destroy_process_group()


def fsdp(kind):
    """One rank is enough for FSDP2 to gather and reduce on streams of its own."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    backend = "nccl" if kind == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    mesh, states = init_device_mesh(kind, (1,)), []
    for overlap in (False, True):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(768, 768) for _ in range(4))).to(kind)
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        with farstep.AdamW(model.parameters(), max_grad_norm=1e-3) as optimizer:
            if overlap:
                farstep.overlap(model, optimizer)
            for batch in torch.randn(3, 4, 768).to(kind):
                model(batch).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            states.append([optimizer.read_state(p) for p in model.parameters()])
    torch.testing.assert_close(*states, rtol=0, atol=0)
    dist.destroy_process_group()


def one_context(index):
    index = int(index)
    torch.cuda.set_device(index)
    p = torch.nn.Parameter(torch.ones(9 * CHUNK, device=f"cuda:{index}"))
    with farstep.AdamW([p], lr=0.1, weight_decay=0.0) as optimizer:
        p.grad = torch.ones_like(p)
        optimizer.step()
        torch.testing.assert_close(p.detach(), torch.full_like(p, 0.9))
        used = [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)]
        assert used == [index], used


class MockMemory:
    """Stands in for a CUDA tensor, with memory of the mock driver's that no CPU can address."""

    is_cpu, dtype, device = False, torch.float32, torch.device("cuda", 1)

    def __init__(self, driver, values):
        self._driver, self._size, self.nbytes = driver, values.numel(), values.nbytes
        self._address = ctypes.c_void_p()
        self._call("cuMemAlloc_v2", ctypes.byref(self._address), ctypes.c_size_t(self.nbytes))
        self._copy("cuMemcpyHtoDAsync_v2", self._address, ctypes.c_void_p(values.data_ptr()))

    def cpu(self):
        values = torch.empty(self._size)
        self._copy("cuMemcpyDtoHAsync_v2", ctypes.c_void_p(values.data_ptr()), self._address)
        return values

    def numel(self):
        return self._size

    def element_size(self):
        return 4

    def is_contiguous(self):
        return True

    def data_ptr(self):
        return self._address.value

    def _copy(self, function, to, source):
        self._call(function, to, source, ctypes.c_size_t(self.nbytes), None)
        self._call("cuStreamSynchronize", None)

    def _call(self, function, *args):
        context = ctypes.c_void_p()
        assert self._driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), self.device.index) == 0
        assert self._driver.cuCtxPushCurrent_v2(context) == 0
        assert getattr(self._driver, function)(*args) == 0
        assert self._driver.cuCtxPopCurrent_v2(ctypes.byref(context)) == 0


def mock_driver(library):
    """Takes a step from the channel down, since PyTorch has no tensors on the mock."""
    driver = ctypes.CDLL(library)
    torch.cuda.current_stream = lambda _: SimpleNamespace(cuda_stream=0)
    size = 3 * CHUNK + 1
    weight, gradient = (MockMemory(driver, torch.ones(size)) for _ in range(2))
    server = _native.Embedded(False, b"", 0)
    job = _native.Job(_native.JobOptions(), server, bytes)
    tensor = Tracked("w", torch.empty(size), 0)
    (tensor.id,) = job.add([("w", [size], _native.Dtype.FP32)])
    channel = Channel(job, Timeline(None, 0, 1))
    channel.reserve([weight.device])
    channel.send(job.adopt_edits, [(tensor.whole, weight)])
    channel.send(partial(job.push, False), [(tensor.whole, gradient)])
    job.commit([(tensor.id, 0, 1.0)], [(0.1, 0.9, 0.999, 1e-8, 0.0, True, False)], 0.0, b"")
    spans = tensor.whole.cut(2 * CHUNK)
    channel.finish(channel.fetch(partial(job.pull, True), [(span, weight) for span in spans]))
    torch.testing.assert_close(weight.cpu(), torch.full([size], 0.9))
    channel.close()


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
    print("passed")
