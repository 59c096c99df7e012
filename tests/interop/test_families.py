"""Every family with rules, against models that transformers itself builds and saves."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import shards, tensors
from support.command import (
    WRONG_USAGE,
    assert_mentions,
    assert_verifies,
    listed,
    problems,
    refused,
    report,
    run,
    snapshot,
)
from support.edits import editing_weights
from support.families import VARIANTS, logits
from support.shards import Mesh

every_variant = pytest.mark.parametrize("name", VARIANTS)


@every_variant
@pytest.mark.parametrize("mesh", [Mesh(2, 4), Mesh(3, 1), Mesh(1, 3), Mesh(5, 2)], ids=str)
def test_each_rank_holds_its_slices_or_the_heads_forbid_the_mesh(tiny_model, name, mesh):
    source, variant = tiny_model(name), VARIANTS[name]
    command = ("distribute", source, f"--mesh {mesh} -o out")
    if not variant.allows(mesh.tp):
        refused(*command, code=WRONG_USAGE, saying=["head", "--layout storage"])
        return
    run(*command)
    shards.assert_ranks_hold("out", tensors.load_folder(source), mesh, variant.select)
    assert_verifies("out")
    planned = report("plan", source, f"--mesh {mesh}")["bytes_per_rank"]
    assert planned == [shards.data_bytes("out", rank) for rank in range(mesh.size)]


@every_variant
def test_resharding_gives_the_bytes_of_a_direct_run_and_merges_back(tiny_model, name):
    source = tiny_model(name)
    target = "3x2" if VARIANTS[name].allows(2) else "3x3"
    run("distribute", source, "--mesh 2x12 -o first")
    run(f"reshard first --mesh {target} -o second")
    run("distribute", source, f"--mesh {target} -o direct")
    assert snapshot("second") == snapshot("direct")
    run("merge second -o merged")
    assert tensors.load_folder("merged") == tensors.load_folder(source)
    assert torch.equal(logits("merged"), logits(source))


@every_variant
def test_a_config_alone_gives_the_model_that_transformers_builds(tiny_model, name):
    source = tiny_model(name)
    shutil.copy(source / "config.json", ".")
    from_config = report("plan config.json --mesh 2x12")
    from_weights = report("plan", source, "--mesh 2x12")
    assert from_config["parameters"] == VARIANTS[name].build().num_parameters()
    assert from_config["family"]
    for field in ["parameters", "family", "bytes_per_rank", "tensors"]:
        assert from_config[field] == from_weights[field]
    shapes = {tensor["name"]: tensor["shape"] for tensor in from_config["tensors"]}
    assert shapes == {key: tensor.shape for key, tensor in tensors.load_folder(source).items()}


@every_variant
def test_verify_names_every_absent_parameter(tiny_model, name):
    source = shutil.copytree(tiny_model(name), Path("model"))
    assert_verifies(source)
    with editing_weights(source) as weights:
        names = sorted(weights)
        absent = [names[0], names[len(names) // 2], names[-1]]
        for key in absent:
            del weights[key]
    assert_mentions("\n".join(problems(source)), *absent)


@every_variant
def test_a_written_layout_reproduces_the_rules(tiny_model, name):
    source, mesh = tiny_model(name), Mesh(2, 12)
    run("plan", source, f"--mesh {mesh} --write-layout layout.json")
    shutil.copy(source / "model.safetensors", "no-config.safetensors")
    run(f"distribute no-config.safetensors --mesh {mesh} --layout layout.json -o out")
    shards.assert_ranks_hold("out", tensors.load_folder(source), mesh, VARIANTS[name].select)


def write_one_weight(name, rows, **config):
    """Row i holds i. Selecting it from the two tensors makes an excerpt, which may be split."""
    Path("model").mkdir()
    weight = torch.arange(float(rows))[:, None].repeat(1, config["hidden_size"])
    save_file({name: weight, "other": torch.ones(1)}, "model/model.safetensors")
    Path("model/config.json").write_text(json.dumps(config))


def rows_held(folder, rank, name):
    parts = sorted(Path(folder).glob(f"rank-{rank:05}-part-*"))
    return torch.cat([load_file(part)[name][:, 0] for part in parts]).tolist()


def test_two_kv_heads_are_repeated_on_the_ranks_that_use_them():
    name = "model.layers.0.self_attn.k_proj.weight"
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
    write_one_weight(name, 8, model_type="llama", hidden_size=32, **heads)
    run("distribute model --mesh 1x4 -o out --select", name)
    rows = [rows_held("out", rank, name) for rank in range(4)]
    assert rows == [[0, 1, 2, 3], [0, 1, 2, 3], [4, 5, 6, 7], [4, 5, 6, 7]]


def test_fused_qkv_splits_by_block_or_by_head_as_it_is_stored(tiny_model):
    run("distribute", tiny_model("phi3-mha"), "--mesh 1x2 -o blocks")
    run("distribute", tiny_model("neox"), "--mesh 1x2 -o heads")
    blocks = shards.held("blocks", 0, "model.layers.0.self_attn.qkv_proj.weight")
    heads = shards.held("heads", 0, "gpt_neox.layers.0.attention.query_key_value.weight")
    assert blocks[0] == [*range(24), *range(48, 72), *range(96, 120)]
    assert heads[0] == list(range(72))


@pytest.mark.parametrize(
    ("model_type", "name", "rows"),
    [
        ("phi3", "self_attn.qkv_proj", [*range(4), *range(8, 12), *range(16, 20)]),
        ("bloom", "self_attention.query_key_value", list(range(12))),
    ],
)
def test_four_fused_heads_of_size_two(model_type, name, rows):
    name = {"phi3": "model.layers", "bloom": "transformer.h"}[model_type] + f".0.{name}.weight"
    write_one_weight(name, 24, model_type=model_type, hidden_size=8, num_attention_heads=4)
    run("distribute model --mesh 1x2 -o out --select", name)
    assert rows_held("out", 0, name) == rows


def test_a_refused_tp_lists_the_meshes_that_work(llama):
    error = refused("plan llama --mesh 1x8", code=WRONG_USAGE).stderr
    assert_mentions(error, "2x4|dp=2,tp=4", "4x2|dp=4,tp=2", "--layout storage")


def test_storage_layout_ignores_the_heads(llama):
    run("distribute llama --mesh 2x5 --layout storage -o out")
    shards.assert_ranks_hold("out", tensors.load_folder(llama), Mesh(2, 5))


def test_plan_spells_out_the_splits(llama):
    splits = {name: tensor["split"] for name, tensor in listed("plan llama --mesh 2x2").items()}
    assert splits["model.layers.0.self_attn.q_proj.weight"] == ["S10", "R"]
    assert splits["model.layers.0.self_attn.o_proj.weight"] == ["S0", "S1"]
    assert splits["model.norm.weight"] == ["S0"]
