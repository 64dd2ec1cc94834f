"""The process groups and streams by which the replicas on one node exchange tensors."""

import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from .._compat.distributed import all_gather_into, set_backend, set_nccl_timeout
from .._errors import AbortedError, UnavailableError
from .bootstrap import GRACE_SECONDS, sign_in
from .rank_group import name_ranks, wait_timeout_error
from .ranks import Ranks

_CPU = torch.device("cpu")


class Collectives:
    """The neighbours must make the same calls in the same order.

    On a GPU the collectives run on a stream of their own, and NCCL's calls return before they end.
    After a failure the job is over for this rank, so no group is ever made again.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.size, self.index = len(ranks.neighbours), ranks.neighbours.index(ranks.me)
        self._groups: dict[tuple[torch.device, str], dist.ProcessGroup] = {}
        self._nccl: list[Any] = []
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._survivors = f"survivors/{ranks.neighbours[0]}"

    def stream(self, device: torch.device) -> torch.cuda.Stream | None:
        if device.type == "cuda" and device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device, priority=-1)
        return self._streams.get(device)

    def most(self, numbers: list[int], lane: str) -> list[int]:
        notes = torch.tensor(numbers, device="cpu")
        with self._naming_the_missing():
            self._group(_CPU, lane).allreduce(notes, dist.ReduceOp.MAX).wait()
        return notes.tolist()

    def all_to_all(self, target: Tensor, source: Tensor, sizes: list[int]) -> None:
        """Each neighbour is sent that many bytes, and receives as many from each."""
        received = [sizes[self.index]] * self.size
        with self._naming_the_missing():
            self._group(source.device).alltoall_base(target, source, received, sizes).wait()

    def all_gather(self, memory: Tensor) -> None:
        """Fills bytes of which each neighbour has an equal share, in place."""
        own = memory.view(self.size, -1)[self.index]
        with self._naming_the_missing():
            all_gather_into(self._group(memory.device), memory, own).wait()

    def finish(self) -> None:
        """Waits for the GPUs' collectives, and fails unless their results can be trusted."""
        with self._naming_the_missing():
            # A blocking wait would hear neither Ctrl-C nor a neighbour that has left.
            for waited in self._while_busy():
                if waited > self._ranks.timeout or (waited > GRACE_SECONDS and self._left()):
                    raise UnavailableError(
                        f"the node's collectives have not ended in {waited:.0f} s"
                    )
            if any(backend.get_error().name != "SUCCESS" for backend in self._nccl):
                raise UnavailableError("NCCL has aborted one of the node's collectives")

    def leave(self, reason: str) -> None:
        """Over Gloo, dropping the groups ends the wait of any neighbour that is in a collective."""
        if self._groups:
            with suppress(dist.DistError):
                self._ranks.store.set(f"reason/{self._ranks.me}", reason)
            self._drop(GRACE_SECONDS)

    def close(self) -> None:
        self._drop(self._ranks.timeout)

    def _while_busy(self) -> Iterator[float]:
        start = time.monotonic()
        while self._nccl and not all(stream.query() for stream in self._streams.values()):
            waited = time.monotonic() - start
            yield waited
            _native.check_interrupt()
            time.sleep(min(5e-5 + waited / 20, 0.05))

    def _drop(self, patience: float) -> None:
        """NCCL's groups are aborted even when idle, since a shutdown waits for the neighbours."""
        try:
            for waited in self._while_busy():
                if waited >= patience:
                    break
        finally:
            self._groups.clear()
            while self._nccl:
                backend = self._nccl.pop()
                backend.abort()
                backend.shutdown()  # With nothing left to wait for. PyTorch warns without it.

    def _group(self, device: torch.device, lane: str = "") -> dist.ProcessGroup:
        """Made by hand: new_group needs every rank of the world, also those outside the job.

        Call its methods. torch.distributed's functions cannot report an error of such a group.
        """
        if (device, lane) in self._groups:
            return self._groups[device, lane]
        ranks = self._ranks
        # The neighbours' GPUs have other numbers, but are first used in the same order.
        order = list(self._streams).index(device) if device in self._streams else 0
        name = f"node/{ranks.neighbours[0]}/{device.type}{order}{lane}"
        store = dist.PrefixStore(name, ranks.store)
        group = dist.ProcessGroup(store, self.index, self.size)
        timeout = timedelta(seconds=ranks.timeout)
        if device.type == "cuda" and dist.get_backend() != "gloo":
            kind = dist.ProcessGroup.BackendType.NCCL
            # Its watchdog ends the process, so the waits that can name a rank must end first.
            backend = _nccl_backend(store, self.index, self.size, 3 * timeout, device)
            self._nccl.append(backend)
        else:
            kind = dist.ProcessGroup.BackendType.GLOO
            backend = dist.ProcessGroupGloo(store, self.index, self.size, timeout)
        set_backend(group, device, kind, backend)
        self._groups[device, lane] = group
        return group

    @contextmanager
    def _naming_the_missing(self) -> Iterator[None]:
        """A failed collective does not say whose fault it was, so the survivors sign in."""
        start = time.monotonic()
        try:
            yield
        except (RuntimeError, UnavailableError) as error:
            # Neighbours that wait for this rank would otherwise not sign in.
            traceback.clear_frames(error.__traceback__)
            self._drop(0)
            missing = self._missing(start)
            if not missing:
                raise
            raise wait_timeout_error(
                missing,
                f"{name_ranks(missing)} died, or did not come to exchange gradients and weights "
                f"within {self._ranks.timeout:g} s; look there for the first error. With "
                "overlap(), a node's ranks must run their training passes together",
            ) from error

    def _left(self) -> bool:
        """Whether a neighbour has left, or has given up and signed in."""
        keys = [f"reason/{rank}" for rank in self._ranks.neighbours]
        return any(self._ranks.store.check([key]) for key in [*keys, self._survivors])

    def _missing(self, start: float) -> list[int]:
        """Those that do not sign in, or else that came after the others had given up."""
        ranks = self._ranks
        deadline = start + ranks.timeout
        missing = [rank for rank in ranks.neighbours if rank != ranks.me]
        try:
            ranks.store.set(f"waited/{ranks.me}", str(time.monotonic() - start))
            for missing, waited in sign_in(
                ranks.store, self._survivors, ranks.me, ranks.neighbours
            ):
                for rank in missing:
                    if ranks.store.check([key := f"reason/{rank}"]):
                        reason = ranks.store.get(key).decode()
                        raise AbortedError(f"rank {rank} has left the job: {reason}") from None
                # While several are missing, some may only be slow to reach the collective.
                if waited > GRACE_SECONDS and (len(missing) == 1 or time.monotonic() > deadline):
                    return missing
            waits = {rank: float(ranks.store.get(f"waited/{rank}")) for rank in ranks.neighbours}
        except dist.DistError:
            return [0] if 0 in missing else missing  # Rank 0 may have hosted the store.
        if max(waits.values()) < 0.9 * ranks.timeout:
            return []
        return [rank for rank, waited in waits.items() if waited < ranks.timeout / 2]


def _nccl_backend(
    store: dist.Store, rank: int, size: int, timeout: timedelta, device: torch.device
) -> Any:
    kind: Any = dist.ProcessGroupNCCL
    options = kind.Options()
    set_nccl_timeout(options, timeout)
    # The newer backend connects at once, and would guess the GPU from the rank. The older one takes
    # the GPU of its first tensor.
    bound = [device] if kind.__name__ == "ProcessGroupNCCL2" else []
    with torch.cuda.device(device):
        return kind(store, rank, size, options, *bound)
