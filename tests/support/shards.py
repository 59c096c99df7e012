"""What each rank should hold, worked out with torch.chunk, and what its files do hold.

A *selection* is a list with, for each dimension, the global indices that a rank holds, in order.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from support import tensors


class Mesh(NamedTuple):
    dp: int
    tp: int

    def __str__(self):
        return f"{self.dp}x{self.tp}"

    @property
    def size(self):
        return self.dp * self.tp

    def coordinates(self, rank):
        return divmod(rank, self.tp)


def chunk(indices, count, index):
    """DTensor's split: torch.chunk, with nothing for the ranks that it leaves over."""
    chunks = indices.chunk(count)
    return chunks[index] if index < len(chunks) else indices[:0]


def by_tokens(tokens, shape, mesh, rank):
    """The selection for layout tokens, whose digits name mesh axes, outer first."""
    selection = []
    for token, length in zip(tokens, shape, strict=True):
        indices = torch.arange(length)
        for axis in map(int, token[1:]):
            indices = chunk(indices, mesh[axis], mesh.coordinates(rank)[axis])
        selection.append(indices)
    return selection


def random_tokens(rng, ndim):
    tokens = ["R"] * ndim
    splits = rng.choice([[], ["S0"], ["S1"], ["S01"], ["S10"], ["S0", "S1"], ["S1", "S0"]])
    for dim, token in zip(rng.sample(range(ndim), ndim), splits, strict=False):
        tokens[dim] = token
    return tokens


def storage(name, shape, mesh, rank):
    """The selection for a model without rules."""
    return by_tokens(["R" if dim else "S01" for dim in range(len(shape))], shape, mesh, rank)


def boxes_of(folder, rank):
    """Maps each tensor in a rank's files to its (offsets, tensor) boxes, in part order."""
    boxes = defaultdict(list)
    for path in sorted(Path(folder).glob(f"rank-{rank:05}-part-*.safetensors")):
        metadata = tensors.read_header(path)[0]["__metadata__"]
        assert (metadata["format"], metadata["DCP_VERSION"]) == ("pt", "1.0")
        placement = json.loads(metadata["DCP_SHARDING_INFO"])
        for name, tensor in tensors.load(path).items():
            boxes[name].append((placement[name]["saved_offsets"], tensor))
    return dict(boxes)


def joined(boxes):
    """The selection that the boxes claim to be, as lists, and the local tensor that they make."""
    origin, first = boxes[0]
    spans = [
        [list(range(start, start + size)) for start, size in zip(offsets, box.shape, strict=True)]
        for offsets, box in boxes
    ]
    if len(boxes) == 1:
        return spans[0], first
    (dim,) = {d for offsets, _ in boxes for d in range(len(origin)) if offsets[d] != origin[d]}
    selection = [*spans[0][:dim], [i for span in spans for i in span[dim]], *spans[0][dim + 1 :]]
    cells = np.concatenate([box.cells for _, box in boxes], axis=dim)
    return selection, tensors.Tensor(first.dtype, cells)


def held(folder, rank, name):
    """The selection of one tensor that a rank's files hold."""
    return joined(boxes_of(folder, rank)[name])[0]


def assert_ranks_hold(folder, whole, mesh, select=storage):
    """Every rank's files hold `select(name, shape, mesh, rank)` of each tensor, and no more."""
    for rank in range(mesh.size):
        boxes = boxes_of(folder, rank)
        for name, tensor in whole.items():
            where = f"{name} {tensor} on rank {rank} of {mesh}"
            if 0 in tensor.shape:
                kept = [box for _, box in boxes.pop(name, [])]
                assert kept == ([tensor] if rank == 0 else []), where
                continue
            selection = [part.tolist() for part in select(name, tensor.shape, mesh, rank)]
            if not all(selection):
                continue
            assert name in boxes, where
            claimed, local = joined(boxes.pop(name))
            assert claimed == selection, where
            assert local == tensors.Tensor(tensor.dtype, tensor.cells[np.ix_(*selection)]), where
        assert not boxes, f"rank {rank} of {mesh} holds more than its share"


def data_bytes(folder, rank):
    return sum(len(box.tobytes()) for boxes in boxes_of(folder, rank).values() for _, box in boxes)
