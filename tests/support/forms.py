"""The forms in which a family's weights are found, made without the program under test."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from . import tiny

IMAGE = 99  # the token that stands for a part of an image
# A tower that runs needs heads of 8 for its rotations, and Llama 4's an MLP four times as wide.
RUNNING_TOWER = {"num_heads": 3, "num_attention_heads": 3, "head_dim": 8, "intermediate_size": 96}


def weights_of(folder):
    return load_file(Path(folder, "model.safetensors"))


def assert_same_weights(folder, expected, atol=0.0):
    torch.testing.assert_close(weights_of(folder), weights_of(expected), rtol=0, atol=atol)


def config_only(folder, to="config"):
    Path(to).mkdir()
    Path(to, "config.json").write_text(Path(folder, "config.json").read_text())
    return to


def publish(model, folder):
    """Saves a model in the form that the Hub has, which is not always that of save_pretrained."""
    kind = model.config.model_type
    model.save_pretrained(folder)
    weights = weights_of(folder)
    if kind == "gemma3":
        tower = "vision_tower."
        weights = {name.replace(tower, f"{tower}vision_model."): it for name, it in weights.items()}
    elif kind == "qwen3_vl_moe":
        weights = {n: it.mT.contiguous() if ".experts." in n else it for n, it in weights.items()}
    elif kind == "qwen3_5_moe":
        weights = model.state_dict()
    save_file(weights, Path(folder, "model.safetensors"), {"format": "pt"})


def call_it_kimi_k2(folder):
    path = Path(folder, "config.json")
    own = {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration.Config"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | own))


def logits(model):
    """For a few tokens, with an image among them if the model has a tower."""
    kind, config = model.config.model_type, model.config
    tokens, more = [1, 5, 42, 7, 3], {}
    values = torch.Generator().manual_seed(0)
    if kind in tiny.MULTIMODAL:
        config.image_token_id = config.image_token_index = IMAGE
        tokens[2:2] = [IMAGE] * 4
        more["pixel_values"] = torch.randn(1, 3, 16, 16, generator=values)
    if more and kind.startswith("qwen"):
        more["pixel_values"] = torch.randn(16, 3 * 2 * 4 * 4, generator=values)
        more["image_grid_thw"] = torch.tensor([[1, 4, 4]])
        more["mm_token_type_ids"] = (torch.tensor([tokens]) == IMAGE).int()
    elif kind == "mistral3":
        more["image_sizes"] = torch.tensor([[16, 16]])
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False, **more).logits
