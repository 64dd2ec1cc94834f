"""The host's work in a step of DeepSpeed's Reflow, by the installed package's own kernels."""

import mmap
import os
from importlib import import_module

import torch

from workload import seconds


def in_huge_pages(elements: int, dtype: torch.dtype) -> torch.Tensor:
    """Zeros. Reflow asks for huge pages after the first touch, so a long run ends up with them."""
    memory = mmap.mmap(-1, elements * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)


class ReflowHost:
    """One flat partition, with its bf16 gradient on the host already.

    This is Reflow's best case: the norm is known, and the weights are computed only once, where a
    step that clips computes them again.
    """

    def __init__(self, parameters: int, threads: int, grad_scale: float) -> None:
        os.environ["DS_ACCELERATOR"] = "cpu"
        adam = import_module("deepspeed.runtime.reflow.reflow_cpu_adam")
        master, exp_avg, exp_avg_sq = (in_huge_pages(parameters, torch.float32) for _ in range(3))
        self.gradient, self.weight = (in_huge_pages(parameters, torch.bfloat16) for _ in range(2))
        torch.manual_seed(0)
        self.master = torch.nn.Parameter(master.normal_(std=0.02))
        self.gradient.normal_(std=0.01)
        self.divisor = 1 / grad_scale
        self.optimizer = adam.ReflowCPUAdam(
            [self.master], lr=1e-5, weight_decay=0.01, num_threads=threads
        )
        self.state = self.optimizer.state[self.master]
        self.state.update(step=0, exp_avg=exp_avg, exp_avg_sq=exp_avg_sq)

    def two_passes(self) -> float:
        """Times the pass that computes the weights, and the one that then writes the state."""
        self.state["step"] += 1
        return seconds(self._compute_weights) + seconds(self._write_state)

    def check_both_passes_ran(self) -> None:
        assert self.state["exp_avg"].any()
        torch.testing.assert_close(self.weight, self.master.data.bfloat16())

    def _compute_weights(self) -> None:
        optimizer, state = self.optimizer, self.state
        group = optimizer.param_groups[0]
        optimizer.ds_opt_adam.reflow_adam_update_params_halfgrad(
            *(optimizer.opt_id, state["step"], group["lr"], *group["betas"], group["eps"]),
            *(group["weight_decay"], group["bias_correction"], self.master.data, self.gradient),
            *(state["exp_avg"], state["exp_avg_sq"], self.weight, self.divisor),
        )

    def _write_state(self) -> None:
        self.optimizer.step_state_halfgrad([self.gradient], self.divisor)
