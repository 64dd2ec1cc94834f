"""farstep.GradScaler, against PyTorch's."""

import pytest
import torch
from torch import nn

import farstep


def test_the_usual_loop_scales_skips_and_steps_as_pytorchs(adamw):
    ours, theirs = nn.Linear(1, 1, bias=False).half(), nn.Linear(1, 1, bias=False)
    nn.init.ones_(ours.weight), nn.init.ones_(theirs.weight)
    served = adamw(ours.named_parameters(), loss_scale=farstep.LossScale(256, window=2))
    farstep.overlap(ours, served)
    local = torch.optim.AdamW(theirs.parameters(), lr=0.1, weight_decay=0)
    scalers = farstep.GradScaler(served), torch.amp.GradScaler("cpu", 256, growth_interval=2)
    for factor in (1, torch.inf, 2, 3, 1, torch.nan, 0.5):
        for model, optimizer, scaler in zip((ours, theirs), (served, local), scalers, strict=True):
            scaler.scale(model.weight.sum() * factor).backward()
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scalers[0].get_scale() == scalers[1].get_scale()
    state = served.read_state(ours.weight)
    torch.testing.assert_close(state["master"], theirs.weight.detach())
    torch.testing.assert_close(state["exp_avg"], local.state[theirs.weight]["exp_avg"])


def test_gradients_that_are_still_scaled_cannot_be_clipped_in_silence(adamw):
    optimizer = adamw(nn.Linear(1, 1).half().parameters(), loss_scale="dynamic")
    with pytest.raises(farstep.UsageError, match="max_grad_norm="):
        farstep.GradScaler(optimizer).unscale_(optimizer)
    with pytest.raises(farstep.UsageError, match=r"such as farstep\.AdamW"):
        farstep.GradScaler("cuda")
