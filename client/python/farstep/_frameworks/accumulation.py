"""Where a run sums its micro-batches.

The place changes the bits. So "auto" chooses by memory alone, once for all ranks, and each step
records the choice for whoever resumes from it.
"""

import logging
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from .. import _native
from .._deepspeed.config import EARLIER_PLACE
from .._errors import OutOfMemoryError, UsageError
from .._job.sums import HEADROOM, bytes_for, partition_of, shortage
from .._optim.rules import Adam
from .._overlap.overlap import Overlap
from .._settings import SUMMED_PLACES, Place
from .resume_state import ResumeState

# Of the option, and of its record in a resume state.
KEY = "accumulate_on"
# "auto" leaves this free, and half of the sums' size, which a save needs for the 16-bit weights.
_SPARE = 1 << 30
_EFFECTS = {
    "host": "sums micro-batches in fp32 on the host, and pushes once a step",
    "servers": "pushes every micro-batch, for the servers to sum",
    "trainer": "sums micro-batches in p.grad, and pushes once a step",
}
_log = logging.getLogger("farstep")


class _Host(NamedTuple):
    name: str
    needed: int  # By the sums of all of its ranks.
    free: int  # An embedded server's state is resident by now, and so no part of it.

    @property
    def room(self) -> int:
        return self.free - self.needed * 3 // 2 - _SPARE


class Accumulation:
    """Making one is collective. It takes no memory before a step has a second micro-batch."""

    def __init__(
        self, optimizer: Adam, options: Mapping[str, Any], resumed: ResumeState | None
    ) -> None:
        self._optimizer, self._given = optimizer, options.get(KEY, "auto")
        self._earlier: Place = options.get(EARLIER_PLACE, "servers")
        session = optimizer._open_session()
        self._overlap = session.schedule if isinstance(session.schedule, Overlap) else None
        self._leading = session.ranks.leading
        needed = bytes_for(partition_of(session.registry.tensors))
        with session.handle.guard():
            everyone, purpose = session.everyone, "choose where to accumulate"
            # Once all have come, they have taken the memory for their models.
            everyone.check_equal(purpose, [f"{KEY}={self._given!r}"], "give every rank the same")
            own = socket.gethostname(), needed, _native.available_memory()
            self._hosts = [_Host(*host) for host in everyone.exchange(purpose, own, _by_host)]
        self._said, self._steps_pushed_twice = "", 0
        self.follow(resumed)

    def follow(self, resumed: ResumeState | None) -> None:
        """Takes the place with which training goes on from that step, or from none of a run's."""
        self.place: Place = self._given
        self._reason = ""
        if self._given != "auto":
            return
        kept = resumed.parts.get(KEY, self._earlier) if resumed else None
        if not self._overlap:
            self.place = kept if kept and kept not in SUMMED_PLACES else self._earlier
            self._reason = "since overlap=False"
        elif kept:
            self.place = "host" if kept == "gpu" else kept  # Which has the same bits.
            self._reason = "to keep the bits of the run that it resumes"
        else:
            host = min(self._hosts, key=lambda host: host.room)
            self.place = "host" if host.room >= 0 else "servers"
            self._reason = (
                f"since an fp32 sum takes {host.needed / 2**30:,.2f} of the "
                f"{host.free / 2**30:,.2f} GiB that are free on {host.name}"
                + ("" if host.room >= 0 else ", which leaves too little")
            )

    @contextmanager
    def early_pass(self) -> Iterator[None]:
        """For the backward passes of a step but the last."""
        with ExitStack() as stack:
            try:
                self._check_room()
                if self.place != "servers":
                    stack.enter_context(self._optimizer.no_sync(accumulate_on=self.place))
            except OutOfMemoryError as error:
                if not self._reason:
                    raise
                chosen = f'{KEY}="auto" has chosen the host, {self._reason}'
                raise OutOfMemoryError(f"{chosen}, but {error}") from None
            if self._reason and self._reason != self._said and self._leading:
                effect = _EFFECTS[self.place if self._overlap else "trainer"]
                _log.warning('Farstep %s (%s="auto"), %s.', effect, KEY, self._reason)
            self._said = self._reason
            yield

    def before_step(self) -> None:
        passes = self._overlap.passes if self._overlap and self.place in SUMMED_PLACES else 0
        self._steps_pushed_twice += passes > 1
        # One such step may be chance, as when a resumed run has repeated its last.
        if passes > 1 and self._steps_pushed_twice == 2 and self._leading:
            _log.warning(
                "Farstep has pushed %d backward passes in one step, since each looked like the "
                "last. To push once, run the others under accelerator.no_sync(model), or "
                "Lightning's optimizer.toggle_model(sync_grad=False).",
                passes,
            )

    def _check_room(self) -> None:
        """For all ranks of a host at once, which would otherwise compete for what is left."""
        for host in self._hosts if self.place == "host" else ():
            if host.needed > host.free - HEADROOM:
                raise shortage(host.needed, host.free - HEADROOM, f"the memory of {host.name}")


def check_place(options: Mapping[str, Any]) -> None:
    if (place := options.get(KEY)) in SUMMED_PLACES and options.get("overlap") is False:
        raise UsageError(f'{KEY}="{place}" needs the overlap; leave out either it or overlap=False')


def _by_host(ranks: dict[int, tuple[str, int, int]]) -> list[tuple[str, int, int]]:
    hosts: dict[str, tuple[str, int, int]] = {}
    for name, needed, free in ranks.values():
        _, others, least = hosts.get(name, (name, 0, free))
        hosts[name] = name, others + needed, min(least, free)
    return list(hosts.values())
