"""Tiny models of every family, as transformers makes, saves and loads them."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForQuestionAnswering

from support.command import (
    CHECK_FAILED,
    COULD_NOT,
    assert_verifies,
    listed,
    refused,
    report,
    run,
)
from support.tiny import FAMILIES, NAMED, auto_class, build, tiny_config, tiny_model

# Each has a tensor that starts from values that we cannot make.
WITHOUT_INIT = {"kimi_linear": "A_log", "olmo_hybrid": "A_log", "hy_v4": "_base"}


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


def rewrite(folder, tensors):
    save_file(tensors, f"{folder}/model.safetensors", metadata={"format": "pt"})


def load(model_type, folder):
    model, loading = auto_class(model_type).from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()), loading
    return model


def assert_has_rules(folder):
    """It is the model of its config, and no tensor is without a rule."""
    assert_verifies(folder)
    assert "do not know" not in run("plan", folder, "--mesh dp=1,tp=2").stderr


@pytest.mark.parametrize("model_type", FAMILIES)
def test_both_forms_are_the_model_until_a_tensor_is_lost(model_type):
    model = tiny_model(model_type)
    model.save_pretrained("saved")
    model.save_pretrained("memory", save_original_format=False)
    for folder in "saved", "memory":
        assert_has_rules(folder)
        summary = report("inspect", folder)
        assert (summary["family"], summary["parameters"]) == (model_type, model.num_parameters())
        assert len(summary["ties"]) == len(model.all_tied_weights_keys)
        tensors = weights(folder)
        lost = max((name for name in tensors if ".1." in name), key=lambda it: tensors[it].numel())
        del tensors[lost]
        rewrite(folder, tensors)
        refused("merge", folder, "-o out", code=CHECK_FAILED, saying=[lost, "missing"])


def transposed(tensors):
    return {n: it.mT.contiguous() if ".experts." in n else it for n, it in tensors.items()}


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): it for name, it in tensors.items()}


def as_hy_v4_is_published(tensors):
    for old, new in [
        *[("hc_pre.", ""), ("_layer.hc_", "_layer.hc_pre.hc_")],
        *[("mlp.linear_gate", "mlp.gate_proj"), ("experts.linear_gate", "experts.gate_proj")],
    ]:
        tensors = renamed(old, new)(tensors)
    return tensors


@pytest.mark.parametrize(
    ("model_type", "change", "settings"),
    [
        ("gemma3", renamed("vision_tower.", "vision_tower.vision_model."), {}),
        ("qwen3_5_text", renamed("model.", "model.language_model."), {}),
        ("gemma3n_text", renamed("model.", "model.language_model."), {}),
        ("hy_v4", as_hy_v4_is_published, {}),
        ("qwen3_vl_moe", transposed, {}),
        ("qwen3_vl_moe", transposed, {"moe_intermediate_size": 24}),  # gate_up_proj is square
    ],
)
def test_a_form_that_only_published_checkpoints_have(model_type, change, settings):
    tiny_model(model_type, **settings).save_pretrained("model")
    before = listed("plan model --mesh 1x2")
    rewrite("model", change(weights("model")))
    load(model_type, "model")
    assert_has_rules("model")
    after = listed("plan model --mesh 1x2")
    assert after.keys() == weights("model").keys()
    for name in (name for name in before if ".experts." in name and change is transposed):
        assert after[name]["split"][1:] == before[name]["split"][:0:-1]


def test_kimi_k2_is_deepseek_v3_under_another_name():
    tiny_model("deepseek_v3").save_pretrained("model")
    expected = listed("plan model --mesh 2x2")
    config = json.loads(Path("model/config.json").read_text())
    config |= {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration.Config"}}
    Path("model/config.json").write_text(json.dumps(config))
    assert listed("plan model --mesh 2x2") == expected
    assert listed("plan model/config.json --mesh 2x2").keys() == expected.keys()


def test_custom_code_with_other_layers_has_no_rules():
    """OLMo's first release has the model_type that transformers now gives another model."""
    tiny_model("olmo").save_pretrained("model")
    rewrite("model", renamed("model.layers.", "model.transformer.blocks.")(weights("model")))
    refused("merge model -o out", code=CHECK_FAILED, saying=["missing"])
    config = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(json.dumps(config | {"auto_map": {}}))
    assert report("inspect model")["family"] is None
    run("merge model -o out")


