"""Keeps the ranks of a group in step, whichever of them fails."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from ._errors import RankError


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
