"""The roles that coloshard finds in a source, as PyTorch tensors."""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

from support.command import run


def converted_roles(*source):
    """What `convert` writes, under ROLE/NAME, and its notes."""
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        out = Path(scratch, "out")
        notes = run("convert", *source, "-o", out).stderr
        return {
            f"{'working' if path.parent == out else path.parent.name}/{name}": tensor
            for path in out.rglob("*.safetensors")
            for name, tensor in load_file(path).items()
        }, notes


def assert_same_tensors(got, wanted):
    assert got.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert got[name].dtype == tensor.dtype, name
        assert torch.equal(got[name], tensor), name