def test_custom_code_that_shares_only_some_names_has_no_rules():
    """The first GLM has the norms of transformers' `glm`, and nothing else."""
    tiny_model("glm").save_pretrained("model")
    config = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(json.dumps(config | {"auto_map": {}}))
    tensors = weights("model")
    rewrite("model", {name: it for name, it in tensors.items() if ".o_proj." not in name})
    refused("merge model -o out", code=CHECK_FAILED, saying=["o_proj", "missing"])
    rewrite("model", renamed("self_attn.o_proj", "attention.dense")(tensors))
    assert report("inspect model")["family"] is None
    run("merge model -o out")


def test_experts_that_a_quantizer_has_rearranged_still_travel():
    """MLX stacks each projection, under a name of its own."""
    tiny_model("qwen3_moe").save_pretrained("model")
    tensors = {name: it for name, it in weights("model").items() if ".experts." not in name}
    for layer, projection in itertools.product(range(4), ["gate", "up", "down"]):
        module = f"model.layers.{layer}.mlp.switch_mlp.{projection}_proj"
        tensors[f"{module}.weight"] = torch.ones(6, 20, 6, dtype=torch.int32)
        tensors[f"{module}.scales"] = torch.ones(6, 20, 1)
    rewrite("model", tensors)
    refused("merge model -o out", code=CHECK_FAILED, saying=["missing"])
    config = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(json.dumps(config | {"quantization": {"bits": 4}}))
    run("merge model -o out")
    run("diff model out")


@pytest.mark.parametrize("model_type", ["qwen3_next", "smollm3"])
def test_a_model_that_answers_questions_has_its_own_prefix(model_type):
    AutoModelForQuestionAnswering.from_config(tiny_config(model_type)).save_pretrained("model")
    assert_verifies("model")
    run("merge model -o out")
    _, loading = AutoModelForQuestionAnswering.from_pretrained("out", output_loading_info=True)
    assert not any(loading.values()), loading


def test_a_tower_is_checked_too():
    tiny_model("qwen3_vl").save_pretrained("model")
    shutil.copytree("model", "deeper")
    tensors = weights("model")
    extra = "model.visual.blocks.2.norm1.weight"
    rewrite("deeper", tensors | {extra: torch.ones(24)})
    refused("merge deeper -o out", code=CHECK_FAILED, saying=[extra, "no place"])
    rewrite("model", {name: it for name, it in tensors.items() if ".visual." not in name})
    refused("merge model -o out", code=CHECK_FAILED, saying=["model.visual.", "missing"])


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "llama4", "gemma3"])
def test_a_tie_that_training_broke_is_undone_where_transformers_reads_it(model_type):
    model = tiny_model(model_type, tie_word_embeddings=False)
    model.save_pretrained("model")
    tiny_config(model_type, tie_word_embeddings=True).save_pretrained("model")
    run("merge model -o out")
    assert not load(model_type, "out").all_tied_weights_keys


def pooled(tensors):
    """The values of tensors that differ only in their numbers, together."""
    pools = {}
    for name, tensor in tensors.items():
        key = ".".join(segment for segment in name.split(".") if not segment.isdigit())
        pools.setdefault(key, []).append(tensor.flatten().double())
    return {key: torch.cat(pool) for key, pool in pools.items()}


@pytest.mark.parametrize("model_type", sorted({*FAMILIES} - {*WITHOUT_INIT}))
def test_a_new_model_is_distributed_as_transformers(model_type):
    torch.manual_seed(0)
    build(tiny_config(model_type)).save_pretrained("theirs")
    run("distribute theirs/config.json --init --mesh 2 -o shards")
    run("merge shards -o ours")
    ours, theirs = pooled(weights("ours")), pooled(weights("theirs"))
    if model_type in NAMED:
        assert ours.keys() == theirs.keys()
        load(model_type, "ours")
    for key, values in ours.items():
        expected = theirs[key]
        if len(expected.unique()) == 1:
            assert torch.allclose(values, expected, rtol=1e-2, atol=0), key
        else:
            error = 5 * (2 / len(values)) ** 0.5
            assert abs(values.mean() - expected.mean()) < error * expected.std(), key
            assert abs((values.std() / expected.std()).log()) < error, key
            assert (values == 0).sum() == (expected == 0).sum(), key  # the padding row


@pytest.mark.parametrize("model_type", WITHOUT_INIT)
def test_unknown_initial_values_are_refused(model_type):
    tiny_config(model_type).save_pretrained("model")
    saying = [WITHOUT_INIT[model_type], "initial values"]
    refused("distribute model --init --mesh 2", code=COULD_NOT, saying=saying)
