"""Farstep's calls to the driver for a step of 128 MiB, as PyTorch takes it."""

import ctypes.util

import pytest
import torch
from torch import nn

import farstep
from devices import only_on_gpu, only_simulated
from servers import MIB

simulated_gpu = pytest.importorskip("simulated_gpu", reason="needs the simulated GPU")
pytestmark = [only_on_gpu, only_simulated, pytest.mark.usefixtures("device")]
CALLS = ("driver.waits", "driver.copies", "driver.launches", "driver.pageable_copies")


class Layers(nn.Module):
    def __init__(self, count, nbytes):
        super().__init__()
        self.weights = nn.ParameterList(
            torch.ones(nbytes // 2, dtype=torch.bfloat16, device="cuda") for _ in range(count)
        )

    def forward(self):
        return sum((weight * 2).sum() for weight in self.weights)


@pytest.mark.parametrize("place", ["embedded", "grpc", "shm"])
def test_an_overlapped_step_stays_within_its_counts(adamw, three_servers, place):
    servers = {"grpc": three_servers[0].address, "shm": three_servers[1].address}.get(place)
    model = Layers(16, 8 * MIB)
    optimizer = adamw(model.parameters(), servers=servers, delta=False)
    farstep.overlap(model, optimizer)
    for _ in range(2):
        with simulated_gpu.counting(*CALLS, "driver.bytes_down", "runtime.waits") as counts:
            model().backward()
            optimizer.step()
            optimizer.zero_grad()
            optimizer.synchronize()
    assert 128 * MIB <= counts["driver.bytes_down"] < 129 * MIB
    assert counts["driver.waits"] <= 140
    assert counts["driver.copies"] <= 280
    assert counts["driver.pageable_copies"] == counts["runtime.waits"] == 0


def test_the_search_for_edits_waits_once_for_the_whole_model(adamw):
    model = Layers(300, MIB // 4)
    optimizer = adamw(model.parameters())
    with simulated_gpu.counting(*CALLS) as counts:
        optimizer.step()
    assert counts["driver.waits"] == 1
    assert 1 <= counts["driver.launches"] <= 3


def test_a_call_that_fails_unpins_nothing_since_that_may_wait_for_the_gpu(
    adamw, start_server, transport
):
    if transport.status_name.startswith("ucx") and not ctypes.util.find_library("ucp"):
        pytest.skip("this host has no UCX")
    server, model = start_server(), Layers(4, 4 * MIB)
    optimizer = adamw(model.parameters(), servers=server.address, timeout=2)
    model().backward()
    optimizer.step()
    server.pause()
    with simulated_gpu.counting("pinned_bytes") as growth, pytest.raises(farstep.UnavailableError):
        optimizer.step()
    server.resume()
    assert growth["pinned_bytes"] >= 0
