"""Notices a moving average within the model, such as BYOL's target, that the cast has rounded."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._compat.tensors import version_of
from .._errors import warn
from .._tensors.shards import held_part, is_dtensor
from .cast import is_rounded
from .unmanaged_params import unmanaged_params

_SAMPLE = 4096  # Elements of each tensor.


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
                "whichever modules hold the average"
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
