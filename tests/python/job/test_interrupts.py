"""Ctrl-C at any moment of a step, on one rank. The oracle is a run that nothing interrupts."""

import copy
import itertools
import os
import random
import sys
from inspect import CO_GENERATOR
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import farstep
from servers import run_command

# A seeded sample of the moments. A large number tries them all.
MOMENTS = int(os.environ.get("FARSTEP_TEST_MOMENTS", "100"))
WATCHED = (str(Path(farstep.__file__).parent), "contextlib.py", "grad_mode.py")


class Model(nn.Module):
    """One layer is frozen, one partly so, and one is recomputed in backward."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4)).bfloat16()
        self.layers[1].requires_grad_(False)
        self.layers[3].bias.requires_grad_(False)

    def forward(self, seed):
        hidden = self.layers[1](self.layers[0](torch.arange(8).add(seed).sin().bfloat16()))
        hidden = checkpoint(self.layers[2], hidden, use_reentrant=False)
        return self.layers[3](hidden).float().square().sum()


MODES = {
    "plain": lambda *_: None,
    "overlap": farstep.overlap,
    "delayed": lambda model, optimizer: farstep.overlap(model, optimizer, delay_after=0),
    "streamed": lambda model, optimizer: farstep.stream_weights(model, optimizer, 1024),
}


def is_ours(frame):
    name = frame.f_code.co_filename
    if name.endswith(WATCHED[1:]):
        return is_ours(frame.f_back)
    return name.startswith(WATCHED[0])


def interrupted(work, moment):
    """Returns the KeyboardInterrupt, if that moment came, and the number of moments that did."""
    events = itertools.count()

    # Python handles signals where a function begins, and after a call that has passed through C.
    def press(frame, event, _):
        generator = frame.f_code.co_flags & CO_GENERATOR
        due = event in ("call", "c_return") or (event == "return" and not generator)
        if due and is_ours(frame) and next(events) == moment:
            raise KeyboardInterrupt(f"at the {event} of {frame}")

    try:
        sys.setprofile(press)
        work()
    except KeyboardInterrupt as interrupt:
        return interrupt, next(events)
    finally:
        sys.setprofile(None)
    return None, next(events)


@pytest.mark.parametrize("mode", MODES)
def test_training_goes_on_exactly_after_ctrl_c(adamw, seed, mode, monkeypatch):
    monkeypatch.setattr("farstep._overlap.gradient_pusher.BATCH_BYTES", 1)
    model = Model()
    twin = copy.deepcopy(model)
    optimizer, oracle = (adamw(each.named_parameters(), lr=0.01) for each in (model, twin))
    MODES[mode](model, optimizer)
    if mode == "delayed":
        MODES[mode](twin, oracle)
    rng = random.Random(seed)

    def step(model=model, optimizer=optimizer, batch=0):
        loss = model(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=batch % 2 == 0)
        return loss.item()

    def steps_of(model, optimizer):
        return optimizer.read_state(model.layers[0].weight)["step"]

    for _ in range(2):
        _, count = interrupted(step, -1)
        step(twin, oracle)
    for moment in rng.sample(range(count), min(MOMENTS, count)):
        # Its traceback stays alive, as in a handler or a notebook.
        interrupt, _ = interrupted(step, moment)
        print(moment, interrupt)
        assert torch.is_grad_enabled()
        assert torch._C._is_torch_function_enabled()
        optimizer.zero_grad(set_to_none=rng.random() < 0.5)
        if steps_of(model, optimizer) > steps_of(twin, oracle):
            step(twin, oracle)
        # Otherwise the next forward pass has to complete what was left open.
        if mode in ("plain", "delayed") or rng.random() < 0.5:
            optimizer.synchronize()
            oracle.synchronize()
            torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
        assert step(batch=moment) == step(twin, oracle, moment)
        assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None
    states = [each.state_dict()["state"] for each in (optimizer, oracle)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_layer_that_ctrl_c_cut_short_gives_up_its_place(adamw):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    expected = copy.deepcopy(model.state_dict())
    farstep.stream_weights(model, adamw(model.parameters()), 512)

    def press(*_):
        raise KeyboardInterrupt

    with model[0].register_forward_pre_hook(press), pytest.raises(KeyboardInterrupt):
        model(torch.ones(8))
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


CUT_SHORT = """
import torch, farstep

def press(_):
    raise KeyboardInterrupt

def step():
    model(torch.ones(1, 32).bfloat16()).sum().backward()
    optimizer.step()
    optimizer.zero_grad()

model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(12))).bfloat16()
optimizer = farstep.AdamW(model.named_parameters())
farstep.stream_weights(model, optimizer, 7000)
step()
model[-2].bias.register_hook(press)
try:
    step()
except KeyboardInterrupt:
    optimizer.zero_grad()
optimizer.synchronize()
optimizer.close()
"""


def test_a_process_exits_cleanly_after_a_streamed_backward_pass_was_cut_short():
    result = run_command("-c", CUT_SHORT, program=(sys.executable,))
    assert result.returncode == 0, result.stderr
