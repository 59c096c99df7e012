"""`plan` for jobs that colotrain does not run: other families, and meshes with pp and ep."""

import shlex

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from support import tiny
from support.command import CHECK_FAILED, WRONG_USAGE, assert_mentions, refused, report, run
from support.edits import editing_json
from support.saved import saved_for_backward

LENGTH = 4096
QWEN3_30B = {"num_hidden_layers": 48, "head_dim": 128}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def write(folder, model_type, **settings):
    AutoConfig.for_model(model_type, **settings).save_pretrained(folder)


def device(*args):
    """What the fullest rank has in a step."""
    return report("plan", *args, "--device cuda")["memory"]["step"]["device"]


def four_layers_of(model_type):
    """At the widths of the family's default config, with each kind of layer that it has."""
    config = AutoConfig.for_model(model_type)
    text = config.get_text_config()
    text.num_hidden_layers = 4
    for key in ["layer_types", "mlp_layer_types", "no_rope_layers"]:
        if getattr(text, key, None):
            setattr(text, key, getattr(text, key)[:4])
    if model_type == "deepseek_v3":
        text.first_k_dense_replace = 1
    return config


# transformers' Llama 4 sends every token through every expert, which no trainer would.
@pytest.mark.parametrize("model_type", sorted({*tiny.NAMED, "phi3", "gpt_neox"} - {"llama4"}))
def test_activations_are_what_pytorch_saves_and_the_state_is_its_parameters(model_type):
    config = four_layers_of(model_type)
    config.save_pretrained("model")
    with editing_json("model/config.json") as saved_config:
        saved_config["pruned_heads"] = {"0": [0]}  # so that colotrain's own figures do not apply
    saved, parameters = saved_for_backward(config, LENGTH)
    step = device(f"model --mesh 1 --zero 0 --seq-len {LENGTH}")
    is_close = model_type.startswith(("qwen", "gpt_oss", "mixtral", "mistral", "granite", "smol"))
    assert step["activations"] == pytest.approx(saved, rel=0.02 if is_close else 0.11)
    state = [step[item] for item in ["working", "master", "moments", "gradients"]]
    assert state == [parameters * size for size in (2, 4, 8, 4)]


@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v3", "gpt_oss", "gemma3", "qwen3"])
@pytest.mark.parametrize("mesh", ["pp=2,dp=2,ep=2,tp=2", "pp=3,ep=4", "dp=3,ep=3"])
def test_the_state_is_that_of_the_fullest_rank_of_the_layout(model_type, mesh):
    config = tiny.tiny_config(model_type)
    config.save_pretrained("model")
    plan = report("plan model --device cuda --seq-len 1 --precision fp32 --mesh", mesh)
    # A router's bias is stored, but has no moments.
    error = 0.002 if model_type == "deepseek_v3" else 0
    assert plan["job_disk_bytes"] == pytest.approx(3 * sum(plan["bytes_per_rank"]), rel=error)
    stages = plan["mesh"]["pp"]
    each = len(plan["bytes_per_rank"]) // stages
    fullest = [max(plan["bytes_per_rank"][stage * each :][:each]) for stage in range(stages)]
    working = plan["memory"]["step"]["device"]["working"]
    assert any(working == pytest.approx(size, rel=error) for size in fullest)


