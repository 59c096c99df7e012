"""Checkpoints of trainers that are not read are refused by name, with advice that is safe."""

import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

from support.command import (
    CHECK_FAILED,
    COULD_NOT,
    assert_verifies,
    listed,
    refused,
    run,
)

UNSAFE = re.compile(r"remove|delete|stale|as the source|name (it|one|this)", re.IGNORECASE)

# Each trainer's files, imitated, under the name that the refusal has to give.
FOLDERS = {
    "vLLM": [f"model-rank-{rank}-part-0.safetensors" for rank in range(2)],
    "ColossalAI": ["pytorch_optim-00001.bin", "pytorch_optim_group.bin"],
    "universal": [
        "zero/optimizer_state.pt",
        *(f"zero/norm.weight/{role}.pt" for role in ["fp32", "exp_avg", "exp_avg_sq"]),
    ],
}
READ = {
    "Megatron": [f"iter_0000010/mp_rank_0{rank}/model_optim_rng.pt" for rank in range(2)],
    "Megatron's ranks": [f"mp_rank_0{rank}/model_optim_rng.pt" for rank in range(2)],
    "torchtune": ["hf_model_0001_0.pt", "hf_model_0002_0.pt"],
    "verl": [
        f"global_step_5/actor/{kind}_world_size_2_rank_{rank}.pt"
        for kind in ["model", "optim"]
        for rank in range(2)
    ],
}


def save(path, name="tok_embeddings.weight"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (save_file if Path(path).suffix == ".safetensors" else torch.save)({name: torch.ones(2)}, path)


def assert_refused_safely(*args, saying, code=COULD_NOT):
    result = refused(*args, "-o out", code=code, saying=saying)
    assert not UNSAFE.search(result.stderr), result.stderr


@pytest.mark.parametrize("trainer", FOLDERS)
def test_every_folder_and_file_is_refused_by_name(trainer):
    for name in FOLDERS[trainer]:
        save(Path("saved", name))
    top = [] if trainer == "universal" else [Path("saved")]  # which has DeepSpeed's own files
    sources = [*top, *Path("saved").rglob("*")]
    for source in sources:
        assert_refused_safely("merge", source, saying=[trainer])


@pytest.mark.parametrize("trainer", FOLDERS | READ)
def test_an_export_beside_a_trainers_files_is_read(llama, trainer):
    expected = listed("inspect llama")
    for name in (FOLDERS | READ)[trainer]:
        save(llama / name)
    assert listed("inspect llama") == expected


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_the_parts_of_an_unknown_trainer_are_all_needed(suffix):
    names = [f"part_{number}{suffix}" for number in range(2)]
    for name in names:
        save(Path("saved", name), "w")
    assert_refused_safely("merge saved", saying=[*names, "joined"], code=CHECK_FAILED)


def test_verls_megatron_back_end_names_the_folder_to_give():
    Path("run/global_step_5/actor/dist_ckpt").mkdir(parents=True)
    for source in ["run", "run/global_step_5"]:
        assert_refused_safely("merge", source, saying=["verl", "actor/dist_ckpt"])


def test_an_optimizers_file_is_not_suggested():
    save("saved/optimizer.pt", "w")
    assert_refused_safely("merge saved", saying=["no weights"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("trainer", "name"),
    [
        ("torchtune", "layers.0.sa_norm.scale"),
    ],
)
def test_another_dialect_can_be_looked_at_but_is_no_model(llama, trainer, name):
    dcp.save({name: torch.ones(2, 2)}, checkpoint_id="saved")
    assert_verifies("saved")
    for command in ["merge", "convert", "distribute --mesh 2", "merge --base llama"]:
        assert_refused_safely(command, "saved", saying=[trainer, name])
    run("merge saved --select * -o out")
    assert load_file("out/model.safetensors").keys() == {name}


def test_a_published_model_keeps_its_own_names():
    save("custom/pytorch_model.bin")
    run("merge custom -o out")


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_stacked_experts_need_a_config(kind):
    sizes = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], 16)
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"moe_intermediate_size": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained("base")
    torch.save({"model": model.state_dict()}, "last.pt")
    assert_refused_safely("merge last.pt", saying=["stacked", "--base"])
    run("merge last.pt --base base -o out")
    assert load_file("out/model.safetensors").keys() == load_file("base/model.safetensors").keys()
    run("diff out base")


@pytest.mark.parametrize("prefix", ["model.", "_forward_module.net."])
def test_lightnings_attribute_is_dropped_without_a_config(llama, prefix):
    weights = load_file(llama / "model.safetensors")
    state = {prefix + name: tensor for name, tensor in weights.items()}
    torch.save({"state_dict": state}, "last.ckpt")
    run("merge last.ckpt -o out")
    assert load_file("out/model.safetensors").keys() == weights.keys()
    state["scorer.weight"] = torch.ones(2)
    torch.save({"state_dict": state}, "last.ckpt")
    run("merge last.ckpt -o both")
    assert load_file("both/model.safetensors").keys() == state.keys()


def test_the_folders_above_a_checkpoint(llama):
    shutil.copytree(llama, "colossalai/modeling")
    save("colossalai/optimizer/pytorch_optim-00001.bin")
    run("diff colossalai llama")
    for step in [90, 100]:
        shutil.copytree(llama, f"trainer/checkpoint-{step}")
    assert "checkpoint-100" in run("diff trainer llama").stderr
