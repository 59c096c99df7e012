"""Tied weights, buffers, wrapper prefixes, --select and --rename."""

import shutil

import pytest
import torch

from support import shards, tensors
from support.command import (
    CHECK_FAILED,
    COULD_NOT,
    WRONG_USAGE,
    assert_mentions,
    assert_verifies,
    listed,
    problems,
    refused,
    report,
    run,
)
from support.edits import editing_json, editing_weights
from support.families import VARIANTS, logits
from support.shards import Mesh
from support.tensors import Tensor

EMBEDDING, HEAD = "transformer.wte.weight", "lm_head.weight"


def renamed(weights, rename):
    return {rename(name): tensor for name, tensor in weights.items()}


@pytest.mark.parametrize("stored", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]], ids=" and ".join)
def test_tied_weights_are_one_parameter_however_they_are_stored(gpt2, stored):
    with editing_weights(gpt2) as weights:
        weights |= dict.fromkeys(stored, weights.pop(EMBEDDING))
    assert_verifies(gpt2)
    run("distribute gpt2 --mesh 2x4 -o out")
    for checkpoint in [gpt2, "out"]:
        summary = report("inspect", checkpoint)
        assert summary["parameters"] == VARIANTS["gpt2"].build().num_parameters()
        ((alias, kept),) = summary["ties"].items()
        assert {alias, kept} == {EMBEDDING, HEAD}
    assert alias not in shards.boxes_of("out", 1)
    assert shards.held("out", 1, kept)[0] == list(range(26, 39))
    run("merge out -o merged")
    with torch.no_grad():
        expected = VARIANTS["gpt2"].build()(torch.tensor([[1, 5, 100, 42, 7]])).logits
    assert torch.equal(logits("merged"), expected)


def test_tied_weights_that_differ_in_one_bit_are_both_kept(gpt2):
    with editing_weights(gpt2) as weights:
        weights[HEAD] = Tensor("F32", weights[EMBEDDING].cells.copy())
        weights[HEAD].cells[57, 13, 0] ^= 1
    assert_mentions(run("distribute gpt2 --mesh 2x4 -o out").stderr, HEAD, "differ")
    shards.assert_ranks_hold("out", weights, Mesh(2, 4), VARIANTS["gpt2"].select)
    assert report("inspect out")["ties"] == {}


@pytest.mark.parametrize("spelling", ["false", 0])
def test_a_tie_that_is_neither_true_nor_false_is_named_and_drops_nothing(gpt2, spelling):
    with editing_weights(gpt2) as weights:
        weights[HEAD] = weights[EMBEDDING]
    with editing_json(gpt2 / "config.json") as config:
        config["tie_word_embeddings"] = spelling
    assert_mentions("\n".join(problems(gpt2)), "tie_word_embeddings", "neither true nor false")
    assert listed("inspect gpt2").keys() == weights.keys()
    refused("merge gpt2 -o out", code=CHECK_FAILED, saying=["tie_word_embeddings"])


def test_an_unknown_family_keeps_and_counts_every_tensor(gpt2):
    parameters = report("inspect gpt2")["parameters"]
    with editing_weights(gpt2) as weights:
        weights[HEAD] = weights[EMBEDDING]
    with editing_json(gpt2 / "config.json") as config:
        config |= {"model_type": "novel", "architectures": ["NovelModel"]}
    assert report("merge gpt2 -o out")["parameters"] == parameters + 101 * 48
    assert tensors.load_folder("out") == weights


def test_verify_names_an_absent_untied_head_in_shards_too(llama):
    with editing_weights(llama) as weights:
        del weights[HEAD]
    config = (llama / "config.json").rename("config.json")
    run("distribute llama --mesh 2 -o out")
    for checkpoint in [llama, "out"]:
        shutil.copy(config, checkpoint)
        assert_mentions("\n".join(problems(checkpoint)), HEAD)


def test_buffers_travel_but_are_not_counted(gpt2):
    parameters = report("inspect gpt2")["parameters"]
    buffers = {
        "transformer.h.0.attn.bias": Tensor.random("BOOL", [1, 1, 21, 21]),
        "transformer.h.0.attn.masked_bias": Tensor.random("F32", []),
    }
    with editing_weights(gpt2) as weights:
        weights |= buffers
    assert report("distribute gpt2 --mesh 2x4 -o out")["parameters"] == parameters
    assert {name for name, t in listed("inspect out").items() if t["buffer"]} == buffers.keys()
    run("merge out -o merged")
    assert tensors.load_folder("merged") == weights


