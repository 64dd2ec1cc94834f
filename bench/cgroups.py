"""Runs a command under the kernel's limits, of cgroup version 1 or 2, where that is allowed."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# For each limit, its file and value in either version.
Limit = dict[str, str]


def memory(size: int) -> list[Limit]:
    return [{"memory.limit_in_bytes": str(size), "memory.max": str(size)}]


def disk_rates(folder: Path, read: int, write: int) -> list[Limit]:
    number = folder.stat().st_dev
    disk = f"{os.major(number)}:{os.minor(number)}"
    return [
        {f"blkio.throttle.{name}_bps_device": f"{disk} {rate}", "io.max": f"{disk} {key}={rate}"}
        for name, key, rate in (("read", "rbps", read), ("write", "wbps", write))
    ]


@contextmanager
def limited(limits: list[Limit]) -> Iterator[list[str] | None]:
    """Yields what to put before the command, or None if a limit cannot be set."""
    launcher, unset = [], list(limits)
    with ExitStack() as stack:
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, own = line.split(":", 2)
            if controller not in ("memory", "blkio", ""):
                continue
            group = Path(f"/sys/fs/cgroup/{controller}{own}/farstep-bench-{os.getpid()}")
            with suppress(OSError):
                group.mkdir()
                stack.callback(group.rmdir)
                for limit in list(unset):
                    for name in (name for name in limit if (group / name).exists()):
                        (group / name).write_text(limit[name])
                        unset.remove(limit)
                        launcher += ["sh", "-c", 'echo $$ > "$0" && exec "$@"']
                        launcher.append(str(group / "cgroup.procs"))
        yield None if unset else launcher
