"""Tiny models as they are published, with tensors for multi-token prediction, and as tuned."""

import torch
import transformers
from safetensors.torch import load_file, save_file

_SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_ROUTED = _EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
_HYBRID = {
    "head_dim": 8,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4}
# The config of each, and where its prediction layer is.
KINDS = {
    "deepseek_v3": (_ROUTED | _LATENT | {"first_k_dense_replace": 1}, "model.layers.2."),
    "glm4_moe": (_ROUTED | {"head_dim": 8}, "model.layers.2."),
    "qwen3_next": (_HYBRID | _EXPERTS | {"num_experts": 4}, "mtp.layers.0."),
    "qwen3_5_text": (_HYBRID, "mtp.layers.0."),
}


def publish_and_tune(kind):
    """Saves a model in `base`, and one of other values in `tuned`. Returns the tensors that only
    the first has."""
    settings, prefix = KINDS[kind]
    config = transformers.AutoConfig.for_model(kind, **_SIZES, **settings)
    torch.manual_seed(0)
    for folder in "base", "tuned":
        transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    weights = load_file("base/model.safetensors")
    last = "model.layers.1."
    extra = {name.replace(last, prefix): t / 2 for name, t in weights.items() if last in name}
    if prefix.startswith("mtp"):
        shapes = {"mtp.fc": [32, 64], "mtp.norm": [32], "mtp.pre_fc_norm_hidden": [32]}
    else:
        own = {"eh_proj": [32, 64], "enorm": [32], "hnorm": [32], "shared_head.norm": [32]}
        own |= {"embed_tokens": [64, 32], "shared_head.head": [64, 32]}
        shapes = {prefix + name: shape for name, shape in own.items()}
    extra |= {f"{name}.weight": (torch.rand(it) / 2).bfloat16() for name, it in shapes.items()}
    save_file(weights | extra, "base/model.safetensors", {"format": "pt"})
    return extra
