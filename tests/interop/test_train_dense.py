"""The dense families that depart from Llama's layer, against transformers in fp32."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from support import data, parity, reference
from support.chat import write_lines
from support.command import assert_verifies, metrics, run, train
from support.families import DENSE
from support.parity import assert_steps_match, assert_weights_match, colotrain, on_ranks
from support.reference import Recipe

RECIPE = Recipe(dropout=None)
SHORT = Recipe(steps=3, dropout=None)
MICRO_BATCHES = {"1": 6, "3": 2, "2x2": 3}


@pytest.fixture(scope="module", params=DENSE)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = parity.save_model(request.param, folder / "model")
    samples = parity.write_tokens(folder / "tokens.bin")
    return request.param, folder, reference.train(model, samples, RECIPE)


@pytest.mark.parametrize("mesh", ["1", on_ranks("3"), on_ranks("2x2")])
def test_twenty_steps(family, mesh):
    name, folder, expected = family
    for path in folder.iterdir():
        Path(path.name).symlink_to(path)
    turn = list(DENSE).index(name) + list(MICRO_BATCHES).index(mesh)
    options = f"--mesh {mesh} --micro-batch {MICRO_BATCHES[mesh]} --zero {turn % 4}"
    steps = colotrain(RECIPE, options, "--recompute" if turn % 3 == 0 else "")
    assert_steps_match(steps, expected.steps)
    assert_weights_match("run", expected)


@pytest.mark.mpi
@pytest.mark.parametrize(("variant", "mesh"), [("phi3-longrope", "2x2"), ("olmo2", "1x4")])
def test_ranks_that_repeat_a_kv_head(variant, mesh):
    """Phi-3 has it in one weight with the queries, and OLMo in a norm over all heads."""
    model = parity.save_model(variant, num_key_value_heads=int(mesh[-1]) // 2)
    expected = reference.train(model, parity.write_tokens(), SHORT)
    assert_steps_match(colotrain(SHORT, f"--mesh {mesh} --micro-batch 3"), expected.steps)
    assert_weights_match("run", expected)
    assert_verifies("run/step-3")


def test_pythia_as_published_with_its_buffers():
    model = parity.save_model("neox-partial")
    expected = reference.train(model, parity.write_tokens(), SHORT)
    weights = load_file(model / "model.safetensors")
    for layer in range(2):
        attention = f"gpt_neox.layers.{layer}.attention"
        weights[f"{attention}.bias"] = torch.ones(1, 1, 21, 21, dtype=torch.bool).tril()
        weights[f"{attention}.masked_bias"] = torch.tensor(-1e9)
        weights[f"{attention}.rotary_emb.inv_freq"] = torch.ones(2)
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    assert_steps_match(colotrain(SHORT), expected.steps)


@pytest.mark.parametrize("variant", ["gemma3", "neox-partial"])
def test_a_new_model_trains_as_transformers_trains_it(variant):
    DENSE[variant].build().config.save_pretrained("config")
    run("distribute config --init --dtype fp32 --mesh 1 -o shards")
    run("merge shards -o model")
    expected = reference.train("model", parity.write_tokens(), SHORT)
    train(parity.job("config"), SHORT.flags(), "--init --no-save")
    assert_steps_match(metrics("run"), expected.steps)


def packed_loss(model, samples):
    """transformers tells the records of a sample apart by their positions too."""
    inputs, targets, positions = map(torch.tensor, zip(*samples, strict=True))
    logits = model(inputs, position_ids=positions, use_cache=False).logits
    return torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), targets.flatten(), ignore_index=data.NO_TARGET
    )


@pytest.mark.parametrize(
    ("variant", "mesh"), [*((name, "1") for name in [*DENSE, "gpt2"]), on_ranks("gemma2", "2x2")]
)
def test_packed_records_with_dropout(variant, mesh, monkeypatch):
    """Some records are longer than the windows, and some shorter."""
    rng = np.random.default_rng(0)
    records = [rng.integers(0, 101, size).tolist() for size in rng.integers(2, 12, 50)]
    write_lines("records.jsonl", [{"input_ids": ids} for ids in records])
    packed = data.load("records.jsonl", seq_len=SHORT.seq_len, vocab=101)
    assert packed.count < len(records) / 2
    samples = [
        (*sample, positions + [0] * (SHORT.seq_len - len(positions)))
        for sample, positions in zip(packed.samples, packed.positions, strict=True)
    ]
    rate = "attn_pdrop" if variant == "gpt2" else "attention_dropout"
    monkeypatch.setattr(reference, "mean_loss", packed_loss)
    expected = reference.train(parity.save_model(variant, **{rate: 0.2}), samples, SHORT)
    options = f"--mesh {mesh} --micro-batch 3 --no-save"
    train(parity.job(data="records.jsonl"), SHORT.flags(), options)
    assert_steps_match(metrics("run"), expected.steps)
