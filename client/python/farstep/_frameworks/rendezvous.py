"""Starts torch.distributed so that no wait is long, and each names the ranks that it waits for."""

import os
from datetime import timedelta

import torch.distributed as dist

from .._errors import UnavailableError
from .._job.rank_group import RankGroup, name_ranks, wait_timeout_error


def wait_for_all(everyone: RankGroup, purpose: str, per_node: int) -> None:
    """A barrier whose timeout also says where to look for the first missing rank."""
    try:
        everyone.barrier(purpose)
    except UnavailableError as error:
        if not (missing := error.ranks):
            raise
        node, local = divmod(missing[0], per_node)
        raise wait_timeout_error(
            missing,
            f"{name_ranks(missing)} of {len(everyone.members)} did not come to {purpose} within "
            f"{everyone.timeout:g} s; rank {missing[0]} is process {local} of node {node}. Look "
            "there for the first error, and in dmesg for a kill for want of memory, or raise "
            "timeout=",
        ) from None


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
