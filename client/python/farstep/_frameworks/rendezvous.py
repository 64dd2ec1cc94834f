"""Starts torch.distributed so that no wait is long, and each names the ranks that it waits for."""

import os
from collections import Counter
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .._errors import AbortedError, UnavailableError
from .._job.ranks import GRACE_SECONDS, call_the_roll, name_ranks


class Rendezvous:
    def __init__(self, store: Any, rank: int, ranks: int, per_node: int) -> None:
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.prefix = f"attempt {restart}"  # torchrun's store outlasts its processes.
        self._store: Any = dist.PrefixStore(f"farstep/{self.prefix}", store)
        self._rank, self._ranks, self._per_node = rank, ranks, per_node
        self._rounds: Counter[str] = Counter()

    def meet(self, purpose: str, timeout: float, refusal: Exception | None = None) -> None:
        """`purpose` ends "rank 3 did not come to". Every rank hears of any one's `refusal`."""
        store, missing = self._store, [0]
        self._rounds[purpose] += 1
        roll = f"{purpose}/{self._rounds[purpose]}"
        failure = refusal
        try:
            if refusal:
                store.set("failure", f"rank {self._rank} has given up: {refusal}")
            for missing, waited in call_the_roll(store, roll, self._rank, range(self._ranks)):
                if waited > timeout:
                    failure = failure or self._absence(missing, purpose, timeout)
                    store.set("failure", str(failure))
                    break
                if store.check(["failure"]):
                    break
            if not failure and store.check(["failure"]):
                failure = AbortedError(store.get("failure").decode())
            # The store may end with the first rank, so that one leaves last.
            for _, waited in (
                call_the_roll(store, "told", self._rank, range(self._ranks)) if failure else ()
            ):
                if self._rank != 0 or waited > GRACE_SECONDS:
                    break
        except dist.DistError as error:
            raise failure or UnavailableError(
                f"rank 0, or its launcher, ended while {name_ranks(missing)} had yet to come to "
                f"{purpose}; look there for the first error"
            ) from error
        if failure:
            raise failure

    def _absence(self, missing: list[int], purpose: str, timeout: float) -> UnavailableError:
        node, local = divmod(missing[0], self._per_node)
        return UnavailableError(
            f"{name_ranks(missing)} of {self._ranks} did not come to {purpose} within "
            f"{timeout:g} s; rank {missing[0]} is process {local} of node {node}. Look there "
            "for the first error, and in dmesg for a kill for want of memory, or raise timeout="
        )


def open_store(host: str, port: int, rank: int, ranks: int, timeout: float) -> dist.Store:
    hosting = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        patience = timedelta(seconds=timeout)
        return dist.TCPStore(host, port, ranks, hosting, patience, False, multi_tenant=True)
    except dist.DistError as error:
        what = "cannot listen at" if hosting else f"did not answer within {timeout:g} s at"
        raise UnavailableError(
            f"rank 0 {what} {host}:{port}; check that it runs, and MASTER_ADDR and MASTER_PORT"
        ) from error
