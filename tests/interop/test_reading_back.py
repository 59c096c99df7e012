"""What --format wrote for another trainer, read again without that trainer."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import coloshard
from support.command import assert_mentions, run
from support.edits import editing_json
from support.tiny import tiny_model


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("trainer", ["megatron", "torchtitan"])
def test_materialize_translates_by_the_models_config(trainer, model_type):
    saved = tiny_model(model_type)
    saved.save_pretrained("model")
    run("convert model -o run --format", trainer)
    Path("run/config.json").unlink()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(saved.config)
    coloshard.materialize(model, "run")
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_megatrons_masters_are_not_said_to_be_ignored():
    tiny_model("llama").save_pretrained("model")
    run("convert model --dtype bf16 --master --format megatron -o run")
    assert "ignoring" not in run("merge run --dtype fp32 -o out").stderr
    run("diff model out")


def test_rows_that_may_be_tokens_are_not_cut_in_silence():
    tiny_model("llama").save_pretrained("model")
    run("convert model --format megatron -o run")
    with editing_json("model/config.json") as config:
        config["vocab_size"] -= 3
    assert_mentions(run("merge run --base model -o out").stderr, "cutting", "added tokens")
