"""Compares the stored tensors that a model ties together."""

import os

import torch
import torch.distributed as dist

from .._arrays import empty_torch
from .._checkpoint import Handle, Tensor
from .._model import _shares
from .._model._matching import Match
from .._model._ranks import together
from .._model._shares import Part
from . import _reading
from ._staging import Read

_COMPARED_BYTES = 16 << 20


def _bits(handle: Handle, stored: Tensor, part: Part) -> torch.Tensor:
    values: torch.Tensor = empty_torch(part.view.shape, part.view.dtype)
    handle.read([Read(stored, "working", part).into(values)])
    return values.reshape(-1).view(torch.uint8)


def _differing(handle: Handle, match: Match, piece: Part) -> list[str]:
    own = _bits(handle, match.stored, piece)
    return [it.name for it in match.rivals if not torch.equal(own, _bits(handle, it, piece))]


def _without_aliases(handle: Handle, match: Match) -> Match:
    rivals = [it for it in match.rivals if not handle.shares_bytes(match.stored, it)]
    return match._replace(rivals=rivals)


def find(handle: Handle, matches: list[Match], group: dist.ProcessGroup | None) -> tuple[str, ...]:
    """The rivals whose values are not the stored tensor's. Collective: the ranks that hold a box
    divide its comparison among themselves."""
    rank = 0 if group is None else dist.get_rank()

    def key(match: Match, part: Part) -> tuple[object, ...]:
        rivals = [it.name for it in match.rivals]
        return os.path.abspath(handle.source), match.stored.name, rivals, part.box

    with together(group) as held:
        matches = [_without_aliases(handle, it) for it in matches]
        # Even without rivals, a way of sharding that cannot be filled is refused here.
        parts = [(it, part) for it in matches for part in _shares.parts(it.name, it.target)]
        tied = [(match, part) for match, part in parts if match.rivals]
        held += [(rank, key(*it)) for it in tied]
    with together(group) as conflicting:
        for match, part in tied:
            holders = sorted({holder for holder, what in held if what == key(match, part)})
            pieces = list(part.pieces(_COMPARED_BYTES))
            for piece in pieces[holders.index(rank) :: len(holders)]:
                conflicting += _differing(handle, match, piece)
    if conflicting:  # perhaps through damage, which the deferred checks would name
        _reading.fill(handle, [], group)
    return tuple(sorted(set(conflicting)))
