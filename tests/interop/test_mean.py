"""`merge A B C` writes the mean of checkpoints of one model."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from support.command import CHECK_FAILED, COULD_NOT, MEASURED, SANITIZED, WRONG_USAGE, refused, run
from support.tiny import tiny_model


def variations(model_type, count, dtype=torch.float32, **changes):
    """Saves the folders 0, 1, ..., which differ in every value, and gives their models."""
    models = [tiny_model(model_type, **changes) for _ in range(count)]
    for number, model in enumerate(models):
        for parameter in model.parameters():
            parameter.data.normal_(std=0.2)
        model.to(dtype).save_pretrained(str(number))
    return models


def assert_is_mean(folder, sources, weights, dtype):
    ours = load_file(f"{folder}/model.safetensors")
    states = [load_file(f"{source}/model.safetensors") for source in sources]
    assert ours.keys() == states[0].keys()
    for name, tensor in ours.items():
        total = sum(w * state[name].float() for w, state in zip(weights, states, strict=True))
        assert tensor.dtype == dtype
        assert torch.equal(tensor, (total / sum(weights)).to(dtype)), name


@pytest.mark.parametrize("weights", [None, [3, 1, 0.5], [0, 1, 2]], ids=str)
def test_the_mean_is_rounded_once(weights):
    variations("llama", 3, torch.bfloat16, tie_word_embeddings=True)
    option = f"--weights {','.join(map(str, weights))}" if weights else ""
    run("merge 0 1 2 -o mean", option)
    run("merge 0 1 2 --dtype fp32 -o wide", option)
    assert_is_mean("mean", "012", weights or [1, 1, 1], torch.bfloat16)
    assert_is_mean("wide", "012", weights or [1, 1, 1], torch.float32)
    assert Path("mean/config.json").read_text() == Path("0/config.json").read_text()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_sources_may_have_any_format_and_form():
    models = variations("mixtral", 4)
    dcp.save({"model": models[0].state_dict()}, checkpoint_id="dcp")
    run("distribute 1 --mesh 2x2 --compress -o shards")
    state = {f"net.{name}": tensor for name, tensor in models[2].state_dict().items()}
    torch.save({"state_dict": state}, "last.ckpt")
    run("merge dcp shards last.ckpt 3 --base 3 -o mean")
    assert_is_mean("mean", "0123", [1] * 4, torch.float32)


def test_masters_count_where_there_are_any():
    variations("llama", 2)
    run("convert 0 --dtype bf16 --master -o mixed")
    run("merge mixed 1 -o mean")
    assert_is_mean("mean", "01", [1, 1], torch.bfloat16)


def test_large_values_stay_finite_and_equal_integers_pass():
    state = {"mask": torch.full([5], -3e38), "ids": torch.arange(7)}
    save_file(state, "a.safetensors")
    run("merge a.safetensors a.safetensors -o mean")
    torch.testing.assert_close(load_file("mean/model.safetensors"), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "saying"),
    [
        ({"ids": torch.tensor([0, 1, 3])}, ["ids differs", "I64"]),
        ({"ids": torch.arange(3.0)}, ["ids is I64", "F32"]),
        ({"w": torch.ones(3, 2)}, ["w has the shape"]),
        ({"extra": torch.ones(1)}, ["only", "extra"]),
    ],
)
def test_sources_that_disagree_are_refused(change, saying):
    state = {"w": torch.ones(2, 3), "ids": torch.arange(3)}
    save_file(state, "a.safetensors")
    save_file(state | change, "b.safetensors")
    names = ["a.safetensors", "b.safetensors"]
    refused("merge", *names, "-o mean", code=CHECK_FAILED, saying=names + saying)
    refused("merge", *reversed(names), "-o mean", code=CHECK_FAILED, saying=names)


def test_equal_shapes_with_other_heads_are_another_model(gpt2):
    config = shutil.copytree(gpt2, Path("other")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"n_head": 6}))
    refused("merge gpt2 other -o mean", code=CHECK_FAILED, saying=["not the same model", "heads"])


def test_every_source_is_checked_and_kept(llama):
    run("distribute llama --mesh 2 -o shards")
    refused("merge llama shards -o shards --overwrite", code=COULD_NOT, saying=["the source"])
    path = Path("shards/rank-00001-part-1.safetensors")
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
    refused("merge llama shards -o mean", code=CHECK_FAILED, saying=[path.name])


@pytest.mark.parametrize("weights", ["1", "1,2,3", "1,-1", "0,0", "1,x", "1,"])
def test_bad_weights_are_refused(llama, weights):
    refused("merge llama llama -o mean --weights", weights, code=WRONG_USAGE, saying=["--weights"])


@pytest.mark.skipif(SANITIZED, reason="the sanitizers' memory would count")
def test_memory_does_not_grow_with_the_sources(large_file):
    command = ["merge", *[large_file] * 4, "--max-memory 16MiB -o mean"]
    assert json.loads(run(*command, under=MEASURED).stdout)["peak"] < 48 << 20
    run("diff mean", large_file)
