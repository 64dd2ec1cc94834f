"""The job's ranks: which are replicas, which share a node, and how they compare notes.

Notes go through torch.distributed's store, not a collective, so that whoever is missing is named.
"""

import hashlib
import json
import os
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import torch.distributed as dist

from .._compat.distributed import default_store
from .._errors import UnavailableError, UsageError
from .._settings import Settings

# How many jobs each set of ranks has opened. They count alike, so it keeps their keys apart.
_opened: Counter[str] = Counter()
# How long ranks that are waiting may take to notice news.
GRACE_SECONDS = 2


def name_ranks(ranks: Collection[int]) -> str:
    shown = ", ".join(map(str, sorted(ranks)[:32]))
    more = f" and {len(ranks) - 32} more" if len(ranks) > 32 else ""
    return f"rank{'s' * (len(ranks) > 1)} {shown}{more}"


def call_the_roll(
    store: Any, roll: str, me: int, among: Iterable[int]
) -> Iterator[tuple[list[int], float]]:
    """Signs the roll. While others have not, yields them and the seconds waited so far."""
    start = time.monotonic()
    store.append(roll, f"{me} ")
    while missing := set(among).difference(map(int, store.get(roll).split())):
        waited = time.monotonic() - start
        yield sorted(missing), waited
        time.sleep(min(0.001 + waited / 10, 0.25))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _ranks_of(group: dist.ProcessGroup | None, name: str) -> list[int]:
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise UsageError(f"{name} must be a process group that this rank is in, not {group!r}")
    return sorted(dist.get_process_group_ranks(group))


class Ranks:
    """Numbers are those of the default process group. Making one is collective.

    A stage is a set of ranks that hold the same tensors: those joined by replica groups and by the
    meshes of DTensors.
    """

    def __init__(self, settings: Settings, meshes: Iterable[Sequence[int]]) -> None:
        self.timeout = settings.timeout
        self.distributed = dist.is_initialized()
        self.me = dist.get_rank() if self.distributed else 0
        self.members = self.stage = self.neighbours = [self.me]
        self.stage_leaders = [self.me]
        self.hosts = 1  # Of the whole job.
        self.nodes = self.widest_node = 1  # Of this stage.
        self._rounds: Counter[str] = Counter()
        if not self.distributed:
            return
        self.members = _ranks_of(settings.process_group, "process_group")
        replicas = self.members
        if settings.replica_group is not None:
            replicas = _ranks_of(settings.replica_group, "replica_group")
        links = [replicas, *meshes]
        if strangers := {rank for link in links for rank in link} - set(self.members):
            raise UsageError(
                f"replica_group or a DTensor's mesh has {name_ranks(strangers)}, which "
                "process_group has not"
            )
        if len(self.members) == 1:
            return

        label = _digest(self.members)
        _opened[label] += 1
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        prefix = f"farstep/{restart}/{label}/{_opened[label]}"
        default = default_store()
        self.store: Any = dist.PrefixStore(prefix, default)  # Its stub lacks append.
        node = f"{socket.gethostname()}/{os.environ.get('GROUP_RANK', '')}"
        card = {"node": node, "links": sorted({min(link) for link in links})}
        self._place(self.exchange("make the optimizer", card, self.members))
        facts = [
            "servers" if settings.servers else "no servers",
            f"loss_scale={settings.loss_scale}",
            f"max_skips={settings.max_skips}",
        ]
        self.agree("compare options", facts, "give every rank the same", among=self.members)

    @property
    def leading(self) -> bool:
        return self.me == self.members[0]

    @property
    def first_replica(self) -> bool:
        return self.me == self.stage[0]

    def _place(self, cards: dict[int, Any]) -> None:
        leader = {rank: rank for rank in cards}

        def find(rank: int) -> int:
            while leader[rank] != rank:
                rank = leader[rank]
            return rank

        for rank, card in cards.items():
            for link in card["links"]:
                low, high = sorted((find(rank), find(link)))
                leader[high] = low
        self.stage = [rank for rank in cards if find(rank) == find(self.me)]
        self.stage_leaders = [rank for rank in cards if find(rank) == rank]
        self.neighbours = [r for r in self.stage if cards[r]["node"] == cards[self.me]["node"]]
        widths = Counter(cards[rank]["node"] for rank in self.stage)
        self.nodes, self.widest_node = len(widths), max(widths.values())
        self.hosts = len({card["node"] for card in cards.values()})

    def exchange(
        self, purpose: str, note: object, among: list[int], patience: float = 0
    ) -> dict[int, Any]:
        """Returns every rank's note. `purpose` ends the sentence "rank 3 did not come to"."""
        if len(among) == 1:
            return {self.me: note}
        self._rounds[purpose] += 1
        key = f"{purpose}/{self._rounds[purpose]}/"
        missing: list[int] = []
        try:
            self.store.set(f"{key}{self.me}", json.dumps(note))
            for missing, waited in self.call_the_roll(f"{key}written", among):
                if waited > self.timeout + patience:
                    raise UnavailableError(
                        f"{name_ranks(missing)} did not come to {purpose} within {waited:.0f} s; "
                        "look there for the first error, or raise timeout="
                    )
            notes = self.store.multi_get([f"{key}{rank}" for rank in among])
        except dist.DistError as error:
            late = f"{name_ranks(missing)} had come" if missing else "the ranks could meet"
            raise UnavailableError(
                f"torch.distributed's store, which rank 0 or its launcher hosts, ended before "
                f"{late} to {purpose}; look there for the first error"
            ) from error
        # The notes may be bad news that ends the process with the store, so that one leaves last.
        with suppress(dist.DistError):
            for _, waited in self.call_the_roll(f"{key}read", among):
                if self.me != 0 or waited > GRACE_SECONDS:
                    break
        return {rank: json.loads(text) for rank, text in zip(among, notes, strict=True)}

    def call_the_roll(self, roll: str, among: list[int]) -> Iterator[tuple[list[int], float]]:
        return call_the_roll(self.store, roll, self.me, among)

    def broadcast(self, ticket: bytes) -> bytes:
        # The first rank may have spent its own timeout on a server, and will say so.
        notes = self.exchange("open the job", ticket.hex(), self.members, patience=GRACE_SECONDS)
        return bytes.fromhex(notes[self.members[0]])

    def agree(
        self,
        purpose: str,
        facts: list[str],
        advice: str,
        peers: object = None,
        among: list[int] | None = None,
    ) -> None:
        """Fails on all of `among`, or of the stage, unless equal `peers` have equal facts."""
        among = among or self.stage
        notes = self.exchange(purpose, [_digest(peers), _digest(facts)], among)
        camps: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, (group, opinion) in notes.items():
            camps[group][opinion].append(rank)
        for opinions in camps.values():
            most, *others = sorted(opinions.values(), key=len, reverse=True)
            if not others:
                continue
            usual, odd = most[0], others[0][0]
            told = self.exchange("compare notes", self.me in (usual, odd) and facts, among)
            pairs = zip_longest(told[usual], told[odd], fillvalue="nothing")
            expected, found = next(pair for pair in pairs if pair[0] != pair[1])
            raise UsageError(
                f"the ranks disagree: {name_ranks(others[0])} with {found}, against "
                f"{name_ranks(most)} with {expected}; {advice}"
            )
