"""Optimizers for PyTorch, with the fp32 masters and moments on servers."""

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
    LeaseLostError,
    NonFiniteError,
    OutOfMemoryError,
    UnavailableError,
    UsageError,
)
from ._frameworks.engine import Engine, from_deepspeed_config
from ._job.checkpoints import PendingSave
from ._job.report import StepReport
from ._loading.pretrained import Pretrained
from ._optim.optimizer import Optimizer
from ._optim.rules import SGD, Adagrad, Adam, AdamW, Lion
from ._optim.scaler import GradScaler
from ._overlap.overlap import overlap
from ._reading.reader import Reader
from ._reading.snapshot import Snapshot
from ._settings import Checkpoints, LossScale, Spill
from ._streaming.start import stream_weights

__all__ = [
    "SGD",
    "AbortedError",
    "AccessError",
    "Adagrad",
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
    "LeaseLostError",
    "Lion",
    "LossScale",
    "NonFiniteError",
    "Optimizer",
    "OutOfMemoryError",
    "PendingSave",
    "Pretrained",
    "Reader",
    "Snapshot",
    "Spill",
    "StepReport",
    "UnavailableError",
    "UsageError",
    "from_deepspeed_config",
    "overlap",
    "stream_weights",
]
