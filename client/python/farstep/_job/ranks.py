"""The job's ranks: which are replicas, and which share a node."""

import os
import socket
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch.distributed as dist

from .._compat.distributed import default_store
from .._errors import UsageError
from .._settings import Settings
from .bootstrap import GRACE_SECONDS, StoreGroup, attempt_store
from .rank_group import digest, name_ranks

# How many jobs each set of ranks has opened. They count alike, so it keeps their keys apart.
_opened: Counter[str] = Counter()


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
        self.store: Any = None  # The job's part of it, if there are several ranks.
        if not self.distributed:
            return
        self.members = _ranks_of(settings.process_group, "process_group")
        replicas = self.members
        if settings.replica_group is not None:
            replicas = _ranks_of(settings.replica_group, "replica_group")
        links = [replicas, *meshes]
        if outside := {rank for link in links for rank in link} - set(self.members):
            raise UsageError(
                f"replica_group or a DTensor's mesh has {name_ranks(outside)}, which "
                "process_group has not"
            )
        if len(self.members) == 1:
            return

        label = digest(self.members)
        _opened[label] += 1
        self.store = attempt_store(default_store(), f"{label}/{_opened[label]}")
        everyone = self.before_the_job()
        node = f"{socket.gethostname()}/{os.environ.get('GROUP_RANK', '')}"
        card = {"node": node, "links": sorted({min(link) for link in links})}
        self._place(everyone.all_gather("make the optimizer", card))
        facts = [
            "servers" if settings.servers else "no servers",
            f"loss_scale={settings.loss_scale}",
            f"max_skips={settings.max_skips}",
            f'gradients="{settings.gradients.name.lower()}"',
            f"publish_every={settings.publish_every or None}",
            f"replicas={settings.replicas}",
            f"failover={settings.failover:g}",
        ]
        everyone.check_equal("compare options", facts, "give every rank the same")

    @property
    def leading(self) -> bool:
        return self.me == self.members[0]

    @property
    def first_replica(self) -> bool:
        return self.me == self.stage[0]

    def contributor(self, mesh: Sequence[int] | None) -> int:
        """Names the ranks with which this one shares out a gradient: a shard's mesh, or its node.

        Which of them pushes what depends on overlap, and on when a tensor was added.
        """
        return self.members.index(min(mesh or self.neighbours))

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

    def before_the_job(self, patience: float = 0) -> StoreGroup:
        """All of the job's ranks, for as long as they have no server to meet on."""
        return StoreGroup(self.store, self.members, self.me, self.timeout + patience)

    def broadcast(self, join_info: bytes) -> bytes:
        """For the client's JobOptions."""
        # The first rank may have spent its own timeout on a server, and will say so.
        everyone = self.before_the_job(patience=GRACE_SECONDS)
        return bytes.fromhex(everyone.broadcast("open the job", join_info.hex))
