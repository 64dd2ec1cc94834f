"""Keeps the module names under which earlier releases pickled the public classes importable."""

import sys

from ._frameworks import engine
from ._job import checkpoints, session
from ._loading import pretrained
from ._optim import rules, scaler

sys.modules.update(
    {
        "farstep._checkpoints": checkpoints,
        "farstep._deepspeed.engine": engine,
        "farstep._optimizer": rules,
        "farstep._pretrained": pretrained,
        "farstep._scaler": scaler,
        "farstep._session": session,
    }
)
