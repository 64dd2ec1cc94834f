"""An embedded server updates weights where they lie. The oracle is a server that is pulled from."""

import math

import pytest
import torch

from servers import CHUNK
from tensors import DTYPES, assert_identical, clones, randn, randomize_gradients, snapshot


def varied_parameters():
    """Of every dtype, with tails, and some that start at no cache line or cannot be used as is."""
    params = [randn(2 * CHUNK + 77, dtype=dtype) for dtype in DTYPES]
    params += [torch.nn.Parameter(torch.randn(CHUNK + 3).bfloat16()[1:]), randn(5), randn(0)]
    return [*params, torch.nn.Parameter(torch.randn(190, 70).bfloat16().t())]


@pytest.fixture
def twins(adamw, server):
    params = varied_parameters()
    others = clones(params)
    options = {"lr": 1e-2, "max_grad_norm": 1.0}
    return (
        params,
        others,
        adamw(params, **options),
        adamw(others, **options, servers=server.address, delta=False),
    )


@pytest.mark.filterwarnings("ignore:step . was skipped")
def test_steps_skips_and_edits_give_the_bits_of_a_pull(twins):
    params, others, embedded, pulling = twins
    for step in range(6):
        randomize_gradients(params, others)
        for each in (params, others):
            if step == 1:
                each[0].grad[CHUNK] = math.inf
            if step == 3:
                each[1].grad = None
                each[3].data[-1] = 7
        embedded.step()
        pulling.step()
        ours, theirs = embedded.last_step, pulling.last_step
        assert ours.skipped == (step == 1)
        # A wrong checksum would have weights pushed as edits.
        assert (ours.bytes_pushed, ours.bytes_pulled) == (theirs.bytes_pushed, theirs.bytes_pulled)
        assert all(map(torch.equal, params, others)), step
    assert_identical(snapshot(embedded), snapshot(pulling))


@pytest.mark.filterwarnings("ignore:step . was skipped")
def test_memory_that_a_skipped_step_offered_is_never_written(twins):
    params, others, embedded, pulling = twins
    randomize_gradients(params, others)
    params[0].grad[0] = math.nan
    embedded.step()
    old, before = params[0].data, params[0].detach().clone()
    # An overlong stride keeps the next step from offering other memory in its place.
    params[0].data = torch.empty(2 * len(old), dtype=old.dtype)[::2].copy_(old)
    randomize_gradients(params, others)
    embedded.step()
    pulling.step()
    assert torch.equal(old, before)
    assert torch.equal(params[0], others[0])


def test_a_load_brings_back_weights_that_were_updated_in_place(twins, tmp_path):
    params, _, embedded, _ = twins
    randomize_gradients(params)
    embedded.step()
    saved = snapshot(embedded)
    saving = embedded.save(tmp_path / "saved", wait=False)
    for _ in range(2):  # The first may find its chunks held by the save.
        embedded.step()
    saving.wait()
    embedded.load(tmp_path / "saved")
    assert_identical(snapshot(embedded), saved)


class InterruptedAfterCommit:
    """A job whose commit is done when Python handles a Ctrl-C."""

    def __init__(self, job):
        self.job = job

    def __getattr__(self, name):
        return getattr(self.job, name)

    def commit(self, *args):
        self.job.commit(*args)
        raise KeyboardInterrupt


@pytest.mark.parametrize("remote", [False, True])
def test_an_interrupted_step_outdates_graphs_that_saved_its_weights(adamw, server, remote):
    param = randn(CHUNK)
    optimizer = adamw([param], servers=server.address if remote else None)
    randomize_gradients([param])
    optimizer.step()
    loss = param.square().sum()
    handle = optimizer._session.handle
    handle._job = InterruptedAfterCommit(handle.job)
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    handle._job = handle.job.job
    optimizer.synchronize()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
