"""Meshes of up to four axes against an independent slicer.

The slicer numbers a tensor's elements and deals them out with NumPy. Boxes, replicas and sizes
are then read off the numbers that each rank was dealt, with none of the library's arithmetic.
"""

import itertools
import json
import math
import random
import subprocess
from dataclasses import dataclass, field

import numpy as np
import pytest
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset

from support.command import BUILD, HANG_SECONDS

AXES = PP, DP, EP, TP = range(4)
CASES = 120


@dataclass
class Tensor:
    shape: list[int]
    splits: list[tuple[int, int]] = field(default_factory=list)  # (axis, dim), outermost first
    only: dict[int, list[int]] = field(default_factory=dict)  # axis: the indices that have it
    section_axis: int = 0
    head_size: int = 0
    sections: list[tuple[int, bool]] = field(default_factory=list)  # (size, heads may repeat)

    def view_of(self, mesh):
        """Unless the tensor is placed along ep, that axis is more dp."""
        if EP in self.only or EP in dict(self.splits):
            return mesh
        return [mesh[PP], mesh[DP] * mesh[EP], 1, mesh[TP]]

    def numbers(self):
        placements = [(axis, dim, 0, 0) for axis, dim in self.splits]
        for axis, indices in self.only.items():
            place = indices[0] % (len(placements) + 1)
            placements.insert(place, (axis, -1, indices[0], indices[-1]))
        yield from (len(self.shape), *self.shape, len(placements), *itertools.chain(*placements))
        yield from (self.section_axis, self.head_size, len(self.sections))
        yield from map(int, itertools.chain(*self.sections))


def random_mesh(rng):
    while True:
        mesh = [rng.choice([1, 1, 2, 2, 3, 4, 5, 6, 9]) for _ in AXES]
        if math.prod(mesh) <= 100:
            return mesh


def add_sections(rng, tensor, mesh):
    outermost = {dim: axis for axis, dim in reversed(tensor.splits)}
    dim, tensor.section_axis = rng.choice(sorted(outermost.items()))
    ranks = tensor.view_of(mesh)[tensor.section_axis]
    tensor.head_size = rng.randrange(3)
    for _ in range(rng.choice([1, 2, 3, 3, 8])):
        repeat = tensor.head_size > 0 and rng.random() < 0.5
        fewer = [n for n in range(1, ranks) if repeat and ranks % n == 0]
        heads = rng.choice([*fewer, ranks, 2 * ranks])
        tensor.sections.append((heads * tensor.head_size or rng.randint(1, 13), repeat))
    tensor.shape[dim] = sum(size for size, _ in tensor.sections)


