"""Runs colotrain and the reference trainer on the same work, and compares them.

samples = write_tokens()
expected = reference.train(save_model("llama"), samples, Recipe())
assert_steps_match(colotrain(Recipe(), "--mesh 2x2"), expected.steps)
assert_weights_match("run", expected)
"""

import itertools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from support import data, reference
from support.command import metrics, run, train
from support.families import DENSE, VARIANTS, Variant
from support.reference import Recipe

# Relative, on each step's loss and gradient norm, and on how far each tensor moves in a run.
TOLERANCES = {
    "fp32": {"loss": 1e-4, "grad_norm": 1e-4, "weights": 5e-3},
    "fp16": {"loss": 1e-3, "grad_norm": 3e-3, "weights": 0.15},
    "bf16": {"loss": 5e-3, "grad_norm": 2e-2, "weights": 0.5},
    # Rounding moves some values across ReLU's corner, and in a tiny model each of them shows.
    "fp16 with ReLU": {"loss": 1e-3, "grad_norm": 6e-2, "weights": 0.15},
    "bf16 with ReLU": {"loss": 5e-3, "grad_norm": 0.15, "weights": 0.5},
}


def save_model(variant, folder="model", **settings):
    """Saves one of `families.VARIANTS` or `DENSE`, with norms that scale by about 1. Attention is
    then far from uniform, so that positions, windows and scales show in the loss."""
    base = (VARIANTS | DENSE)[variant]
    model = Variant(base.model_type, base.settings | settings).build()
    for module in model.modules():
        kind = type(module).__name__  # Gemma's norms add the 1 themselves.
        if "Norm" in kind and "Gemma" not in kind and module.weight is not None:
            module.weight.data += 1
    model.save_pretrained(folder)
    return Path(folder)


def write_tokens(path="tokens.bin", count=120, seq_len=Recipe.seq_len, vocab=101, seed=0):
    """Writes `count` samples and returns them. Low ids, the padding id among them, are common."""
    odds = 1 / np.sqrt(np.arange(1, vocab + 1))
    ids = np.random.default_rng(seed).choice(vocab, count * seq_len + 1, p=odds / odds.sum())
    ids.astype("<u2").tofile(path)
    return data.windows(ids, seq_len)


def reference_clear_of_corners(model, tokens, recipe):
    """Writes tokens on which no input of a ReLU is within rounding of zero, and trains on them.
    Two correct trainers can put such an input on different sides, and part ways from there."""

    def watch(module, inputs):
        if isinstance(module, torch.nn.ReLU):
            margins.append(inputs[0].abs().min().item())

    for seed in itertools.count():
        margins = []
        with torch.nn.modules.module.register_module_forward_pre_hook(watch):
            expected = reference.train(model, write_tokens(tokens, seed=seed), recipe)
        if min(margins, default=1) > 1e-6:
            return expected
        assert seed < 20, "every seed meets a corner"


def job(model="model", data="tokens.bin", out="run"):
    """colotrain's arguments for fp32 on the CPU. Later arguments override these."""
    return f"--model {model} --data {data} --out {out} --device cpu --precision fp32"


def colotrain(recipe, *args, out="run", **options):
    """Trains `model` on `tokens.bin` into a fresh `out`, and returns the metrics."""
    shutil.rmtree(out, ignore_errors=True)
    train(job(out=out), recipe.flags(), *args, **options)
    return metrics(out)


def on_ranks(*values, **options):
    """A parameter set that needs MPI."""
    return pytest.param(*values, marks=pytest.mark.mpi, **options)


def deviation(steps, expected, field):
    """The largest relative difference, or NaN. A skipped step has no gradient norm."""
    pairs = [
        (got[field], wanted[field])
        for got, wanted in zip(steps, expected, strict=True)
        if field == "loss" or not got.get("skipped")
    ]
    got, wanted = np.array(pairs, dtype=float).T
    return np.abs(got / wanted - 1).max()


def assert_steps_match(steps, expected, precision="fp32"):
    assert [step["step"] for step in steps] == [step["step"] for step in expected]
    assert [step["lr"] for step in steps] == pytest.approx([s["lr"] for s in expected], rel=1e-6)
    for field in ["loss", "grad_norm"]:
        assert deviation(steps, expected, field) <= TOLERANCES[precision][field], field


def assert_tells_apart(steps, mistaken):
    """`mistaken` comes from a reference with one thing wrong, which has to show clearly."""
    worst = max(deviation(steps, mistaken, field) for field in ["loss", "grad_norm"])
    assert worst > 3 * TOLERANCES["fp32"]["loss"]


def merged_weights(source):
    """The masters of a run or a step, as `coloshard merge` exports them."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        run(f"merge {source} --dtype fp32 -o {folder}/merged")
        return load_file(f"{folder}/merged/model.safetensors")


def weight_errors(source, expected):
    """Each tensor's distance from the reference, over the distance that the reference moved it.

    Some gradients, such as a key bias's, are zero but for rounding, which Adam magnifies into
    whole steps. Those elements are left out. A zero means an unused row, except in a bias, where it
    is such rounding that came out even.
    """
    weights, errors = merged_weights(source), {}
    if "embed_out.weight" in weights:  # GPT-NeoX's head has another name in memory.
        weights["lm_head.weight"] = weights.pop("embed_out.weight")
    assert weights.keys() == expected.weights.keys()
    for name, wanted in expected.weights.items():
        squares = expected.exp_avg_sq[name]
        is_noisy_bias = name.endswith("bias") and ((squares > 0) & (squares <= 1e-15)).any()
        counted = squares > 1e-15 if is_noisy_bias else (squares == 0) | (squares > 1e-15)
        moved = torch.linalg.norm((wanted - expected.initial[name])[counted])
        errors[name] = (
            torch.linalg.norm((weights[name] - wanted)[counted]) / (moved + 1e-9)
        ).item()
    return errors


def assert_weights_match(source, expected, precision="fp32"):
    for name, error in weight_errors(source, expected).items():
        # Even under RoPE, most of a key bias's gradient cancels, and 16 bits lose what is left.
        if precision == "fp32" or not name.endswith("k_proj.bias"):
            assert error <= TOLERANCES[precision]["weights"], name
