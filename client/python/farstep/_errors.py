"""The package's exceptions and its warning. The binding raises these by name."""

import sys
import warnings


class Error(Exception):
    """The base of Farstep's exceptions. After one, a step is applied on all servers or on none.

    reason: A word such as "busy" or "wait_timeout", or None. Branch on it, because messages may
        change.
    ranks: With "wait_timeout", the ranks that the others waited for, if they are known.

    Notes:

    The reasons are:

    - "busy": A server had no room for the call.
    - "wait_timeout": A wait took too long.
    - "restarted": A server has restarted.
    - "moved": The job is on other servers.
    - "unresolved": A server's name has no address.
    - "other_dtype": The job has a tensor in another dtype.
    - "lease_lost": The version that a reader was reading has been replaced.
    - "unpublished": The job offers readers no version.
    - "given_up": A job with replicas has gone on without this server.
    - "state_lost": A server's disk has lost some of the job's state.
    - "no_peer": A server cannot call another one.
    """

    reason: str | None = None
    ranks: tuple[int, ...] = ()


class UsageError(Error, ValueError):
    """A mistake in the call, or something that Farstep cannot serve."""


class OutOfMemoryError(Error):
    """Memory is short. The job is as it was."""


class UnavailableError(Error):
    """A server or a rank did not answer in time."""


class AccessError(Error):
    """A server wants a token, or another one."""


class NonFiniteError(Error):
    """Gradients are not finite, and skipping steps has not helped."""


class JobLostError(Error):
    """A server no longer has the job's state."""


class LeaseLostError(Error):
    """The version that a reader was reading has been replaced. A newer one can be read."""


class CheckpointError(Error):
    """A checkpoint's file cannot be read or written, or is damaged."""


class AbortedError(Error):
    """One of the job's ranks has failed, or another trainer has taken the job over."""


class FarstepWarning(UserWarning):
    """A skipped step, or something that costs speed or memory."""


def warn(message: str) -> None:
    """Blames the first caller that is neither Farstep nor PyTorch."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("farstep.", "torch.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FarstepWarning, stacklevel=level)