@pytest.mark.parametrize(
    "wrap",
    [
        lambda name: f"module.{name}",
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace(".self_attn.", "._checkpoint_wrapped_module.self_attn."),
    ],
    ids=["ddp", "compile", "both", "recompute"],
)
def test_wrapper_segments_are_dropped(llama, wrap):
    plan, weights = report("plan llama --mesh 2x4"), tensors.load_folder(llama)
    tensors.save(llama / "model.safetensors", renamed(weights, wrap))
    assert report("plan llama --mesh 2x4") == plan
    run("merge llama -o out")
    assert tensors.load_folder("out") == weights


@pytest.mark.parametrize(("name", "prefix"), [("opt", "model."), ("gpt2", "transformer.")])
def test_a_model_saved_without_its_outer_prefix_keeps_its_names_and_rules(tiny_model, name, prefix):
    weights = renamed(tensors.load_folder(tiny_model(name)), lambda key: key.removeprefix(prefix))
    run("merge", tiny_model(name), "-o bare")
    tensors.save("bare/model.safetensors", weights)
    assert_verifies("bare")
    run("distribute bare --mesh 2x4 -o out")
    shards.assert_ranks_hold("out", weights, Mesh(2, 4), VARIANTS[name].select)


def test_module_is_a_wrapper_only_in_front_of_every_name():
    names = {"module.w", "head.module.w", "my_orig_mod.w"}
    tensors.save("in.safetensors", dict.fromkeys(names, Tensor.random("F32", [2])))
    assert listed("inspect in.safetensors").keys() == names


def test_names_that_collide_once_unwrapped_are_refused():
    names = ["a.weight", "_orig_mod.a.weight"]
    tensors.save("in.safetensors", dict.fromkeys(names, Tensor.random("F32", [2])))
    refused("merge in.safetensors -o out", code=CHECK_FAILED, saying=["a.weight"])


def test_select_keeps_what_any_glob_matches(llama):
    run("distribute llama --mesh 2x4 --select *.1.self_attn.* --select lm_head.weight -o out")
    weights = tensors.load_folder(llama)
    chosen = {name: t for name, t in weights.items() if ".1.self_attn." in name or name == HEAD}
    shards.assert_ranks_hold("out", chosen, Mesh(2, 4), VARIANTS["llama"].select)


@pytest.mark.parametrize("option", ["--select", "--keep-dtype"])
def test_a_glob_that_matches_nothing_is_wrong_usage(llama, option):
    line = f"convert llama --dtype fp16 {option} *norm* {option} *.fc9.* -o out"
    refused(line, code=WRONG_USAGE, saying=["*.fc9.*"])


def test_renames_apply_in_turn_to_the_first_occurrence():
    first, second = Tensor.random("F32", [3], 1), Tensor.random("F32", [3], 2)
    tensors.save("in.safetensors", {"a.a.w": first, "drop.z": second})
    run("merge in.safetensors --rename a.=b. --rename b.a=c.a --rename drop.= -o out")
    assert tensors.load_folder("out") == {"c.a.w": first, "z": second}


def test_renamed_tensors_keep_their_split_and_their_tie(gpt2):
    run("distribute gpt2 --mesh 2x4 --rename transformer.=core. -o out")
    weights = renamed(tensors.load_folder(gpt2), lambda name: name.replace("transformer.", "core."))
    shards.assert_ranks_hold("out", weights, Mesh(2, 4), VARIANTS["gpt2"].select)
    assert report("inspect out")["ties"] == {HEAD: "core.wte.weight"}


def test_renames_that_collide_are_wrong_usage(llama):
    refused("merge llama --rename k_proj=v_proj -o out", code=WRONG_USAGE, saying=["v_proj"])


@pytest.mark.parametrize("name", ["__metadata__", ""])
def test_a_tensor_cannot_take_the_name_of_the_metadata_or_none(llama, name):
    line = f"merge llama --rename lm_head.weight={name} -o out"
    refused(line, code=WRONG_USAGE, saying=["lm_head.weight", f'"{name}"'])


def test_a_tie_is_not_merged_under_a_config_that_unties_it(gpt2):
    run("distribute gpt2 --mesh 2 -o sharded")
    with editing_json(gpt2 / "config.json") as config:
        config["tie_word_embeddings"] = False
    refused("merge sharded --base gpt2 -o out", code=COULD_NOT, saying=["tie_word_embeddings"])


def test_a_single_file_keeps_a_stored_head_since_it_has_no_config(gpt2):
    with editing_weights(gpt2) as weights:
        weights[HEAD] = weights[EMBEDDING]
    run("convert gpt2 -o out.safetensors")
    assert tensors.load("out.safetensors") == weights


def test_a_glob_finds_a_tensor_by_its_tied_name(gpt2):
    run(f"convert gpt2 --dtype bf16 --keep-dtype {HEAD} -o out")
    kept = [name for name, tensor in listed("inspect out").items() if tensor["dtype"] == "F32"]
    assert kept == [EMBEDDING]
