"""The trainer's host memory, with a model of which one more 16-bit copy would break the limit."""

import ctypes
import gc
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from loops import FRAMEWORKS, Plan, checkpoint_of, spawn, train, world
from transformers.modeling_outputs import CausalLMOutput

LIMIT = 256e6
M_MMAP_THRESHOLD = -3
TENSORS, ELEMENTS = 34, 4 << 20


class Wide(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.weights = torch.nn.ParameterList(
            torch.full([ELEMENTS], 1.001, dtype=dtype) for _ in range(TENSORS)
        )

    def forward(self, input_ids, labels):
        return CausalLMOutput(loss=sum(weight[:8].float().sum() for weight in self.weights))


def kibibytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def stays_within_the_limit(plan):
    # Otherwise glibc keeps freed tensors, which on a real trainer are the GPU's.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)

    def extra(dtype, **changes):
        gc.collect()
        model = Wide(dtype)
        Path("/proc/self/clear_refs").write_text("5")
        before = kibibytes("VmRSS")
        train(replace(plan, build=lambda _: model, **changes)).optimizer.close()
        return 1024 * (kibibytes("VmHWM") - before)

    # Set-up from fp32, and then a resume and a save with no such slack.
    assert extra(torch.float32, steps=1) < LIMIT
    checkpoint = checkpoint_of(plan.framework, plan.folder, 1)
    assert extra(torch.bfloat16, steps=2, checkpoint=checkpoint) < LIMIT
    assert world()[0] or checkpoint_of(plan.framework, plan.folder, 2).exists()


@pytest.mark.parametrize(("framework", "ranks"), [*zip(FRAMEWORKS, (2, 1, 1), strict=True)])
def test_set_up_save_and_resume_take_under_256_mb(framework, ranks, start_server, tmp_path):
    server = start_server(memory="3GiB")
    # A sum of micro-batches on the host would count against the limit.
    options = {"accumulate_on": "servers"}
    plan = Plan(framework, tmp_path / "run", precision="bf16", save_every=1, options=options)
    try:
        spawn(stays_within_the_limit, ranks, [server.address], plan=plan)
    finally:
        shutil.rmtree(plan.folder, ignore_errors=True)
