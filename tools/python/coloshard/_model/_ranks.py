"""Keeps the ranks of a group in step, whichever of them fails, and shares the cores among them."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from .._errors import RankError

# As torchrun, DeepSpeed, Open MPI and Slurm tell the number of ranks on this machine.
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "SLURM_NTASKS_PER_NODE",
)


def default_threads() -> int:
    """This rank's share of the cores, or 0 to leave it to the library."""
    told = (os.environ.get(name, "") for name in _LOCAL_RANKS)
    ranks = next((int(text) for text in told if text.isdecimal()), 1)
    if ranks <= 1:
        return 0
    return max(1, min(len(os.sched_getaffinity(0)), (os.cpu_count() or 1) // ranks))


@contextlib.contextmanager
def together(group: dist.ProcessGroup | None) -> Iterator[list[Any]]:
    """If the block fails on one rank, it fails on all. Afterwards the list holds what every rank
    put in it, in the order of the ranks. Blocks must not be nested."""
    findings: list[Any] = []
    if group is None:
        yield findings
        return

    def exchange(failure: str | None) -> list[tuple[int, str | None, list[Any]]]:
        outcomes = [(dist.get_rank(), failure, findings)] * dist.get_world_size(group)
        dist.all_gather_object(outcomes, outcomes[0], group)
        return outcomes

    try:
        yield findings
    except Exception as error:
        exchange(f"{type(error).__name__}: {error}")
        raise
    outcomes = exchange(None)
    for rank, failure, _ in outcomes:
        if failure:
            raise RankError(f"rank {rank} failed with {failure}")
    findings[:] = [it for _, _, theirs in outcomes for it in theirs]
