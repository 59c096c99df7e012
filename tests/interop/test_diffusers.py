"""A diffusers pipeline converts component by component, and diffusers loads the result."""

import shutil
from pathlib import Path

import pytest
import torch
from diffusers import AutoencoderKL, DDIMScheduler, DiffusionPipeline, LDMPipeline, UNet2DModel
from safetensors.torch import load_file, save_file

from support.command import CHECK_FAILED, COULD_NOT, WRONG_USAGE, refused, run, shell, snapshot

MODELS = ["unet", "vqvae"]


@pytest.fixture
def pipeline():
    torch.manual_seed(0)
    sizes = {"block_out_channels": [8], "norm_num_groups": 2, "layers_per_block": 1}
    unet = UNet2DModel(8, down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"], **sizes)
    return LDMPipeline(AutoencoderKL(**sizes), unet, DDIMScheduler(beta_end=0.03))


def assert_loads_as(folder, pipeline, *dtypes):
    ours = DiffusionPipeline.from_pretrained(folder)
    assert ours.scheduler.config.beta_end == 0.03
    for name in MODELS:
        wanted = getattr(pipeline, name).state_dict()
        for dtype in [*dtypes, torch.float32]:
            wanted = {key: tensor.to(dtype) for key, tensor in wanted.items()}
        torch.testing.assert_close(getattr(ours, name).float().state_dict(), wanted, rtol=0, atol=0)
        for path in Path(folder, name).glob("*.safetensors"):
            assert {tensor.dtype for tensor in load_file(path).values()} == {dtypes[-1]}


SAVES = [{}, {"safe_serialization": False}, {"max_shard_size": "20kB"}]


@pytest.mark.parametrize("options", SAVES, ids=str)
def test_the_full_weights_are_preferred_to_a_variant(pipeline, options):
    pipeline.save_pretrained("in", **options)
    DiffusionPipeline.from_pretrained("in").to(torch.float16).save_pretrained("in", variant="fp16")
    Path("in/LICENSE.md").write_text("terms")
    Path("in/token.txt").write_text("private")
    assert "token.txt" in run("convert in --dtype bf16 -o out").stderr
    assert_loads_as("out", pipeline, torch.bfloat16)
    names = {path.name for path in Path("out").iterdir()}
    assert names == {*MODELS, "scheduler", "model_index.json", "LICENSE.md"}
    assert not list(Path("out").rglob("*fp16*"))


@pytest.mark.parametrize("options", SAVES, ids=str)
def test_a_lone_variant_is_the_model(pipeline, options):
    pipeline.to(torch.float16).save_pretrained("in", variant="fp16", **options)
    run("convert in --dtype bf16 -o out")
    assert_loads_as("out", pipeline, torch.bfloat16)


def test_a_pipeline_is_replaced_whole_or_not_at_all(pipeline):
    pipeline.save_pretrained("in")
    pipeline.save_pretrained("out", variant="old")
    Path("out/unet/notes.txt").write_text("mine")
    refused("convert in --dtype fp16 -o out", code=COULD_NOT, saying=["--overwrite"])
    before = snapshot()
    run("convert in --dtype fp16 -o out --overwrite --dry-run")
    assert snapshot() == before
    run("convert in --dtype fp16 -o out --overwrite")
    assert_loads_as("out", pipeline, torch.float16)
    assert Path("out/unet/notes.txt").exists()
    assert not list(Path("out").rglob("*.old.*"))

    last = "in/vqvae/diffusion_pytorch_model.safetensors"
    save_file(load_file(last) | {"quant_conv.bias": torch.full([8], 1e9)}, last)
    for output in ["new", "out --overwrite"]:
        refused("convert in --dtype fp16 -o", output, code=COULD_NOT, saying=["overflow"])
    run("convert in --dtype fp16 --keep-dtype quant_conv.* -o new")


def test_what_cannot_be_done_to_a_pipeline_is_refused(pipeline):
    pipeline.save_pretrained("in", variant="fp16")
    refused("inspect in", code=COULD_NOT, saying=["diffusers", "component"])
    refused("convert in --select conv* -o out", code=WRONG_USAGE, saying=["component"])
    refused("convert in -o in/out", code=COULD_NOT, saying=["inside the source"])
    pipeline.save_pretrained("in", variant="ema")
    refused("convert in -o out", code=CHECK_FAILED, saying=[".ema.", ".fp16."])
    shutil.rmtree("in/scheduler")
    refused("convert in -o out", code=CHECK_FAILED, saying=["scheduler", "missing"])


def test_a_private_component_stays_private():
    Path("small/tokenizer").mkdir(0o700, parents=True)
    Path("small/tokenizer/vocab.json").write_text("{}")
    Path("small/model_index.json").write_text('{"tokenizer": ["transformers", "CLIPTokenizer"]}')
    run("convert small --dtype bf16 -o out", under=shell("umask 022"))
    assert Path("out/tokenizer").stat().st_mode & 0o777 == 0o700
