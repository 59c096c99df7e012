"""Seeded random checkpoints, meshes, layouts and budgets. A test's id is its seed."""

import random

import pytest

from support import shards, tensors
from support.command import assert_verifies, listed, report, run, snapshot
from support.edits import write_layout
from support.shards import Mesh
from support.tensors import BITS, Tensor

WHOLE_BYTE_DTYPES = [dtype for dtype, bits in BITS.items() if bits >= 8]


def small_tensors(rng):
    def shape():
        ndim = rng.choice([0, 1, 1, 2, 2, 2, 3, 4, 8])
        lengths = [1, 2, 3] if ndim > 4 else [0, *range(1, 14), 31]
        return [rng.choice(lengths) for _ in range(ndim)]

    return {
        f"t{i}": Tensor.random(rng.choice(WHOLE_BYTE_DTYPES), shape(), rng.getrandbits(32))
        for i in range(rng.randint(1, 12))
    }


def large_tensors(rng):
    """Several times the least budget together: tall, wide, and with rows longer than a block."""
    shapes = [
        [rng.randint(1500, 2500), rng.randint(1500, 2500)],
        [rng.randint(2, 5), rng.randint(500_000, 700_000)],
        [rng.randint(200_000, 300_000), rng.randint(2, 7)],
        [rng.randint(2, 9), rng.randint(300, 500), rng.randint(300, 500)],
    ]
    return {
        f"t{i}": Tensor.random(rng.choice(["U8", "BF16", "F32", "I64"]), shape, rng.getrandbits(32))
        for i, shape in enumerate(shapes)
    }


def random_resources(rng):
    return f"--threads {rng.randint(1, 9)} --max-memory {rng.choice([16, 17, 23, 64, 500])}MiB"


def distribute_at_random(rng, source, whole, output):
    """Checks every rank of a random layout, and returns the options that made it."""
    mesh = Mesh(rng.randint(1, 4), rng.randint(1, 3))
    tokens = {name: shards.random_tokens(rng, len(tensor.shape)) for name, tensor in whole.items()}
    options = f"--mesh {mesh} {write_layout(tokens)}"
    run("distribute", source, options, random_resources(rng), "-o", output)
    shards.assert_ranks_hold(
        output, whole, mesh, lambda name, *where: shards.by_tokens(tokens[name], *where)
    )
    return options


def check_journey(rng, whole):
    tensors.save("in.safetensors", whole)
    distribute_at_random(rng, "in.safetensors", whole, "first")
    options = distribute_at_random(rng, "first", whole, "second")
    run("distribute in.safetensors -o direct", options, random_resources(rng))
    assert snapshot("direct") == snapshot("second")
    assert fingerprints("first") == fingerprints("second")
    assert_verifies("second", random_resources(rng))
    assert report("diff first second", random_resources(rng))["same"]
    run("merge second -o merged", random_resources(rng))
    assert tensors.load_folder("merged") == whole


def fingerprints(folder):
    found = listed("inspect", folder)
    return {name: tensor["roles"]["working"]["fingerprint"] for name, tensor in found.items()}


def crcs(whole):
    return {name: f"{tensors.crc32c(tensor.tobytes()):08x}" for name, tensor in whole.items()}


@pytest.mark.parametrize("seed", range(40))
def test_small_tensors(seed):
    rng = random.Random(seed)
    whole = small_tensors(rng)
    check_journey(rng, whole)
    assert fingerprints("first") == crcs(whole)


@pytest.mark.parametrize("seed", range(4))
def test_tensors_larger_than_the_budget(seed):
    rng = random.Random(seed)
    check_journey(rng, large_tensors(rng))


def test_fingerprints_are_crc32c_across_blocks_and_columns():
    whole = {"check": Tensor.from_bytes("U8", [9], b"123456789")}
    whole["w"] = Tensor.random("F16", [1201, 1103])
    expected = crcs(whole)
    assert expected["check"] == "e3069283"  # The published check value of CRC-32C.
    tensors.save("in.safetensors", whole)
    for mesh in ["1x1", "2x1", "1x7", "3x2"]:
        run(f"distribute in.safetensors --mesh {mesh} -o {mesh}", write_layout({"w": ["S0", "S1"]}))
        assert fingerprints(mesh) == expected


@pytest.mark.parametrize("mesh", ["1x4", "2x4", "5x2"])
def test_fingerprints_of_fused_and_repeated_weights(tiny_model, mesh):
    for name in ["gpt2", "phi3"]:
        run("distribute", tiny_model(name), f"--mesh {mesh} -o {name}")
        assert fingerprints(name) == crcs(tensors.load_folder(tiny_model(name)))