def test_experts_are_whole_on_their_index_of_ep_and_shared_over_dp_alone():
    write("model", "qwen3_moe", **QWEN3_30B)
    experts = 48 * 128 * 3 * 2048 * 768
    rest = 30_532_122_624 - experts
    step = device("model --mesh dp=2,ep=8 --zero 1")
    assert step["working"] == 2 * (experts // 8 + rest)
    assert step["moments"] == 8 * (experts // 8 // 2 + rest // 16)


def test_the_busiest_rank_gets_more_tokens_but_never_more_than_all():
    def activations(mesh, active):
        write("model", "qwen3_moe", num_experts=8, num_experts_per_tok=active)
        return device("model --mesh", mesh)["activations"]

    a_visit = activations("2", 2) - activations("2", 1)
    assert activations("ep=2", 2) == activations("2", 2) + a_visit
    assert activations("ep=2", 8) == activations("2", 8)


def test_the_first_stage_keeps_a_micro_batch_for_each_stage():
    write("model", "qwen3_moe", **QWEN3_30B, vocab_size=1024)
    line = f"model --mesh pp=4 --seq-len {LENGTH} --global-batch"
    two, four, many = (device(line, str(batch))["activations"] for batch in (2, 4, 64))
    assert (four, many) == (2 * two, 2 * two)
    assert four == pytest.approx(device(f"model --mesh 1 --seq-len {LENGTH}")["activations"], 0.01)
    inputs = 4 * 12 * LENGTH * 2048 * 2
    assert device(line, "4 --recompute")["activations"] == inputs + four // 48


def test_the_last_stage_is_the_fullest_when_its_logits_outweigh_the_rest():
    write("model", "qwen3_moe", num_hidden_layers=2)
    text = run(f"plan model --mesh pp=2 --device cuda --seq-len {LENGTH}").stdout
    assert "the fullest stage is 1 of 0-1, with 1 micro-batch in flight" in text


def test_a_machine_has_the_stages_of_its_ranks():
    write("model", "qwen3_moe", num_hidden_layers=5)
    line = "plan model --mesh pp=4,dp=2 --device cuda --ranks-per-node"
    whole, half, quarter = (report(line, count) for count in "842")
    job = whole["job_disk_bytes"]
    assert whole["peak_bytes"]["disk"] == job == half["job_disk_bytes"]
    assert job > half["peak_bytes"]["disk"] > quarter["peak_bytes"]["disk"] > job / 4


@pytest.mark.parametrize(
    ("model_type", "mesh", "obstacle"),
    [
        ("qwen3", "2", None),
        ("qwen3", "pp=2", "on pp or ep;"),
        ("qwen3_moe", "2", "this model;"),
        ("qwen3_moe", "ep=2", "this model, nor on pp or ep;"),
    ],
)
def test_it_says_what_colotrain_does_not_train_and_what_it_assumes(model_type, mesh, obstacle):
    tiny.tiny_config(model_type).save_pretrained("model")
    line = f"plan model --device cuda --mesh {mesh}"
    plan, text = report(line), run(line).stdout
    assert (plan["trainable"], bool(plan["assumptions"])) == (not obstacle, bool(obstacle))
    assert plan["certainty"]["activations"] == ("estimated" if obstacle else "exact")
    assert (f"colotrain does not train {obstacle or ''}" in text) == bool(obstacle)
    assert_mentions(text, *plan["assumptions"])


@pytest.mark.parametrize(
    ("model_type", "settings", "flags", "axes"),
    [
        ("qwen3_moe", {"num_experts": 12, "moe_intermediate_size": 16384}, "--gpus 16", {"ep"}),
        ("vaultgemma", {"num_hidden_layers": 400}, "--mesh 64 --zero 0", set()),
        ("qwen3", {"num_hidden_layers": 400}, "--gpus 16", set()),
    ],
)
def test_remedies_have_meshes_that_the_model_takes(model_type, settings, flags, axes):
    write("model", model_type, **settings)
    line = f"plan model --device-memory 24GB --host-memory 64GB --seq-len {LENGTH} {flags}"
    used = set()
    for remedy in report(line, code=CHECK_FAILED)["remedies"]:
        pasted = report(*shlex.split(remedy["command"])[1:])
        mesh = pasted["mesh"]
        assert pasted["peak_bytes"] == remedy["peak_bytes"]
        assert pasted["peak_bytes"]["device"] <= 0.9 * pasted["budget_bytes"]["device"] + 1
        assert settings.get("num_experts", 1) % mesh["ep"] == 0
        assert pasted["trainable"] == (model_type == "qwen3")
        used |= {axis for axis in mesh if mesh[axis] > 1}
    assert used > axes


def test_the_search_takes_ep_or_pp_where_nothing_else_fits():
    def mesh(gpus):
        line = (
            f"plan model --zero 0 --recompute --device-memory 80GB --ranks-per-node 1 --gpus {gpus}"
        )
        return report(line)["mesh"]

    write("model", "qwen3_moe", **QWEN3_30B)
    assert mesh(32) == {"pp": 1, "dp": 2, "ep": 16, "tp": 1}
    write("model", "vaultgemma", num_hidden_layers=100)
    assert mesh(8) == {"pp": 4, "dp": 2, "ep": 1, "tp": 1}


@pytest.mark.parametrize(
    ("mesh", "culprit"),
    [("pp=5", "4 layers"), ("ep=2,tp=3", "tp=3"), ("ep=2 --global-batch 3", "multiple of 2")],
)
def test_a_mesh_that_the_job_cannot_take_is_refused(mesh, culprit):
    tiny.tiny_config("qwen3_moe").save_pretrained("model")
    refused("plan model --device cuda --mesh", mesh, code=WRONG_USAGE, saying=[culprit])


@pytest.mark.parametrize(
    ("model_type", "quantization"),
    [("deepseek_v3", FP8), ("qwen3", FP8), ("gpt_oss", {"quant_method": "mxfp4"})],
)
def test_a_quantized_config_is_sized_as_its_unquantized_model(model_type, quantization):
    tiny.tiny_config(model_type).save_pretrained("plain")
    tiny.tiny_config(model_type, quantization_config=quantization).save_pretrained("quantized")
    plain, quantized = (report("plan --gpus 2", folder) for folder in ["plain", "quantized"])
    assert (quantized["memory"], quantized["trainable"]) == (plain["memory"], False)


def test_a_checkpoint_is_sized_as_its_config_and_carries_its_prediction_layer():
    line = "--mesh pp=2,ep=2,tp=2"
    tiny.tiny_model("deepseek_v3").save_pretrained("model")
    expected = device("model/config.json", line)
    assert device("model", line) == expected
    run("distribute model -o shards", line)
    assert device("shards") == expected

    weights = load_file("model/model.safetensors")
    weights["model.layers.4.enorm.weight"] = torch.ones(48)
    save_file(weights, "model/model.safetensors")
    assert device("model", line)["activations"] == expected["activations"]
