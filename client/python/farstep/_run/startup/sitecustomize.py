"""Every Python under `farstep run` imports this at its start, whatever its version."""

import sys

if sys.version_info >= (3, 10):  # noqa: UP036
    __import__("_farstep_run").start()
