"""`merge --lora` on mixtures of experts and multimodal models, against PEFT's own merge."""

from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from support import forms, tiny
from support.command import COULD_NOT, refused, run
from support.edits import editing_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
FACTORS = Path("adapter/adapter_model.safetensors")
CONFIG = Path("adapter/adapter_config.json")


def adapt(model, **options):
    """Saves the model in `base`, an adapter in `adapter`, and what PEFT merges in `expected`."""
    forms.publish(model, "base")
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5, **options))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.2)
    adapted.save_pretrained("adapter", save_embedding_layers=False)
    forms.publish(adapted.merge_and_unload(), "expected")


def assert_merges_as_peft():
    run("merge base --lora adapter -o out")
    forms.assert_same_weights("out", "expected", atol=1e-6)


@pytest.mark.parametrize("kind", tiny.NAMED)
def test_every_linear_layer_and_every_stack(kind):
    model = tiny.tiny_model(kind)
    linear = [name for name, it in model.named_modules() if type(it) is torch.nn.Linear]
    has_experts = any(".experts." in name for name in model.state_dict())
    adapt(
        model,
        target_modules=[name for name in linear if name != "lm_head"],
        target_parameters=STACKS if has_experts else None,
    )
    assert has_experts == any(".experts.base_layer.lora_A" in it for it in load_file(FACTORS))
    assert_merges_as_peft()


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": [], "target_parameters": STACKS[:1]},
        {"target_modules": [], "target_parameters": ["layers.2.mlp.experts.down_proj"]},
        {"target_modules": [], "target_parameters": STACKS, "rank_pattern": {STACKS[1]: 2}},
        {"target_modules": ["gate", "w1", "w2", "w3"]},  # which PEFT turns into parameters
        {"target_modules": ["q_proj"], "modules_to_save": ["experts", "gate"]},
    ],
)
def test_ways_to_name_experts(options):
    adapt(tiny.tiny_model("mixtral"), **options)
    assert_merges_as_peft()


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_vl_moe"])
def test_tiles_may_cut_experts_and_rows(kind):
    sizes = {"num_hidden_layers": 1, "hidden_size": 500, "moe_intermediate_size": 333}
    adapt(tiny.tiny_model(kind, **sizes), target_modules=[], target_parameters=STACKS)
    assert_merges_as_peft()


def test_kimi_k2():
    adapt(tiny.tiny_model("deepseek_v3"), target_modules=["o_proj"], target_parameters=STACKS)
    forms.call_it_kimi_k2("base")
    assert_merges_as_peft()


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "llama4", "qwen3_vl_moe"])
@pytest.mark.parametrize("width", [24, 48])
def test_square_matrices_lie_as_peft_has_them(kind, width):
    sizes = {"moe_intermediate_size" if "qwen" in kind else "intermediate_size": width}
    adapt(tiny.tiny_model(kind, **sizes), target_modules=[], target_parameters=STACKS)
    assert_merges_as_peft()


@pytest.mark.parametrize("width", [40, 48])
def test_earlier_releases_of_peft_gave_each_factor_the_other_dimension(width):
    model = tiny.tiny_model("mixtral", intermediate_size=width)
    adapt(model, target_modules=[], target_parameters=STACKS)
    factors = load_file(FACTORS)
    for name in [name for name in factors if "lora_A" in name]:
        other = name.replace("lora_A", "lora_B")
        a, b = factors[name].view(6, 3, -1), factors[other].view(-1, 3, 6)
        factors[name] = b.permute(2, 1, 0).reshape(18, -1).contiguous()
        factors[other] = a.permute(2, 1, 0).reshape(-1, 18).contiguous()
    save_file(factors, FACTORS)
    with editing_json(CONFIG) as config:
        config["peft_version"] = "0.18.1"
    assert_merges_as_peft()
    if width == 48:
        with editing_json(CONFIG) as config:
            config["peft_version"] = "0.19.0"
        refused("merge base --lora adapter -o unsure", code=COULD_NOT, saying=["square", "0.19.0"])


@pytest.mark.parametrize(
    ("kind", "modules"),
    [("mixtral", ["w1", "w2", "w3"]), ("qwen3_moe", ["gate_proj", "up_proj", "down_proj"])],
)
def test_adapters_on_single_experts_from_transformers_4(kind, modules):
    model = tiny.tiny_model(kind)
    model.save_pretrained("base")
    peft.LoraConfig(r=3, lora_alpha=5, target_modules=modules).save_pretrained("adapter")
    factors = {}
    for name, weight in forms.weights_of("base").items():
        if ".experts." in name:
            module = f"base_model.model.{name.removesuffix('.weight')}"
            factors[f"{module}.lora_A.weight"] = torch.randn(3, weight.shape[1]) / 5
            factors[f"{module}.lora_B.weight"] = torch.randn(weight.shape[0], 3) / 5
    save_file(factors, FACTORS)
    model = tiny.auto_class(kind).from_pretrained("base")
    peft.PeftModel.from_pretrained(model, "adapter").merge_and_unload().save_pretrained("expected")
    assert_merges_as_peft()


def test_an_adapter_of_the_language_model_alone():
    forms.publish(tiny.tiny_model("qwen3_5_moe"), "whole")
    text = tiny.auto_class("qwen3_5_moe_text").from_pretrained("whole")
    adapt(text, target_modules=["in_proj_z"], target_parameters=STACKS)
    run("merge whole --lora adapter -o out")
    merged = tiny.auto_class("qwen3_5_moe_text").from_pretrained("out")
    torch.testing.assert_close(merged.state_dict(), text.state_dict(), rtol=0, atol=1e-6)


def test_experts_in_mxfp4_are_dequantized_first():
    model = tiny.tiny_model("gpt_oss", hidden_size=64, intermediate_size=32)
    for name, parameter in model.named_parameters():
        if name.endswith(tuple(STACKS)):
            parameter.data.fill_(1)
    adapt(model, target_modules=[], target_parameters=STACKS)
    weights = forms.weights_of("base")
    for name in [name for name in weights if name.endswith(tuple(STACKS))]:
        experts, inputs, outputs = weights.pop(name).shape
        groups = [experts, outputs, inputs // 32]
        weights[f"{name}_blocks"] = torch.full([*groups, 16], 0x22, dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full(groups, 127, dtype=torch.uint8)
    save_file(weights, "base/model.safetensors")
    with editing_json(Path("base/config.json")) as config:
        config["quantization_config"] = {"quant_method": "mxfp4"}
    refused("merge base --lora adapter -o out", code=COULD_NOT, saying=["MXFP4", "--dtype"])
    run("merge base --lora adapter --dtype fp32 -o out")
    forms.assert_same_weights("out", "expected", atol=1e-6)


def test_a_base_with_more_layers_of_experts_is_refused():
    adapt(tiny.tiny_model("mixtral"), target_modules=[], target_parameters=STACKS)
    save_file({n: it for n, it in load_file(FACTORS).items() if ".3." not in n}, FACTORS)
    refused("merge base --lora adapter -o out", code=COULD_NOT, saying=["layers.3.mlp.experts"])
