"""The roles that coloshard finds in a source, as PyTorch tensors."""

import tempfile
import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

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


def converted_settings(*source):
    """What `--format dcp` writes: the first group's settings, each one's decay, and the notes."""
    notes = run("convert", *source, "--format dcp --overwrite -o settings").stderr
    with warnings.catch_warnings(action="ignore"):  # that there is no process group
        dcp_to_torch_save("settings", "settings.pt")
    groups = torch.load("settings.pt")["optimizer"]["param_groups"]
    settings = {key: groups[0][key] for key in ["initial_lr", "lr", "betas", "eps"]}
    return settings, [group["weight_decay"] for group in groups], notes


def assert_settings_travel(recipe, *source, decays):
    settings, written, notes = converted_settings(*source)
    wanted = {"initial_lr": recipe.lr, "lr": recipe.lr, "betas": recipe.betas, "eps": recipe.eps}
    assert (settings, written) == (wanted, decays)
    assert "assuming" not in notes
