"""Seeded random views against NumPy, over random sources, meshes and memory budgets. A test's id is
its seed."""

import math
import random
from pathlib import Path

import pytest

from support import shards, tensors, views
from support.command import assert_verifies, run
from support.edits import write_layout
from support.shards import Mesh
from support.tensors import Tensor

DTYPES = ["U8", "BF16", "F32", "I64"]
SMALL = [1, 2, 3, 4, 6, 8, 9, 16, 17, 24, 40]


def random_tensors(rng, shapes):
    """Each shape comes with twins, which can be joined and stacked."""
    made = {}
    for shape in shapes:
        dtype = rng.choice(DTYPES)
        for _ in range(rng.randint(1, 3)):
            made[f"t{len(made)}"] = Tensor.random(dtype, shape, rng.getrandbits(32))
    return made


def divisors(number):
    return [d for d in range(1, min(number, 12) + 1) if number % d == 0]


def one_to_many(rng, name, tensor, may_lose):
    """What becomes of one tensor. Without `may_lose`, each element is taken exactly once."""
    shape, ndim = tensor.shape, len(tensor.shape)
    if ndim == 0:
        return [views.reshape(name, tensor, rng.choice([[], [1], [1, 1]]))]
    dim = rng.randrange(ndim)
    length = shape[dim]
    step = rng.choice(divisors(length))
    cuts = sorted({0, length, *(rng.randint(0, length) for _ in range(2))})
    options = [
        lambda: [views.keep(name, tensor)],
        lambda: [views.permute(name, tensor, rng.sample(range(ndim), ndim))],
        lambda: [views.permute(name, tensor, list(range(ndim))[::-1])],
        lambda: [views.reshape(name, tensor, [step, math.prod(shape) // step])],
        lambda: [
            views.narrow(name, tensor, dim, *ends) for ends in zip(cuts, cuts[1:], strict=False)
        ],
        lambda: [views.every(name, tensor, dim, start, step) for start in range(step)],
    ]
    if length <= 6:
        options.append(lambda: [views.pick(name, tensor, dim, i) for i in range(length)])
    if shape[0] % 2 == 0:
        options.append(
            lambda: [views.interleave(name, tensor, rng.choice(divisors(shape[0] // 2)))]
        )
    made = rng.choice(options)()
    if may_lose:
        made = rng.sample(made, rng.randint(1, len(made)))
        made += rng.choice(options)()[: rng.randint(0, 1)]
    return made


def random_view(rng, source, may_lose):
    left, made = list(source.items()), []
    rng.shuffle(left)
    while left:
        name, tensor = left.pop()
        twins = [pair for pair in left if repr(pair[1]) == repr(tensor)]
        if twins and 0 < len(tensor.shape) < 6 and rng.random() < 0.5:
            left = [pair for pair in left if repr(pair[1]) != repr(tensor)]
            parts = [(name, tensor), *twins, *twins[: may_lose * rng.randint(0, 1)]]
            is_stack = rng.random() < 0.5
            dim = rng.randrange(len(tensor.shape) + is_stack)
            made.append((views.stack if is_stack else views.join)(parts, dim))
        else:
            made += one_to_many(rng, name, tensor, may_lose)
    return {f"v{i}": each for i, each in enumerate(made)}


def random_layout(rng, whole):
    tokens = {name: shards.random_tokens(rng, len(tensor.shape)) for name, tensor in whole.items()}
    return Mesh(rng.randint(1, 4), rng.randint(1, 3)), tokens, write_layout(tokens)


def random_source(rng, whole):
    tensors.save("in.safetensors", whole)
    form = rng.choice(["plain", "sharded", "compressed"])
    if form == "plain":
        return "in.safetensors"
    mesh, _, layout = random_layout(rng, whole)
    compress = "--compress" if form == "compressed" else ""
    run(f"distribute in.safetensors --mesh {mesh} {layout} {compress} -o in")
    return "in"


def probe(source, stacked, rest="1 storage 2 1000000 out", code=0, drops=False):
    return run(source, views.write(stacked, drops), rest, program=views.PROBE, code=code)


def check_views(rng, whole, budgets):
    source, may_lose, stacked = random_source(rng, whole), rng.random() < 0.4, []
    expected = whole
    for _ in range(rng.randint(1, 3)):
        stacked.append(random_view(rng, expected, may_lose))
        expected = views.values(stacked[-1])
    mesh, tokens, layout = random_layout(rng, expected)
    resources = f"{rng.randint(1, 4)} {rng.choice(budgets)}"
    back = "" if may_lose else "back"
    probe(
        source,
        stacked,
        f"{mesh} {layout.removeprefix('--layout ')} {resources} out {back}",
        drops=may_lose,
    )
    shards.assert_ranks_hold(
        "out", expected, mesh, lambda name, *where: shards.by_tokens(tokens[name], *where)
    )
    assert_verifies("out")
    if back:
        assert tensors.load_folder("back") == whole


@pytest.mark.parametrize("seed", range(120))
def test_small_tensors_in_tiles_of_a_few_elements(seed):
    rng = random.Random(seed)
    shapes = [rng.choices(SMALL, k=rng.choice([0, 1, 2, 2, 2, 3])) for _ in range(2)]
    shapes.append(rng.choices([1, 2, 3, 4], k=rng.randint(4, 5)))
    check_views(rng, random_tensors(rng, shapes), [1, 1000, 7000, 50_000, 2**27])


@pytest.mark.parametrize("seed", range(12))
def test_tensors_larger_than_the_budget_and_with_long_rows(seed):
    rng = random.Random(seed)
    shapes = [[rng.randint(40, 90) * 2, rng.randint(4200, 5000)], [6, rng.randint(100, 300), 256]]
    check_views(rng, random_tensors(rng, shapes), [300_000, 2**20, 2**22, 2**27])


@pytest.mark.parametrize(("dtype", "columns"), [("F4", 6), ("F6_E2M3", 12)])
def test_values_smaller_than_a_byte_move_in_whole_bytes(dtype, columns):
    w = Tensor.random(dtype, [8, columns])
    tensors.save("in.safetensors", {"w": w})
    view = {"v": views.interleave("w", w, 2)}
    probe("in.safetensors", [view], "1 storage 2 1 out back")
    shards.assert_ranks_hold("out", views.values(view), Mesh(1, 1))
    assert tensors.load_folder("back") == {"w": w}
    refusal = probe("in.safetensors", [{"v": views.permute("w", w, [1, 0])}], code=1)
    assert "does not fit" in refusal.stderr


W = Tensor.random("F32", [300, 4100])
WAYS_TO_READ = {
    "once": {"v": views.interleave("w", W, 3)},
    "transposed": {"v": views.permute("w", W, [1, 0])},
    "twice": {"a": views.keep("w", W), "b": views.keep("w", W)},
    "overlapping": {"a": views.narrow("w", W, 0, 0, 200), "b": views.narrow("w", W, 0, 100, 300)},
}


def flip_a_bit(path):
    data = bytearray(Path(path).read_bytes())
    data[data.index(W.cells[150, :8].tobytes())] ^= 1
    Path(path).write_bytes(data)


@pytest.mark.parametrize("way", WAYS_TO_READ)
@pytest.mark.parametrize(
    ("command", "damaged", "finding"),
    [
        ("distribute --mesh 1", "in/rank-00000-part-1.safetensors", "checksum"),
        (
            "distribute --mesh 2 --layout layout.json",
            "in/rank-00001-part-1.safetensors",
            "replicas",
        ),
        pytest.param("convert --format hdf5", "in", "fingerprint", marks=pytest.mark.hdf5),
    ],
)
def test_the_source_is_checked_however_a_view_reads_it(way, command, damaged, finding):
    tensors.save("in.safetensors", {"w": W})
    write_layout({"w": ["R", "R"]})
    run(command, "in.safetensors -o in")
    probe("in", [WAYS_TO_READ[way]], "1 storage 2 4000000 sound", drops=True)
    flip_a_bit(damaged)
    assert finding in probe("in", [WAYS_TO_READ[way]], code=1, drops=True).stderr
    assert not Path("out").exists()


A, B = Tensor.random("F32", [4, 6]), Tensor.random("BF16", [4, 6])


def with_links(made, links):
    return views.Made(made.tensor, links)


HALVES = views.join([("a", A), ("a", A)], 0)
BAD_VIEWS = {
    "what becomes of b": {"v": views.keep("a", A)},
    "the rest of a": {"v": views.narrow("a", A, 1, 0, 5), "w": views.keep("b", B)},
    "other dtypes": {"v": views.join([("a", A), ("b", A)], 0)},
    "leave a gap": {"v": with_links(HALVES, HALVES.links[:1]), "w": views.keep("b", B)},
    "overlap": {"v": with_links(HALVES, HALVES.links[:1] * 2), "w": views.keep("b", B)},
    "does not fit": {"v": views.keep("a", Tensor.random("F32", [5, 6]))},
}


@pytest.mark.parametrize("finding", BAD_VIEWS)
def test_a_view_that_would_lose_or_invent_values_is_refused(finding):
    tensors.save("in.safetensors", {"a": A, "b": B})
    assert finding in probe("in.safetensors", [BAD_VIEWS[finding]], code=1).stderr
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("made", "finding"), [(views.narrow("a", A, 0, 0, 3), "leave a gap"), (HALVES, "overlap")]
)
def test_a_view_that_trims_or_repeats_has_no_inverse(made, finding):
    tensors.save("in.safetensors", {"a": A})
    refusal = probe(
        "in.safetensors", [{"v": made}], "1 storage 1 1000000 out back", code=1, drops=True
    )
    assert f"the parts of a {finding}" in refusal.stderr
