"""Adam for PyTorch, with the fp32 masters and moments on servers."""

from ._checkpoints import PendingSave
from ._credentials import Credentials
from ._deepspeed.engine import Engine, from_deepspeed_config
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
from ._optimizer import Adam, AdamW
from ._overlap import overlap
from ._pretrained import Pretrained
from ._report import StepReport
from ._scaler import GradScaler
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
