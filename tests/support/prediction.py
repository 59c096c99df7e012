"""Tiny models as they are published, with tensors for multi-token prediction, and as tuned."""

import torch
from safetensors.torch import load_file, save_file

from .tiny import build, tiny_config

# Where each has its prediction layer.
KINDS = {
    "deepseek_v3": "model.layers.4.",
    "glm4_moe": "model.layers.4.",
    "qwen3_next": "mtp.layers.0.",
    "qwen3_5": "mtp.layers.0.",
    "qwen3_5_moe": "mtp.layers.0.",
}


def publish_and_tune(kind):
    """Saves a model in `base`, and one of other values in `tuned`. Returns the tensors that only
    the first has."""
    prefix = KINDS[kind]
    torch.manual_seed(0)
    for folder in "base", "tuned":
        build(tiny_config(kind)).bfloat16().save_pretrained(folder)
    weights = load_file("base/model.safetensors")
    last = ".layers.3."
    extra = {prefix + name.split(last)[1]: t / 2 for name, t in weights.items() if last in name}
    if prefix.startswith("mtp"):
        shapes = {"mtp.fc": [48, 96], "mtp.norm": [48], "mtp.pre_fc_norm_hidden": [48]}
    else:
        own = {"eh_proj": [48, 96], "enorm": [48], "hnorm": [48], "shared_head.norm": [48]}
        own |= {"embed_tokens": [101, 48], "shared_head.head": [101, 48]}
        shapes = {prefix + name: shape for name, shape in own.items()}
    extra |= {f"{name}.weight": (torch.rand(it) / 2).bfloat16() for name, it in shapes.items()}
    save_file(weights | extra, "base/model.safetensors", {"format": "pt"})
    return extra
