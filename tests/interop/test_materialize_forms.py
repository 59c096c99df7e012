"""`coloshard.materialize` where the source has another form than the model. Sharded models of
each family are in test_materialize_ranks.py."""

from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

import coloshard
from support import forms, prediction, tiny
from support.command import run
from support.edits import editing_json


def hollow(config, dtype=torch.float32):
    with torch.device("meta"):
        return tiny.build(config, dtype=dtype).eval()


def assert_same_state(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", sorted({*tiny.FAMILIES} - {*tiny.NAMED}))
def test_every_other_family(kind):
    original = tiny.tiny_model(kind)
    original.save_pretrained("saved")
    model = tiny.build(original.config)
    coloshard.materialize(model, "saved")
    assert_same_state(model, original)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_vl_moe", "gemma3"])
def test_from_shards_and_from_a_file_without_a_config(kind):
    original = tiny.tiny_model(kind)
    forms.publish(original, "hub")
    run("distribute hub --mesh 2x2 --compress -o shards")
    torch.save(forms.weights_of("hub"), "hub.pt")
    torch.save(original.state_dict(), "memory.pt")
    for source in "shards", "hub.pt", "memory.pt":
        coloshard.materialize(model := hollow(original.config), source)
        assert_same_state(model, original)


def test_a_model_with_a_module_for_each_expert_is_filled_from_stacks():
    original = tiny.tiny_model("mixtral")
    original.save_pretrained("saved")
    save_file(original.state_dict(), Path(forms.config_only("saved"), "model.safetensors"))
    model, expected = torch.nn.Module(), forms.weights_of("saved")
    for name, value in expected.items():
        module = model
        for segment in name.split(".")[:-1]:
            if not hasattr(module, segment):
                module.add_module(segment, torch.nn.Module())
            module = getattr(module, segment)
        module.weight = torch.nn.Parameter(value.to("meta"))
    coloshard.materialize(model, "config")
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_the_language_model_alone(kind):
    tiny.tiny_model(kind).save_pretrained("whole")
    expected = transformers.AutoModelForCausalLM.from_pretrained("whole")
    coloshard.materialize(model := hollow(expected.config), "whole")
    assert_same_state(model, expected)


@pytest.mark.parametrize("kind", ["qwen3_next", "qwen3_5_moe"])
def test_prediction_tensors_are_not_unexpected(kind):
    prediction.publish_and_tune(kind)
    expected = tiny.auto_class(kind).from_pretrained("base", dtype=torch.float32)
    coloshard.materialize(model := hollow(expected.config), "base")
    assert_same_state(model, expected)


def test_fp8_is_dequantized():
    original = tiny.tiny_model("deepseek_v3")
    original.save_pretrained("fp8")
    weights = forms.weights_of("fp8")
    for name in [name for name in weights if name.endswith("proj.weight")]:
        weights[f"{name}_scale_inv"] = torch.rand([-(-n // 16) for n in weights[name].shape])
        weights[name] = weights[name].to(torch.float8_e4m3fn)
    save_file(weights, "fp8/model.safetensors")
    with editing_json(Path("fp8/config.json")) as config:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    run("merge fp8 --dtype bf16 -o plain")
    coloshard.materialize(model := hollow(original.config, torch.bfloat16), "fp8")
    assert_same_state(model, tiny.auto_class("deepseek_v3").from_pretrained("plain"))


def test_mxfp4_is_dequantized():
    original = tiny.tiny_model("gpt_oss", hidden_size=64, intermediate_size=32).bfloat16()
    original.save_pretrained("oss")
    weights = forms.weights_of("oss")
    for name in [name for name in weights if weights[name].ndim == 3]:
        experts, inputs, outputs = weights.pop(name).shape
        groups = [experts, outputs, inputs // 32]
        weights[f"{name}_blocks"] = torch.randint(256, [*groups, 16], dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.randint(118, 124, groups, dtype=torch.uint8)
    save_file(weights, "oss/model.safetensors")
    with editing_json(Path("oss/config.json")) as config:
        config["quantization_config"] = {"quant_method": "mxfp4", "dequantize": True}
    coloshard.materialize(model := hollow(original.config, torch.bfloat16), "oss")
    assert_same_state(model, tiny.auto_class("gpt_oss").from_pretrained("oss"))


def test_a_missing_expert_is_a_mismatch(caplog):
    original = tiny.tiny_model("qwen3_moe")
    lost = "model.layers.2.mlp.experts.3.up_proj.weight"
    original.save_pretrained("saved")
    save_file({n: it for n, it in forms.weights_of("saved").items() if n != lost}, "a.safetensors")
    caplog.set_level("INFO", "coloshard")
    with pytest.raises(coloshard.MismatchError, match="missing from the source: .*experts"):
        coloshard.materialize(hollow(original.config), "a.safetensors")
    assert lost in caplog.text
