"""A tensor whose byte offsets do not fit in 32 bits. Needs 20 GiB of memory."""

import pytest
import torch

from tensors import ones

pytestmark = pytest.mark.large

SIZE = 2**30 + 17
MARKED = [0, 2**30 - 1, 2**30, 2**30 + 1, SIZE - 1]
SLICE = 2**24


@pytest.mark.parametrize("remote", [False, True], ids=["embedded", "two_servers"])
def test_exactly_the_marked_elements_move(adamw, start_server, remote):
    servers = [start_server(memory="8GiB").address for _ in range(2)] if remote else None
    p = ones(SIZE)
    opt = adamw([p], servers=servers)
    p.grad = torch.zeros_like(p)
    p.grad[MARKED] = 1.0
    opt.step()
    assert opt.last_step.grad_norm == pytest.approx(len(MARKED) ** 0.5)
    assert opt.last_step.bytes_pushed == 2 * SIZE

    # By slices and without read_state, whose copies would need another 12 GiB.
    moved = [
        start + offset
        for start in range(0, SIZE, SLICE)
        for offset in (p.detach()[start : start + SLICE] != 1).nonzero().flatten().tolist()
    ]
    assert moved == MARKED
    assert torch.equal(p[MARKED], torch.full((len(MARKED),), 0.9, dtype=p.dtype))
