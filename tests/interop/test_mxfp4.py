"""MXFP4, as gpt-oss has its experts: dequantizing it, against transformers, and moving it."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support import tensors
from support.command import (
    CHECK_FAILED,
    COULD_NOT,
    WRONG_USAGE,
    assert_verifies,
    listed,
    mpirun,
    refused,
    report,
    run,
    snapshot,
)
from support.edits import editing_json, flip_bit

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def packed(name, experts, outputs, groups, scales=(118, 124)):
    shape = [experts, outputs, groups]
    return {
        f"{name}_blocks": torch.randint(256, [*shape, 16], dtype=torch.uint8),
        f"{name}_scales": torch.randint(*scales, shape, dtype=torch.uint8),
    }


def unpacked(weights, dtype=torch.bfloat16):
    plain = {name: t.to(dtype) for name, t in weights.items() if t.is_floating_point()}
    for stem in [name.removesuffix("_blocks") for name in weights if name.endswith("_blocks")]:
        pair = weights[f"{stem}_blocks"], weights[f"{stem}_scales"]
        plain[stem] = convert_moe_packed_tensors(*pair, dtype=dtype)
    return tensors.from_torch(plain)


def write_model(weights):
    Path("model").mkdir()
    save_file(weights, "model/model.safetensors")
    Path("model/config.json").write_text('{"quantization_config": {"quant_method": "mxfp4"}}')


def load(folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(info.values()), info
    return model


def logits(model):
    with torch.no_grad():
        return model(torch.arange(12)[None]).logits


@pytest.fixture
def gpt_oss():
    """A model in `oss`, packed as the published ones are, and another of plain weights."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 50}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    config = transformers.GptOssConfig(**sizes, **heads, num_local_experts=4, num_experts_per_tok=2)
    transformers.GptOssForCausalLM(config).bfloat16().save_pretrained("plain")
    shutil.copytree("plain", "oss")
    weights = load_file("plain/model.safetensors")
    for name in [name for name in weights if weights[name].ndim == 3]:
        experts, inputs, outputs = weights.pop(name).shape
        weights |= packed(name, experts, outputs, inputs // 32)
    save_file(weights, "oss/model.safetensors", {"format": "pt"})
    with editing_json(Path("oss/config.json")) as written:
        written["quantization_config"] = {"quant_method": "mxfp4"}
    return weights


def test_transformers_computes_the_same_from_the_result(gpt_oss):
    for name, dtype in DTYPES.items():
        assert "4 MXFP4 weights" in run("merge oss --dtype", name, "-o", name).stderr
        actual, expected = tensors.load_folder(name), unpacked(gpt_oss, dtype)
        assert set(actual) == set(expected)
        assert all(actual[it] == expected[it] for it in expected if "norm" not in it)
    configs = [json.loads(Path(it, "config.json").read_text()) for it in ("bf16", "plain")]
    assert configs[0] == configs[1]
    assert torch.equal(logits(load("bf16")), logits(load("oss")))


def test_parameters_are_those_of_the_plain_model(gpt_oss):
    assert report("inspect oss")["parameters"] == load("plain").num_parameters()


def test_without_a_dtype_the_packed_tensors_travel(gpt_oss):
    run("distribute oss --mesh 2x2 -o shards")
    assert_verifies("shards")
    run("merge shards -o back")
    assert tensors.load_folder("back") == tensors.load_folder("oss")
    assert Path("back/config.json").read_text() == Path("oss/config.json").read_text()


def test_experts_whose_groups_tp_cannot_share_are_replicated(gpt_oss):
    """The published models have 90 groups, and are run at tp=4 or 8. This one has 2."""
    with editing_json("oss/config.json") as config:
        config["intermediate_size"] = 64
    for experts in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
        gpt_oss |= packed(f"{experts}.gate_up_proj", 4, 128, 2)
        gpt_oss |= packed(f"{experts}.down_proj", 4, 64, 2)
        gpt_oss[f"{experts}.gate_up_proj_bias"] = torch.rand(4, 128).bfloat16()
    save_file(gpt_oss, "oss/model.safetensors")
    for options, is_whole in [("tp=2", False), ("tp=4", True), ("tp=4 --dtype bf16", False)]:
        for name, tensor in listed("plan oss --mesh", options).items():
            if "gate_up_proj" in name or "down_proj_blocks" in name:
                assert tensor["replicated_over_tp"] == is_whole, name
            assert not ("q_proj" in name and tensor["replicated_over_tp"])
    assert "replicated over tp" in run("distribute oss --mesh ep=2,tp=4 -o shards").stderr
    run("merge shards --dtype bf16 -o back")
    assert tensors.load_folder("back") == unpacked(gpt_oss)


@pytest.mark.parametrize("layout", ["pp=2,dp=2,ep=2,tp=2", "2x2 --layout storage"])
def test_shards_are_those_of_the_plain_model(gpt_oss, layout):
    run("merge oss --dtype bf16 -o whole")
    run("distribute whole --mesh", layout, "-o expected")
    run("distribute oss --mesh", layout, "--dtype bf16 -o direct")
    run("distribute oss --mesh", layout, "-o packed")
    run("convert packed --dtype bf16 -o converted")
    assert snapshot("direct") == snapshot("converted") == snapshot("expected")


@pytest.mark.mpi
@pytest.mark.parametrize("source", ["oss", "shards"])
def test_ranks_dequantize_as_one_process_does(gpt_oss, source):
    run("distribute oss --mesh 1x2 -o shards")
    run("distribute oss --mesh 1x2 --dtype bf16 --master -o alone")
    run("distribute", source, "--mesh 1x2 --dtype bf16 --master -o together", under=mpirun(2))
    assert snapshot("together") == snapshot("alone")


def test_a_tuned_model_is_not_declared_packed_as_its_base_is(gpt_oss):
    torch.save(load_file("plain/model.safetensors"), "tuned.pt")
    run("merge tuned.pt --base oss -o out")
    assert torch.equal(logits(load("out")), logits(load("plain")))
    assert "quantization_config" not in Path("out/config.json").read_text()


def test_a_dequantized_model_is_checked_against_its_config(gpt_oss):
    name = "model.layers.1.mlp.experts.down_proj"
    save_file(gpt_oss | packed(name, 4, 64, 2), "oss/model.safetensors")
    refused("merge oss --dtype bf16 -o out", code=CHECK_FAILED, saying=[name, "[4, 64, 64]"])


def test_an_adapter_merges_as_it_would_into_the_plain_model(gpt_oss):
    run("merge oss --dtype bf16 -o whole")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(load("whole"), config).save_pretrained("adapter")
    run("merge whole --lora adapter -o expected")
    run("merge oss --lora adapter --dtype bf16 -o out")
    assert tensors.load_folder("out") == tensors.load_folder("expected")


def test_every_code_with_every_scale():
    blocks = torch.arange(256, dtype=torch.uint8).view(16, 16).repeat(1, 256, 1, 1)
    scales = torch.arange(256, dtype=torch.uint8)[None, :, None].repeat(1, 1, 16)
    weights = {"w_blocks": blocks, "w_scales": scales}
    write_model(weights)
    for name in "bf16", "fp32":
        run("convert model --dtype", name, "-o", name)
        assert tensors.load_folder(name) == unpacked(weights, DTYPES[name])
    refused("convert model --dtype fp16 -o out", code=COULD_NOT, saying=["overflow"])


@pytest.mark.parametrize("shape", [(3, 1301, 23), (1, 300_001, 1), (700, 1, 3), (2, 0, 3)], ids=str)
def test_tiles_may_cut_experts_groups_and_rows(shape):
    torch.manual_seed(0)
    weights = packed("w", *shape)
    write_model(weights)
    expected = unpacked(weights)
    Path("layout.json").write_text('{"w_blocks": ["R", "S0", "S1", "R"]}')
    run("distribute model --mesh 3x2 --layout layout.json --compress -o shards")
    for source in "model", "shards":
        run("merge", source, "--dtype bf16 --max-memory 16MiB --threads 5 --overwrite -o out")
        assert tensors.load_folder("out") == expected
    saying = ["custom layout", "distribute"]
    refused("convert shards --dtype bf16 -o new", code=WRONG_USAGE, saying=saying)


def test_select_and_keep_dtype_take_blocks_and_scales_together():
    weights = packed("a", 2, 3, 1) | packed("b", 2, 3, 1)
    write_model(weights)
    run("convert model --select a_blocks -o part")
    assert set(tensors.load_folder("part")) == {"a_blocks", "a_scales"}
    run("convert model --select a_blocks --dtype bf16 -o plain")
    assert tensors.load_folder("plain") == {"a": unpacked(weights)["a"]}
    command = "convert model --dtype bf16 -o out --keep-dtype"
    refused(command, "a_scales", code=WRONG_USAGE, saying=["a_blocks", "all the MXFP4 weights"])
    run(command, "*_blocks")
    assert tensors.load_folder("out") == tensors.load_folder("model")
    assert "quantization_config" in Path("out/config.json").read_text()


@pytest.mark.parametrize(
    ("change", "code", "saying"),
    [
        ({"w_scales": None}, COULD_NOT, ["w_blocks", "scale is missing"]),
        ({"w_scales": torch.ones(2, 1, 3).byte()}, CHECK_FAILED, ["w_scales", "[2, 3, 1]"]),
        ({"w_scales": torch.ones(2, 3, 1)}, CHECK_FAILED, ["w_scales", "F32"]),
        ({"w": torch.ones(2, 32, 3)}, CHECK_FAILED, ["both w_blocks and w"]),
    ],
)
def test_tensors_that_do_not_go_together_are_refused(change, code, saying):
    weights = packed("w", 2, 3, 1) | change
    write_model({name: t for name, t in weights.items() if t is not None})
    refused("convert model --dtype bf16 -o out", code=code, saying=["model", *saying])


@pytest.mark.parametrize("name", ["w_blocks", "w_scales"])
def test_a_flipped_bit_is_found(name):
    write_model(packed("w", 2, 3, 1))
    run("distribute model --mesh 2 -o shards")
    shard = Path("shards/rank-00000-part-1.safetensors")
    flip_bit(shard, name)
    refused("merge shards --dtype bf16 -o out", code=CHECK_FAILED, saying=[shard.name, "checksum"])
