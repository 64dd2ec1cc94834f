"""The package's exceptions and its warning. The binding raises these by name."""

import sys
import warnings


class Error(Exception):
    """The base of Farstep's exceptions. A step has applied on every server, or will on none.

    Branch on the class and these attributes. The message is for people, and may change.

    reason: "busy" if a server had no room for the call, "wait_timeout" if something that the
        message names did not happen in time, "restarted" if a server has restarted, "moved" if the
        job is on other servers, or "unresolved" if a server's name has no address. Otherwise None.
    ranks: With "wait_timeout", the ranks that did not come to a meeting, if they are known.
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
