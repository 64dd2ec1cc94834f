"""What `last_step` says."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from .. import _native
from .job_handle import JobHandle


@dataclass(frozen=True)
class StepReport:
    """What `step()` did. Bytes are this rank's, since the step before.

    step, skipped: The steps applied so far, and whether this one was skipped and so does not count.
    grad_norm, loss_scale: The gradient's norm before clipping, and the scale that it carried.
    bytes_pushed, bytes_pulled, seconds: What travelled, and the time by phase.

    Notes:

    With overlap, `bytes_pulled` is the previous step's pull, which ended during this one. Streamed
    frozen weights do not count. After a resume, a load or an error, the report has no bytes or
    seconds. A state dict holds no norm, which is then NaN.
    """

    step: int  # Steps applied so far; a skipped one does not count.
    skipped: bool
    grad_norm: float  # Of the averaged, unscaled gradient, before clipping.
    loss_scale: float  # The scale that the gradients carried.
    bytes_pushed: int
    bytes_pulled: int
    seconds: Mapping[str, float]  # Spent in step(): "push", "decide", "pull" and their "total".


class LastStep:
    """The report of the job's last step: as measured here, or else from the job's counters."""

    def __init__(self, handle: JobHandle) -> None:
        self._handle = handle
        self.forget()

    def forget(self) -> None:
        """The job's counters are about to be replaced."""
        self._report: StepReport | None = None
        self._position = (0, 0)
        self._current = False

    def expect(self) -> None:
        """A commit is about to be sent. It may apply even if `set` is never reached."""
        self._current = False

    def set(self, report: StepReport, progress: _native.Progress) -> None:
        self._report, self._position, self._current = report, _position(progress), True

    def replace(self, report: StepReport | None) -> None:
        """The script's own value, which stands until the next step."""
        self.get()
        self._report = report

    def get(self) -> StepReport | None:
        if not self._current and self._handle.idle:
            progress = self._handle.job.progress()
            if _position(progress) != self._position:
                self._report, self._position = _report_from(progress), _position(progress)
        return self._report


def _position(progress: _native.Progress) -> tuple[int, int]:
    return progress.step, progress.skips_in_a_row


def _report_from(progress: _native.Progress) -> StepReport | None:
    if _position(progress) == (0, 0):
        return None
    return StepReport(
        step=progress.step,
        skipped=progress.skips_in_a_row > 0,
        grad_norm=progress.last_grad_norm if progress.last_loss_scale else math.nan,
        loss_scale=progress.last_loss_scale or progress.loss_scale,
        bytes_pushed=0,
        bytes_pulled=0,
        seconds=dict.fromkeys(("push", "decide", "pull", "total"), 0.0),
    )
