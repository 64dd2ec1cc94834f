"""The public reader: checks its arguments, and hands each call to the connection."""

import math
import re
import time
from collections.abc import Callable, Sequence
from typing import Literal, NoReturn, TypeVar

import torch

from .. import _native
from .._credentials import Credentials, parse_credentials
from .._errors import UnavailableError, UsageError
from .._settings import count, number, parse_job, parse_servers, parse_transport
from .connection import Connection
from .lease import Destinations, buffers_of, lease_newest
from .selection import Names, ShardDim, chosen, sharded
from .snapshot import Form, Snapshot
from .update import Model, update

_T = TypeVar("_T")
# A wait lets other threads use the reader, or close it, this often.
_TURN_SECONDS = 0.5


class Reader:
    """Reads the weights that a named job publishes, and never fences or stalls its trainers.

    servers, credentials, transport, timeout: As the optimizer's. A read-only token is enough.
    job: Its name. It need not exist yet, and is followed through restarts and moves.
    label: What `farstep status` calls this reader. By default its host and process.

    Notes:

    A job publishes only the tensors that it trains, so no buffers and no frozen tensors. Their
    names are those that the optimizer was given, without what DDP, torch.compile and activation
    checkpointing add.

    Calls release the GIL, and Ctrl-C ends them. Threads take turns. A forked child cannot use it.
    """

    def __init__(
        self,
        servers: str | Sequence[str] | None = None,
        *,
        job: str,
        credentials: Credentials | None = None,
        transport: Literal["auto", "grpc", "shm", "ucx"] = "auto",
        timeout: float = 300,
        label: str | None = None,
    ) -> None:
        options = _native.ReaderOptions()
        options.servers, options.job = parse_servers(servers), parse_job(job)
        if not options.servers:
            raise UsageError("a reader needs the job's servers; pass them or set FARSTEP_SERVERS")
        if label is not None and not (isinstance(label, str) and label.isprintable()):
            raise UsageError(f"label must be a string of printable characters, not {label!r}")
        options.label, options.credentials = label or "", parse_credentials(credentials)
        options.transport = parse_transport(transport, remote=True)
        self._timeout = options.timeout = number("timeout", timeout, above_zero=True)
        self._connection, self._destinations = Connection(options), Destinations()
        self._seen_version = False

    def wait(self, after: int | None = None, timeout: float | None = None) -> int:
        """Returns the newest published step, once there is one above `after`. Raises
        UnavailableError after `timeout` seconds: by default the reader's, and never for `math.inf`.
        """
        above = -1 if after is None else count("after", after, -1)
        seconds = self._timeout if timeout is None else timeout
        seconds = seconds if seconds == math.inf else number("timeout", seconds)
        deadline = time.monotonic() + seconds

        def take_turn(native: _native.Reader) -> int:
            return native.wait(above, min(max(deadline - time.monotonic(), 0), _TURN_SECONDS))

        while True:
            try:
                return self._call(take_turn)
            except UnavailableError as error:
                if time.monotonic() >= deadline:
                    whole = f"timed out after {seconds:g} s"
                    error.args = (re.sub(r"^timed out after \S+ s", whole, str(error)),)
                    raise
            time.sleep(0.001)  # Python's locks are not fair.

    def snapshot(
        self,
        average: bool = False,
        *,
        names: Names | None = None,
        prefix: str = "",
        shard: tuple[int, int] | None = None,
        shard_dim: ShardDim | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int = "cpu",
    ) -> Snapshot:
        """Returns the newest published version, or its moving average. `names` is a list, or a test
        of a name. `prefix` keeps the names that begin with it, and takes it off them. With
        `shard=(rank, ranks)`, only that chunk along `shard_dim(name)` travels, or all if that is
        None.

        Notes:

        Tensors travel in the dtype in which they are trained, and are converted to `dtype` here.
        On a GPU they belong to the stream that is current while the snapshot is iterated over.
        """
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise UsageError(f"dtype must be one such as torch.float16, not {dtype!r}")
        target = _parse_device(device)
        call = self._connection.call
        form = Form(bool(average), dtype, target, call(lambda n: self._destinations.of(n, target)))
        lease = self._with_version(lambda native: lease_newest(native, prefix))
        try:
            if average:  # A job without one is refused now, and not in the midst of a load.
                call(lambda native: native.read(lease.number, True, False, buffers_of([], [])))
            parts = sharded(chosen(lease.parts, names), shard, shard_dim)
            return Snapshot(self._connection, lease, parts, form)
        except BaseException:
            self._connection.release(lease.number)
            raise

    def update(self, model: Model, average: bool = False, *, prefix: str = "") -> int:
        """Writes the newest published version into a module or a dict of tensors, in place, and
        returns its step. If they hold the version before it, only the change travels.

        Notes:

        It first checks that every published tensor has a place of its shape, and leaves the model's
        other tensors alone. If the version is replaced meanwhile, it starts over with the newest,
        with four tries in all. After any later exception the model may hold parts of two steps,
        until an update succeeds.

        It refuses DTensors and quantized tensors. fp32 tensors always travel whole.
        """
        return self._with_version(
            lambda native: update(native, self._destinations, model, bool(average), prefix)
        )

    def _call(self, action: Callable[[_native.Reader], _T]) -> _T:
        """For an action that succeeds only if the job offers a version."""
        result = self._connection.call(action)
        self._seen_version = True
        return result

    def _with_version(self, action: Callable[[_native.Reader], _T]) -> _T:
        """A job that has published offers nothing while it loads a checkpoint. This waits."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                return self._call(action)
            except UnavailableError as error:
                left = deadline - time.monotonic()
                if error.reason != "unpublished" or not self._seen_version or left <= 0:
                    raise
            self.wait(timeout=left)

    @property
    def bytes_pulled(self) -> int:
        """The bytes of weights and deltas that it has received."""
        return self._connection.call(lambda native: native.pulled())

    def close(self) -> None:
        """Closes its snapshots too. Exit and the end of a `with` block do so as well."""
        self._connection.close()

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> NoReturn:
        raise UsageError("a reader cannot be copied or pickled; make one in each process")


def _parse_device(device: torch.device | str | int) -> torch.device:
    """With its index, which "cuda" leaves to the thread."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError) as error:
        raise UsageError(f"cannot use device={device!r}: {str(error).splitlines()[0]}") from None
