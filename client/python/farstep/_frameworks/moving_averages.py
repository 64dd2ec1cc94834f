"""Notices the moving averages that a script keeps on the trainer, such as BYOL's target."""

import logging

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from .._compat.tensors import version_of
from .._errors import warn
from .._job.bootstrap import is_first_rank
from .._tensors.shards import held_part, is_dtensor
from .cast import is_rounded
from .unmanaged_params import unmanaged_params

_SAMPLE = 4096  # Elements of each tensor.
_log = logging.getLogger("farstep")


def point_to_average(keeper: str, reason: str) -> None:
    if is_first_rank():
        _log.warning(
            "%s keeps its own copy of the weights on the trainer, since %s. With average=DECAY the "
            "servers keep a moving average, and the optimizer's averaged_weights() lends it to the "
            "model.",
            keeper,
            reason,
        )


def note_averaged_models(model: nn.Module) -> None:
    if any(isinstance(module, AveragedModel) for module in model.modules()):
        point_to_average("AveragedModel", "the script updates it")


class AverageWatch:
    """Looks for weights outside the optimizer that change in two steps in a row.

    A stalled average seldom changes and `.data` hides writes, so both versions and values count.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._model, self._optimizer = model, optimizer
        self._steps, self._warned = 0, False
        self._samples: dict[str, tuple[int, Tensor]] = {}
        self._changed = False  # In the step before.

    def note_step(self) -> None:
        """Samples three steps in a row, from each power of two on."""
        self._steps += 1
        if self._warned or self._steps - (1 << self._steps.bit_length() - 1) > 2:
            self._samples, self._changed = {}, False
            return
        before, self._samples = self._samples, self._sample()
        changed = [
            name
            for name, (version, bits) in self._samples.items()
            if name in before
            and (version != before[name][0] or not torch.equal(bits, before[name][1]))
        ]
        if changed and self._changed:
            self._warned = True
            warn(
                f"the script changes tensor {changed[0]!r} at every step, but Farstep has cast it "
                "to 16 bits, in which a moving average stalls; before training, set "
                f"model._keep_in_fp32_modules_strict = [{changed[0].split('.')[0]!r}], or to "
                "whichever modules hold the average; or if it is only for evaluation, leave it to "
                "the servers with average= and averaged_weights()"
            )
        self._changed = bool(changed)

    def _sample(self) -> dict[str, tuple[int, Tensor]]:
        samples = {}
        for name, param in unmanaged_params(self._model, self._optimizer).items():
            # Reading one that is streamed would take a transfer.
            at_hand = type(param) is nn.Parameter or is_dtensor(param)
            if at_hand and is_rounded(param) and (part := held_part(param)).is_contiguous():
                bits = part.detach().view(-1)[:_SAMPLE].view(torch.int16)
                samples[name] = version_of(param), bits.clone()
        return samples
