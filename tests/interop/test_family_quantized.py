"""Families as their quantized releases arrange them. Only names, shapes and dtypes matter."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.command import CHECK_FAILED, assert_verifies, listed, problems, refused, run
from support.tiny import tiny_model


def ints(*shape, dtype=torch.int32):
    return torch.ones(shape, dtype=dtype)


# What stands for a weight of n outputs and k inputs.
SCHEMES = {
    "awq": lambda n, k: {
        "qweight": ints(k, n // 2),
        "qzeros": ints(2, n // 2),
        "scales": torch.ones(2, n),
    },
    "gptq": lambda n, k: {"qweight": ints(k // 2, n), "g_idx": ints(k), "scales": torch.ones(2, n)},
    "compressed-tensors": lambda n, k: {
        "weight_packed": ints(n, k // 2),
        "weight_scale": torch.ones(n, 2),
        "weight_shape": ints(2),
    },
    "modelopt": lambda n, k: {  # NVFP4
        "weight": ints(n, k // 2, dtype=torch.uint8),
        "weight_scale": torch.ones(n, 2).to(torch.float8_e4m3fn),
        "weight_scale_2": torch.ones(()),
    },
    "bitsandbytes": lambda n, k: {
        "weight": ints(n * k // 2, 1, dtype=torch.uint8),
        "weight.absmax": torch.ones(4),
        "weight.quant_map": torch.ones(16),
    },
}


def edit_config(**changes):
    config = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(json.dumps(config | changes))


def saved(model_type, **changes):
    tiny_model(model_type, **changes).save_pretrained("model")
    return load_file("model/model.safetensors")


def rewrite(tensors):
    save_file(tensors, "model/model.safetensors")


def quantize(tensors, method, modules):
    for name in [name for name in tensors if re.search(rf"({modules})\.weight$", name)]:
        parts = SCHEMES[method](*tensors.pop(name).shape)
        tensors |= {name.removesuffix("weight") + leaf: it for leaf, it in parts.items()}
    rewrite(tensors)
    edit_config(quantization_config={"quant_method": method})


def divided_by_tp():
    tensors = listed("plan model --mesh 2x2")
    return {name for name, tensor in tensors.items() if not tensor["replicated_over_tp"]}


@pytest.mark.parametrize("method", SCHEMES)
@pytest.mark.parametrize(
    ("modules", "block"),
    [(r"experts\.\d\.\w+", ".mlp."), ("self_attn.[kv]_proj", ".self_attn.")],
    ids=["experts", "attention"],
)
def test_a_block_with_a_packed_weight_is_whole(method, modules, block):
    """Qwen2-MoE has biases in its attention, and a shared expert, which stay as they are."""
    tensors = saved("qwen2_moe")
    before = divided_by_tp()
    quantize(tensors, method, modules)
    assert_verifies("model")
    assert divided_by_tp() == {name for name in before if block not in name} != before
    run("distribute model --mesh 2x2 -o shards")
    run("diff model shards")


def test_a_packed_weight_that_is_never_divided_leaves_its_block_alone():
    tensors = saved("deepseek_v3")
    before = divided_by_tp()
    quantize(tensors, "awq", "q_a_proj")
    assert divided_by_tp() == before


@pytest.mark.parametrize("model_type", ["llama4", "qwen3_vl_moe", "gemma4_text"])
def test_stacks_that_a_quantizer_took_apart(model_type):
    changes = {"enable_moe_block": True} if model_type == "gemma4_text" else {}
    tensors = {n: it for n, it in saved(model_type, **changes).items() if ".experts." not in n}
    for name in load_file("model/model.safetensors"):
        if name.endswith(".experts.down_proj"):
            for expert in range(6):
                for part in "gate", "up", "down":
                    module = f"{name.removesuffix('down_proj')}{expert}.{part}_proj"
                    tensors[f"{module}.weight"] = torch.ones(4, 4)
    quantize(tensors, "compressed-tensors", r"experts\.\d\.\w+")
    assert_verifies("model")
    rewrite({name: it for name, it in tensors.items() if not name.startswith(module)})
    refused("merge model -o out", code=CHECK_FAILED, saying=[module, "missing"])


def test_a_prediction_layer_whose_experts_are_unlike_the_models():
    """Qwen3.5 is published with stacks, and with a tensor for each expert under `mtp`."""
    model = tiny_model("qwen3_5_moe_text")
    layer = {
        name.replace("model.layers.3.", "mtp.layers.0."): tensor
        for name, tensor in saved("qwen3_5_moe_text").items()
        if ".layers.3." in name
    }
    rewrite({name: tensor.clone() for name, tensor in (model.state_dict() | layer).items()})
    divided = divided_by_tp()
    assert "mtp.layers.0.self_attn.q_proj.weight" in divided
    assert "model.layers.3.mlp.shared_expert.up_proj.weight" in divided
    assert [name for name in divided if name.startswith("mtp.layers.0.mlp.")] == []


def test_a_config_that_claims_millions_of_tensors_gets_a_short_list():
    saved("mixtral")
    edit_config(num_hidden_layers=60_000, num_local_experts=60_000)
    assert len(problems("model")) < 2000
