"""Multimodal families whose rules list the language model and not the towers."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from support.command import CHECK_FAILED, COULD_NOT, assert_verifies, listed, refused, report, run
from support.tiny import WITHOUT_TOWERS, tiny_model, with_towers


def save(model_type, **options):
    if model_type == "gemma3n":  # transformers needs timm for its tower, so ours is a stand-in
        text = tiny_model("gemma3n_text")
        text.save_pretrained("model")
        tensors = load_file("model/model.safetensors")
        tensors = {n.replace("model.", "model.language_model.", 1): t for n, t in tensors.items()}
        tensors["model.vision_tower.timm_model.blocks.0.0.conv_exp.weight"] = torch.ones(8, 4)
        save_file(tensors, "model/model.safetensors")
        config = {"model_type": model_type, "text_config": text.config.to_dict()}
        Path("model/config.json").write_text(json.dumps(config))
        return
    config = AutoConfig.for_model(model_type, **with_towers(model_type))
    AutoModelForImageTextToText.from_config(config).save_pretrained("model", **options)


def is_language(name):
    return "language_model." in name or name.startswith("lm_head")


@pytest.mark.parametrize("as_saved", [True, False], ids=["saved", "memory"])
@pytest.mark.parametrize("model_type", WITHOUT_TOWERS)
def test_the_language_model_is_split_and_checked(model_type, as_saved):
    save(model_type, save_original_format=as_saved)
    assert_verifies("model")
    assert report("inspect model")["family"] == model_type

    splits = {name: "".join(it["split"]) for name, it in listed("plan model --mesh 1x2").items()}
    towers = [name for name in splits if not is_language(name)]
    assert towers
    assert [name for name in towers if "1" in splits[name]] == []
    projections = [n for n in splits if is_language(n) and ("o_proj" in n or "down_proj" in n)]
    assert len(projections) >= 8
    assert [name for name in projections if "1" not in splits[name]] == []
    stages = {name: it["on"]["pp"] for name, it in listed("plan model --mesh pp=4").items()}
    assert {stage for name in towers for stage in stages[name]} == {0}
    assert {stage for name in projections for stage in stages[name]} == {0, 1, 2, 3}

    refused("plan model/config.json --mesh 2", code=COULD_NOT, saying=["towers", "weights"])
    tensors = load_file("model/model.safetensors")
    del tensors[projections[-1]]
    save_file(tensors, "model/model.safetensors")
    refused("merge model -o out", code=CHECK_FAILED, saying=[projections[-1], "missing"])


def test_kimi_k25_as_it_is_published():
    save("kimi_k25")
    tensors = load_file("model/model.safetensors")
    tensors = {name.replace("model.blocks.", "model.layers."): it for name, it in tensors.items()}
    save_file(tensors, "model/model.safetensors")
    run("merge model -o out")
    assert report("inspect out")["family"] == "kimi_k25"
    assert load_file("out/model.safetensors").keys() == tensors.keys()


def test_the_depth_of_an_unlisted_tower_is_checked():
    save("glm4v")
    tensors = load_file("model/model.safetensors")
    kept = {name: it for name, it in tensors.items() if ".visual.blocks.1." not in name}
    save_file(kept, "model/model.safetensors")
    refused("merge model -o out", code=CHECK_FAILED, saying=["vision_config", "2 layers"])
