"""Adam for PyTorch, with the fp32 masters and moments on servers."""

# ruff: noqa: E402
from ._compat.versions import check_versions as _check_versions

_check_versions("torch")

from . import _moved  # noqa: F401
from ._credentials import Credentials
from ._errors import (
    AbortedError,
    AccessError,
    CheckpointError,
    Error,
    FarstepWarning,
    JobLostError,
    NonFiniteError,
    OutOfMemoryError,
    UnavailableError,
    UsageError,
)
from ._frameworks.engine import Engine, from_deepspeed_config
from ._job.checkpoints import PendingSave
from ._job.report import StepReport
from ._loading.pretrained import Pretrained
from ._optim.optimizer import Adam, AdamW
from ._optim.scaler import GradScaler
from ._overlap.overlap import overlap
from ._settings import Checkpoints, LossScale, Spill
from ._streaming.start import stream_weights

__all__ = [
    "AbortedError",
    "AccessError",
    "Adam",
    "AdamW",
    "CheckpointError",
    "Checkpoints",
    "Credentials",
    "Engine",
    "Error",
    "FarstepWarning",
    "GradScaler",
    "JobLostError",
    "LossScale",
    "NonFiniteError",
    "OutOfMemoryError",
    "PendingSave",
    "Pretrained",
    "Spill",
    "StepReport",
    "UnavailableError",
    "UsageError",
    "from_deepspeed_config",
    "overlap",
    "stream_weights",
]
