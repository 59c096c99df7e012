"""What --dry-run says of each tensor, and `inspect` of the dialect."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import coloshard
from support.command import assert_mentions, report, run
from support.tiny import tiny_model

EXPERTS = "model.layers.1.block_sparse_moe.experts"
STACK = "model.layers.1.mlp.experts.gate_up_proj"
TORCHTITAN = {
    **{"model.": "", "embed_tokens": "tok_embeddings", "lm_head": "output"},
    **{"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"},
    **{f"self_attn.{x}_proj": f"attention.w{x}" for x in "qkvo"},
    **{f"mlp.{x}_proj": f"feed_forward.w{n}" for n, x in enumerate(["gate", "down", "up"], 1)},
}


def fates(*args):
    """The tensors that would be written by name, and the reasons for those that are left out."""
    tensors = report(*args, "-o out --dry-run")["tensors"]
    left_out = {tensor["stored"][0]: tensor["how"] for tensor in tensors if not tensor["name"]}
    return {tensor["name"]: tensor for tensor in tensors if tensor["name"]}, left_out


@pytest.fixture
def mixtral():
    tiny_model("mixtral").save_pretrained("mixtral")


def test_it_names_the_parts_of_what_is_joined_and_split(mixtral):
    written, left_out = fates("convert mixtral --format dcp")
    assert written[STACK]["how"] == "joined"
    assert written[STACK]["stored"] == [
        f"{EXPERTS}.{e}.w{n}.weight" for e in range(6) for n in "13"
    ]
    assert written["model.layers.1.mlp.gate.weight"]["how"] == "renamed"
    assert written["lm_head.weight"]["how"] == "copied"
    assert not left_out

    run("convert mixtral --format dcp -o stacked")
    written, _ = fates("merge stacked")
    part = written[f"{EXPERTS}.4.w3.weight"]
    assert (part["stored"], part["how"]) == ([STACK], "split")
    run("merge stacked -o out")
    shapes = {name: list(t.shape) for name, t in load_file("out/model.safetensors").items()}
    assert {name: tensor["shape"] for name, tensor in written.items()} == shapes


def test_the_text_has_a_line_for_each_kind_of_tensor(mixtral):
    run("convert mixtral --format dcp -o stacked")
    lines = run("merge stacked --dtype bf16 -o out --dry-run").stdout.splitlines()
    at = next(i for i, line in enumerate(lines) if "experts.*.w3" in line)
    assert " ".join(lines[at].split()) == (
        "24 model.layers.*.block_sparse_moe.experts.*.w3.weight split; F32 to BF16"
    )
    assert lines[at + 1].strip() == "from model.layers.*.mlp.experts.gate_up_proj"
    assert len(lines) < 25
    assert len(run("merge stacked -o out --dry-run --quiet").stdout.splitlines()) == 2


def test_it_shows_a_cast_from_the_masters_and_a_tie():
    tiny_model("llama", tie_word_embeddings=True).save_pretrained("llama")
    run("distribute llama --mesh 2x2 --dtype bf16 --master -o shards")
    written, left_out = fates("merge shards --dtype fp16")
    assert written["model.norm.weight"]["roles"] == {
        "working": {"dtype": "F16", "stored_role": "master", "stored_dtype": "F32"}
    }
    assert_mentions(left_out.pop("lm_head.weight"), "tied to model.embed_tokens.weight")
    assert not left_out


def test_it_says_why_a_tensor_is_left_out():
    weight = torch.ones(4, 4).to(torch.float8_e4m3fn)
    tensors = {"a.weight": weight, "a.weight_scale": torch.ones(1), "b": torch.ones(0)}
    save_file(tensors | {"c": torch.ones(2)}, "in.safetensors")
    written, left_out = fates("convert in.safetensors --dtype bf16 --select [ab]*")
    assert {name: t["how"] for name, t in written.items()} == {
        "a.weight": "dequantized",
        "b": "copied",
    }
    assert left_out.keys() == {"a.weight_scale", "c"}
    assert_mentions(left_out["a.weight_scale"], "scale")
    assert_mentions(left_out["c"], "not selected")


def in_torchtitan(name):
    for own, theirs in TORCHTITAN.items():
        name = name.replace(own, theirs)
    return name


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_dialect_is_named_and_followed_to_its_stored_tensors():
    tiny_model("llama").save_pretrained("llama")
    assert report("inspect llama")["dialect"] == "transformers"
    assert (
        report("inspect", shutil.copy("llama/model.safetensors", "a.safetensors"))["dialect"]
        is None
    )

    Path("titan").mkdir()
    shutil.copy("llama/config.json", "titan")
    weights = load_file("llama/model.safetensors")
    dcp.save({in_torchtitan(name): t for name, t in weights.items()}, checkpoint_id="titan")
    assert report("inspect titan")["dialect"] == coloshard.open("titan").dialect == "torchtitan"
    assert "dialect     torchtitan" in run("inspect titan").stdout
    written, _ = fates("merge titan")
    query = written["model.layers.2.self_attn.q_proj.weight"]
    assert (query["stored"], query["how"]) == (["layers.2.attention.wq.weight"], "reordered")
    assert written["model.layers.2.self_attn.v_proj.weight"]["how"] == "renamed"
