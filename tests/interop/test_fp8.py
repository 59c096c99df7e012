"""Scaled FP8: dequantizing it, against PyTorch and transformers, and sharding it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from support import shards, tensors
from support.command import (
    CHECK_FAILED,
    COULD_NOT,
    WRONG_USAGE,
    assert_verifies,
    mpirun,
    refused,
    run,
    snapshot,
)
from support.edits import editing_json

E4M3 = torch.float8_e4m3fn
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def write_model(weights, **settings):
    Path("model").mkdir()
    save_file(weights, "model/model.safetensors")
    config = {"quantization_config": {"quant_method": "fp8"} | settings, "dtype": "float32"}
    Path("model/config.json").write_text(json.dumps(config))


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def assert_same_bits(actual, expected):
    assert tensors.from_torch(actual) == tensors.from_torch(expected)


@pytest.fixture
def two_blocks():
    """Ones [200, 128] in blocks of 128 x 128, with scales 1 and 2."""
    weight, scale = torch.ones(200, 128).to(E4M3), torch.tensor([[1.0], [2.0]])
    write_model({"w.weight": weight, "w.weight_scale_inv": scale}, weight_block_size=[128, 128])


@pytest.fixture
def fp8_llama(llama):
    """Its Q and output projections are in blocks of 2 x 4."""
    torch.manual_seed(0)
    weights = load_file(llama / "model.safetensors")
    for name in [name for name in weights if "q_proj.weight" in name or "o_proj.weight" in name]:
        rows, columns = weights[name].shape
        weights[name] = (weights[name] * 100).to(E4M3)
        weights[f"{name}_scale_inv"] = torch.rand(rows // 2, columns // 4)
        weights[name.replace("weight", "activation_scale")] = torch.ones(1)
    save_file(weights, llama / "model.safetensors")
    with editing_json(llama / "config.json") as config:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [2, 4]}
    return weights


@pytest.mark.parametrize("dtype", DTYPES)
def test_transformers_loads_what_it_would_have_dequantized(fp8_llama, dtype):
    run("merge llama --dtype", dtype, "-o out")
    model, info = AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(info.values()), info
    assert "quantization_config" not in config_of("out")
    reference = Fp8Dequantize(None)._dequantize_one
    expected = {
        name: reference(t, fp8_llama[f"{name}_scale_inv"], DTYPES[dtype])
        if t.dtype == E4M3
        else t.to(DTYPES[dtype])
        for name, t in fp8_llama.items()
        if "scale" not in name
    }
    assert_same_bits(model.state_dict(), expected)


@pytest.mark.parametrize(
    ("shape", "block", "scale_shape", "scale_dtype"),
    [
        ([1301, 1031], [128, 128], [11, 9], torch.float32),
        ([1301, 1031], [1, 32], [1301, 33], torch.float8_e8m0fnu),
        ([3, 50, 70], [16, 32], [3, 4, 3], torch.bfloat16),
        ([2, 900_001], [2, 1], [1, 900_001], torch.float16),
        ([50, 70], [1, 70], [50, 1], torch.float32),
        ([50, 70], [1, 70], [50], torch.float32),
        ([50, 70], [50, 70], [], torch.float32),
    ],
)
def test_edge_blocks_rows_and_whole_tensors(shape, block, scale_shape, scale_dtype):
    torch.manual_seed(0)
    weight = (torch.randn(shape) * 50).to(E4M3)
    scale = (torch.rand(scale_shape) + 0.01).to(scale_dtype)
    if len(scale_shape) > 1 and scale_shape[-1] > 1:
        write_model({"weight": weight, "weight_scale_inv": scale}, weight_block_size=block)
    else:
        write_model({"weight": weight, "weight_scale": scale}, quant_method="compressed-tensors")
    run("distribute model --mesh 3 -o shards")
    run("merge shards --dtype bf16 --max-memory 16MiB --threads 4 -o out")
    grid = scale.float() if scale.ndim > 1 else scale.reshape(-1, 1)
    spread = grid.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    expected = (weight.float() * spread[..., : shape[-2], : shape[-1]]).bfloat16()
    assert_same_bits(load_file("out/model.safetensors"), {"weight": expected})


def test_stacked_experts_are_dequantized_as_transformers_does():
    torch.manual_seed(0)
    weights, expected = {}, {}
    for name, shape in {
        "experts.gate_up_proj": [3, 64, 48],
        "experts.down_proj": [3, 48, 32],
    }.items():
        weights[name] = (torch.randn(shape) * 50).to(E4M3)
        weights[f"{name}_scale_inv"] = scale = torch.rand(3, shape[1] // 16, shape[2] // 16)
        weights[f"{name}_activation_scale"] = torch.ones(3)
        expected[name] = Fp8Dequantize(None)._dequantize_one(weights[name], scale, torch.bfloat16)
    write_model(weights, weight_block_size=[16, 16])
    run("merge model --dtype bf16 -o out")
    assert_same_bits(load_file("out/model.safetensors"), expected)


def test_every_code_of_every_fp8_dtype():
    codes = torch.arange(256, dtype=torch.uint8)
    names = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
    weights = {name: codes.clone().view(getattr(torch, name)) for name in names}
    scales = {f"{name}_scale": torch.ones(1) for name in names}
    exponents = codes.view(torch.float8_e8m0fnu)[:, None]
    write_model(weights | scales | {"e": torch.ones(256, 1).to(E4M3), "e_scale": exponents})
    run("convert model --dtype fp32 -o out")
    expected = {name: t.float() for name, t in (weights | {"e": exponents}).items()}
    actual = load_file("out/model.safetensors")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("mesh", [shards.Mesh(3, 1), shards.Mesh(2, 4)], ids=str)
def test_each_rank_has_its_scales_and_any_split_gives_the_same_values(two_blocks, mesh):
    original = tensors.load_folder("model")
    run("distribute model --mesh", mesh, "-o shards")
    for rank in range(mesh.size):
        held = shards.boxes_of("shards", rank)["w.weight_scale_inv"]
        assert held == [([0, 0], original["w.weight_scale_inv"])]
    run("merge shards -o back")
    assert (tensors.load_folder("back"), config_of("back")) == (original, config_of("model"))

    expected = tensors.from_torch({"w.weight": torch.ones(200, 128).half()})
    expected["w.weight"].cells[128:] = (0, 0x40)  # 2 in fp16
    for command in "distribute model --mesh", "distribute shards --mesh":
        run(command, mesh, "--dtype fp16 --overwrite -o cast")
        shards.assert_ranks_hold("cast", expected, mesh)
        assert config_of("cast") == {"dtype": "float16"}
        assert_verifies("cast")


@pytest.mark.mpi
@pytest.mark.parametrize("source", ["llama", "shards", "llama --read root", "views"])
def test_ranks_dequantize_as_one_process_does(fp8_llama, source):
    shutil.copytree("llama", "views", ignore=shutil.ignore_patterns("*.safetensors"))
    views = {name: t.t().contiguous().t() for name, t in fp8_llama.items()}
    torch.save(views, "views/pytorch_model.bin")
    run("distribute llama --mesh 1x2 -o shards")
    run("distribute llama --mesh 1x2 --dtype bf16 --master -o alone")
    run("distribute", source, "--mesh 1x2 --dtype bf16 --master -o together", under=mpirun(2))
    assert snapshot("together") == snapshot("alone")
    assert_verifies("alone")


@pytest.mark.mpi
def test_every_rank_takes_the_block_size_from_the_base(fp8_llama):
    save_file(fp8_llama, "bare.safetensors")
    job = "distribute bare.safetensors --base llama --mesh 1x2 --dtype bf16 -o"
    run(job, "alone")
    run(job, "together", under=mpirun(2))
    assert snapshot("together") == snapshot("alone")
    run("merge llama --dtype bf16 -o expected")
    run("diff together expected")


@pytest.mark.parametrize("glob", ["*q_proj.weight", "*q_proj.weight_scale_inv"])
def test_keep_dtype_keeps_a_weight_with_its_scale_and_all_weights_or_none(fp8_llama, glob):
    command = "convert llama --dtype bf16 -o out --keep-dtype"
    refused(command, glob, code=WRONG_USAGE, saying=["q_proj", "all the fp8 weights"])
    run(command, glob, "--keep-dtype", glob.replace("q_proj", "o_proj"))
    before, after = tensors.load_folder("llama"), tensors.load_folder("out")
    assert all(after[name] == before[name] for name in before if "q_proj" in name)
    assert after["lm_head.weight"].dtype == "BF16"
    assert "quantization_config" in config_of("out")


@pytest.mark.parametrize(("method", "packed"), [("quark", False), ("compressed-tensors", True)])
def test_other_schemes_stay_as_they_are(method, packed):
    weights = {"a.weight": torch.ones(2, 2).to(E4M3), "a.weight_scale": torch.ones(1)}
    if packed:
        weights["b.weight_packed"] = torch.ones(2, 8, dtype=torch.uint8)
        weights["b.weight_scale"] = torch.ones(2, 1).to(E4M3)
    write_model(weights, quant_method=method)
    assert "keep their dtype" in run("convert model --dtype bf16 -o out").stderr
    assert tensors.load_folder("out") == tensors.load_folder("model")
    assert config_of("out") == config_of("model") | {"dtype": "bfloat16"}


def test_scales_that_do_not_fit_are_refused(two_blocks):
    with editing_json(Path("model/config.json")) as config:
        config["quantization_config"]["weight_block_size"] = [64, 64]
    saying = ["w.weight_scale_inv", "64 x 64"]
    refused("convert model --dtype bf16 -o out", code=CHECK_FAILED, saying=saying)


def test_a_layout_file_may_not_split_scales(two_blocks):
    Path("layout.json").write_text('{"w.*": ["S0", "R"]}')
    command = "distribute model --mesh 2 --layout layout.json -o out"
    refused(command, code=WRONG_USAGE, saying=["w.weight_scale_inv"])


def test_an_overflow_is_refused():
    write_model({"w": torch.full([2], 448.0).to(E4M3), "w_scale": torch.tensor(200.0)})
    refused("convert model --dtype fp16 -o out", code=COULD_NOT, saying=["overflow"])


@pytest.mark.parametrize("name", ["w.weight", "w.weight_scale_inv"])
def test_a_flipped_bit_is_found(two_blocks, name):
    run("distribute model --mesh 2 -o shards")
    shard = Path("shards/rank-00000-part-1.safetensors")
    header, start = tensors.read_header(shard)
    content = bytearray(shard.read_bytes())
    content[start + header[name]["data_offsets"][0]] ^= 1
    shard.write_bytes(content)
    refused("merge shards --dtype bf16 -o out", code=CHECK_FAILED, saying=[shard.name, "checksum"])


def test_a_rename_may_match_only_scales_that_are_dropped(two_blocks):
    run("convert model --dtype bf16 --rename scale_inv=s -o out")
    assert set(load_file("out/model.safetensors")) == {"w.weight"}


def test_selecting_a_weight_selects_its_scale(two_blocks):
    run("convert model --select w.weight -o part")
    assert set(load_file("part/model.safetensors")) == {"w.weight", "w.weight_scale_inv"}
