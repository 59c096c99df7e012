"""Published models: configs that leave out what theirs do, and their exact numbers of values."""

import json
import math
from pathlib import Path

import pytest
from transformers import AutoConfig

from support.command import CHECK_FAILED, refused, report
from support.tiny import NAMED


def sizes(vocab, hidden, layers, heads, kv_heads, mlp, **others):
    return {
        **{"vocab_size": vocab, "hidden_size": hidden, "num_hidden_layers": layers},
        **{"num_attention_heads": heads, "num_key_value_heads": kv_heads},
        **{"intermediate_size": mlp, **others},
    }


def tower(hidden, layers, mlp, **others):
    depth = {"num_hidden_layers": layers, "depth": layers}
    return {"hidden_size": hidden, "intermediate_size": mlp, "patch_size": 14} | depth | others


LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
QWEN3_30B = sizes(151936, 2048, 48, 32, 4, 6144, head_dim=128) | {
    "num_experts": 128,
    "moe_intermediate_size": 768,
}
MODELS = {
    "DeepSeek-V3": (
        671_026_419_200,  # without its prediction layer
        {"model_type": "deepseek_v3", **sizes(129280, 7168, 61, 128, 128, 18432), **LATENT}
        | {"n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048},
    ),
    "DeepSeek-V2-Lite": (
        15_706_484_224,
        {"model_type": "deepseek_v2", **sizes(102400, 2048, 27, 16, 16, 10944), **LATENT}
        | {"n_routed_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 1408}
        | {"q_lora_rank": None, "first_k_dense_replace": 1},
    ),
    "Mixtral-8x7B": (
        46_702_792_704,
        {"model_type": "mixtral", **sizes(32000, 4096, 32, 32, 8, 14336, num_local_experts=8)},
    ),
    "gpt-oss-120b": (
        116_829_156_672,
        {"model_type": "gpt_oss", **sizes(201088, 2880, 36, 64, 8, 2880, num_local_experts=128)},
    ),
    "Qwen3-30B-A3B": (30_532_122_624, {"model_type": "qwen3_moe", **QWEN3_30B}),
    "Qwen3-VL-30B-A3B": (
        31_070_754_032,
        {"model_type": "qwen3_vl_moe", "text_config": QWEN3_30B}
        | {"vision_config": tower(1152, 27, 4304, patch_size=16, out_hidden_size=2048)},
    ),
    "Qwen2.5-VL-7B": (  # which has no text_config
        8_292_166_656,
        {"model_type": "qwen2_5_vl", **sizes(152064, 3584, 28, 28, 4, 18944)}
        | {"vision_config": tower(1280, 32, 3420, in_chans=3, out_hidden_size=3584)},
    ),
    "gemma-3-4b": (
        4_300_079_472,
        {
            "model_type": "gemma3",
            "text_config": {"hidden_size": 2560, "intermediate_size": 10240}
            | {"num_hidden_layers": 34, "model_type": "gemma3_text"},
            "vision_config": tower(1152, 27, 4304, image_size=896, vision_use_head=False),
        },
    ),
    "Mistral-Small-3.1": (
        24_011_361_280,
        {
            "model_type": "mistral3",
            "tie_word_embeddings": False,
            "text_config": sizes(131072, 5120, 40, 32, 8, 32768, head_dim=128),
            "vision_config": tower(1024, 24, 4096),
        },
    ),
    "Llama-4-Scout": (
        108_641_793_536,
        {
            "model_type": "llama4",
            "text_config": sizes(202048, 5120, 48, 40, 8, 8192, num_local_experts=16),
            "vision_config": tower(1408, 34, 5632, image_size=336, vision_output_dim=4096),
        },
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_config_gives_the_published_number_of_values(name):
    count, config = MODELS[name]
    Path("config.json").write_text(json.dumps(config))
    tensors = report("plan config.json --mesh tp=2")["tensors"]
    assert sum(math.prod(tensor["shape"]) for tensor in tensors) == count


def plans():
    """What training takes also depends on how many experts a token visits."""
    jobs = ["--mesh 1", "--mesh 8 --device cuda --precision bf16 --seq-len 512"]
    return [report("plan config.json", job) for job in jobs]


@pytest.mark.parametrize(
    "bare",
    [{"model_type": name, "final_logit_softcapping": None} for name in NAMED]
    + [{"model_type": "mistral3", "text_config": {"head_dim": 64}, "vision_config": {}}],
    ids=lambda bare: bare["model_type"],
)
def test_sizes_that_are_left_out_are_transformers_defaults(bare):
    Path("config.json").write_text(json.dumps(bare))
    ours = plans()
    AutoConfig.from_pretrained("config.json").to_json_file("config.json", use_diff=False)
    assert ours == plans()


@pytest.mark.parametrize("model_type", ["mellum", "kimi_k2"])
def test_a_family_does_not_borrow_the_sizes_of_the_one_that_it_is_like(model_type):
    Path("config.json").write_text(json.dumps({"model_type": model_type}))
    refused("plan config.json --mesh 1", code=CHECK_FAILED, saying=["missing", "save_pretrained"])