def random_tensor(rng, mesh):
    ndim = rng.choice([0, 1, 1, 1, 2, 2, 3, 4])
    longest = rng.choice([3, 60 // max(ndim, 1) ** 2])
    tensor = Tensor([0 if rng.random() < 0.04 else rng.randint(1, longest) for _ in range(ndim)])
    for axis in rng.sample(AXES, len(AXES)):
        kind = rng.random()
        if kind < 0.6 and ndim > 0:
            tensor.splits.append((axis, rng.randrange(ndim)))
        elif kind > 0.8:
            tensor.only[axis] = sorted(set(rng.choices(range(mesh[axis]), k=rng.randint(1, 2))))
    if tensor.splits and rng.random() < 0.4:
        add_sections(rng, tensor, mesh)
    return tensor


def probe(cases):
    """Each case is a mesh, a range of its ranks, and tensors."""
    numbers = []
    for mesh, ranks, tensors in cases:
        # To the library, 0 stands for 1 on the two axes that callers may leave out.
        numbers += [0 if size == 1 and axis in (PP, EP) else size for axis, size in enumerate(mesh)]
        numbers += [ranks.start, len(ranks), len(tensors)]
        numbers += [number for tensor in tensors for number in tensor.numbers()]
    result = subprocess.run(
        [BUILD / "bin" / "mesh_probe"],
        input=" ".join(map(str, numbers)),
        capture_output=True,
        text=True,
        timeout=HANG_SECONDS,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines() if line]


def chunk(indices, parts, index):
    each = math.ceil(len(indices) / parts)
    return indices[index * each : (index + 1) * each]


def deal_sections(tensor, ranks, index):
    """The indices that one rank gets, each with the number of its section."""
    start = 0
    for section, (size, repeat) in enumerate(tensor.sections):
        heads = np.arange(start, start + size).reshape(-1, tensor.head_size or 1)
        if repeat and len(heads) < ranks:
            heads = np.repeat(heads, ranks // len(heads), axis=0)
        yield from ((i, section) for i in chunk(heads, ranks, index).flat)
        start += size


def deal(tensor, mesh, coordinate):
    """A rank's local tensor, and the part of it from each section, leaving out empty parts."""
    if any(coordinate[axis] not in indices for axis, indices in tensor.only.items()):
        return np.zeros(0, int), []
    kept = [[(i, 0) for i in range(size)] for size in tensor.shape]
    for axis, dim in tensor.splits:
        if tensor.sections and axis == tensor.section_axis and mesh[axis] > 1:
            kept[dim] = list(deal_sections(tensor, mesh[axis], coordinate[axis]))
        else:
            kept[dim] = chunk(kept[dim], mesh[axis], coordinate[axis])
    whole = np.arange(math.prod(tensor.shape)).reshape(tensor.shape)

    def select(pairs_by_dim):
        return whole[np.ix_(*([i for i, _ in pairs] for pairs in pairs_by_dim))]

    runs = [[list(run) for _, run in itertools.groupby(pairs, lambda p: p[1])] for pairs in kept]
    return select(kept), [select(part) for part in itertools.product(*runs)]


def cut(array, offset, size):
    return array[tuple(slice(o, o + s) for o, s in zip(offset, size, strict=True))]


def is_on_bytes(part, bits):
    flat = part.ravel()
    edges = np.setxor1d(flat, flat + 1)
    return not (edges * bits % 8).any()


def check_boxes(tensor, dealt, answers):
    whole = np.arange(math.prod(tensor.shape)).reshape(tensor.shape)
    holds = np.zeros((len(dealt), whole.size), bool)
    for rank, (local, _) in enumerate(dealt):
        holds[rank, local.ravel()] = True
    for rank, ((local, parts), answer) in enumerate(zip(dealt, answers, strict=True)):
        assert answer["shape"] == list(local.shape), rank
        assert len(answer["boxes"]) == len(parts), rank
        for box, part in zip(answer["boxes"], parts, strict=True):
            assert box["size"] == box["local_size"] == list(part.shape), rank
            assert np.array_equal(cut(whole, box["offset"], box["size"]), part), rank
            assert np.array_equal(cut(local, box["local_offset"], box["size"]), part), rank
            holders = np.flatnonzero(holds[:, part.ravel()].any(axis=1)).tolist()
            assert box["copy"] == [holders.index(rank), len(holders), holders[0]], rank


def check_twins(tensor, coordinates, answers):
    keys = [
        [at[axis] for axis, _ in tensor.splits]
        + ["on" if at[axis] in indices else at[axis] for axis, indices in tensor.only.items()]
        for at in coordinates
    ]
    assert [answer["twin"] for answer in answers] == [keys.index(key) for key in keys]


def check_skipping(tensor, coordinates, dealt, answers):
    """No holder is skipped, and no rank is tried that is off its index or beyond a dimension."""
    count = len(coordinates)
    holders = [rank for rank, (_, parts) in enumerate(dealt) if parts] + [count]
    for rank, answer in enumerate(answers):
        assert rank <= answer["next"] <= min(h for h in holders if h >= rank), rank
    for tried in {answer["next"] for answer in answers} - {count}:
        at = coordinates[tried]
        assert math.prod(tensor.shape) > 0
        assert all(at[axis] in indices for axis, indices in tensor.only.items()), tried
        for axis, dim in tensor.splits:
            has_sections = tensor.sections and axis == tensor.section_axis
            assert has_sections or at[axis] < tensor.shape[dim], tried


def check_case(mesh, ranks, tensors, answer):
    sizes = [[] for _ in range(math.prod(mesh))]
    for tensor, shown in zip(tensors, answer["tensors"], strict=True):
        coordinates = list(np.ndindex(*tensor.view_of(mesh)))
        dealt = [deal(tensor, tensor.view_of(mesh), coordinate) for coordinate in coordinates]
        check_boxes(tensor, dealt, shown["ranks"])
        check_twins(tensor, coordinates, shown["ranks"])
        check_skipping(tensor, coordinates, dealt, shown["ranks"])
        every_part = [part for _, parts in dealt for part in parts]
        for bits in 4, 6:
            assert shown[str(bits)] == all(is_on_bytes(part, bits) for part in every_part)
        for rank, (_, parts) in enumerate(dealt):
            assert len(parts) <= shown["max_boxes"]
            sizes[rank].append([part.shape for part in parts])
    elements = [sum(math.prod(shape) for shapes in own for shape in shapes) for own in sizes]
    assert answer["bytes"] == [4 * count for count in elements]
    examples = {}
    for rank, size_class in zip(ranks, answer["classes"], strict=True):
        assert examples.setdefault(size_class, sizes[rank]) == sizes[rank], rank


@pytest.mark.parametrize("seed", range(4))
def test_every_rank_holds_what_the_slicer_deals_it(seed):
    rng = random.Random(seed)
    cases = []
    for _ in range(CASES):
        mesh = random_mesh(rng)
        count = math.prod(mesh)
        first = rng.choice([0, rng.randrange(count)])
        ranks = range(first, rng.choice([count, rng.randint(first + 1, count)]))
        cases.append((mesh, ranks, [random_tensor(rng, mesh) for _ in range(rng.randint(1, 3))]))
    for case, answer in zip(cases, probe(cases), strict=True):
        try:
            check_case(*case, answer)
        except AssertionError as error:
            raise AssertionError(f"in the case {case}") from error


def test_a_large_mesh_has_few_size_classes():
    even = Tensor([64, 64], [(TP, 0), (DP, 0), (EP, 0)])
    uneven = Tensor([61, 2], [(DP, 0), (EP, 1)], {PP: [0]})
    alone, together = probe(
        [([2, 8, 2, 4], range(128), tensors) for tensors in ([even], [even, uneven])]
    )
    assert set(alone["classes"]) == {0}
    assert set(together["classes"]) == {0, 1, 2, 3}


def test_axes_nested_in_the_order_of_the_mesh_agree_with_dtensor():
    rng = random.Random(0)
    cases = []
    for _ in range(CASES):
        mesh = random_mesh(rng)
        shape = [rng.randint(1, 30) for _ in range(rng.randint(1, 3))]
        splits = [(axis, rng.randrange(len(shape))) for axis in AXES if rng.random() < 0.7]
        cases.append((mesh, range(1), [Tensor(shape, splits)]))
    for (sizes, _, [tensor]), answer in zip(cases, probe(cases), strict=True):
        mesh = tensor.view_of(sizes)
        dims = dict(tensor.splits)
        placements = [Shard(dims[axis]) if axis in dims else Replicate() for axis in AXES]
        for at, shown in zip(np.ndindex(*mesh), answer["tensors"][0]["ranks"], strict=True):
            shape, offset = _compute_local_shape_and_global_offset(
                tensor.shape, mesh, list(at), placements
            )
            assert shown["shape"] == list(shape), (mesh, tensor, at)
            offsets = [box["offset"] for box in shown["boxes"]]
            assert offsets == ([list(offset)] if math.prod(shape) else []), (mesh, tensor, at)
