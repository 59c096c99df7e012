"""The folders that transformers' Trainer, Accelerate and Lightning leave, as they leave them."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from support.command import CHECK_FAILED, COULD_NOT, WRONG_USAGE, refused, run, shell
from support.tiny import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENS = torch.arange(1, 10)[None]


def with_base(model_type="llama", **changes):
    model = tiny_model(model_type, **changes)
    model.save_pretrained("base")
    return model


def train(model, steps, resume=None):
    settings = {"save_steps": 5, "learning_rate": 1e-2, "use_cpu": True, "disable_tqdm": True}
    arguments = TrainingArguments("run", max_steps=steps, report_to=[], **settings)
    samples = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}]
    trainer = Trainer(model, arguments, train_dataset=samples)
    trainer.train(resume)
    return trainer


def assert_computes(ours, model):
    if isinstance(ours, str):
        ours = AutoModelForCausalLM.from_pretrained(ours)
    wanted = model.eval()(TOKENS).logits
    torch.testing.assert_close(ours.eval()(TOKENS).logits, wanted, rtol=1e-4, atol=1e-4)


def test_a_trainers_folder_stands_for_its_last_model():
    trainer = train(with_base(), 10)
    assert "checkpoint-10" in run("merge run -o last").stderr
    assert_computes("last", trainer.model)

    Path("run/checkpoint-10/trainer_state.json").rename("state.json")
    assert "did not finish" in run("diff run run/checkpoint-5").stderr
    Path("state.json").rename("run/checkpoint-10/trainer_state.json")

    trainer.model.lm_head.weight.data.mul_(2)
    trainer.save_model()
    trainer.save_state()
    run("merge run -o final")
    assert_computes("final", trainer.model)

    train(tiny_model("llama"), 15, resume="run/checkpoint-10")
    assert "earlier step" in run("diff run run/checkpoint-15").stderr


def test_accelerates_project_folder():
    project = ProjectConfiguration("project", automatic_checkpoint_naming=True, iteration=9)
    accelerator = Accelerator(cpu=True, project_config=project)
    model = with_base()
    model, _ = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for _ in range(2):
        model.lm_head.weight.data.mul_(2)
        accelerator.save_state()
    run("merge project --base base -o out")
    assert_computes("out", model)


def test_a_checkpoint_of_the_trainer_under_fsdp():
    model = with_base()
    dcp.save({"model": model.state_dict()}, checkpoint_id="run/checkpoint-3/pytorch_model_fsdp_0")
    torch.save({}, "run/checkpoint-3/scheduler.pt")
    shutil.copy("base/config.json", "run/checkpoint-3")
    run("merge run -o out")
    assert_computes("out", model)


def test_lightnings_folders():
    model = with_base()
    folder = Path("lightning_logs/version_0/checkpoints")
    folder.mkdir(parents=True)
    for epoch in [9, 10]:
        model.lm_head.weight.data.mul_(2)
        state = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
        torch.save({"state_dict": state}, folder / f"epoch={epoch}-step={epoch}0.ckpt")
    run("merge lightning_logs --base base -o out")
    assert_computes("out", model)
    Path("lightning_logs/version_1").mkdir()
    refused("inspect lightning_logs", code=COULD_NOT, saying=["2 runs", "version_1"])


# ---- An adapter inside a checkpoint


def adapt(model, **settings):
    config = LoraConfig(**{"r": 3, "lora_alpha": 7, "target_modules": ["q_proj"]} | settings)
    model = get_peft_model(model, config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.2)
    return model


def test_a_trainers_adapter_is_merged_into_the_base():
    trainer = train(adapt(with_base()), 5)
    run("merge run --base base -o out")
    assert_computes("out", trainer.model)
    refused("merge run run -o mean", code=WRONG_USAGE, saying=["adapter", "--base"])
    run("merge run run --base base -o mean")
    run("diff mean out")


@pytest.mark.parametrize("saved", ["whole", "trained", "dcp"])
@pytest.mark.parametrize(
    ("model_type", "changes", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}, {"use_rslora": True}),
        ("qwen2", {}, {"modules_to_save": ["lm_head"], "bias": "all"}),
        ("llama", {}, {"target_modules": ["embed_tokens", "o_proj"]}),
        ("mixtral", {}, {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
    ids=["tied", "modules", "embedding", "experts"],
)
def test_an_adapter_in_a_state_dict(model_type, changes, settings, saved):
    plain = with_base(model_type, **changes)
    model = adapt(copy.deepcopy(plain), **settings)
    state = model.state_dict()
    if saved == "trained":
        state = {name: p.data for name, p in model.named_parameters() if p.requires_grad}
    model.peft_config["default"].save_pretrained("run")
    source = "run/weights"
    if saved == "dcp":
        dcp.save({"model": state}, checkpoint_id=source)
        Path("base/model.safetensors").unlink()
    else:
        torch.save({"state_dict": {f"net.{k}": v for k, v in state.items()}}, source)
    run("merge", source, "--base base -o merged")
    assert_computes("merged", model)
    run("merge", source, "--adapter -o adapter")
    assert_computes(PeftModel.from_pretrained(plain, "adapter"), model)


def test_what_an_adapter_lacks_is_never_guessed():
    model = adapt(with_base())
    torch.save({k: v for k, v in model.state_dict().items() if "lora" in k}, "last.pt")
    for option in ["--base base", "--adapter"]:
        saying = ["lora_alpha", "adapter_config.json"]
        refused("merge last.pt -o out", option, code=CHECK_FAILED, saying=saying)
    model.peft_config["default"].save_pretrained(".")
    refused("merge last.pt -o out", code=WRONG_USAGE, saying=["--base", "--adapter"])
    refused("merge base --adapter -o out", code=WRONG_USAGE, saying=["no LoRA adapter"])
    model.add_adapter("second", LoraConfig(target_modules=["v_proj"]))
    torch.save(model.state_dict(), "last.pt")
    refused("merge last.pt --base base -o out", code=COULD_NOT, saying=["default", "second"])


def modes_of_merge(line):
    shutil.rmtree("out", ignore_errors=True)
    run("merge", line, "-o out", under=shell("umask 022"))
    return [Path(name).stat().st_mode & 0o777 for name in ["out", "out/model.safetensors"]]


@pytest.mark.parametrize("private", ["run", "run/checkpoints", "run/checkpoints/last.ckpt"])
def test_a_private_run_gives_a_private_model(private):
    Path("run/checkpoints").mkdir(parents=True)
    torch.save({"state_dict": with_base().state_dict()}, "run/checkpoints/last.ckpt")
    for path in [Path("run"), *Path("run").rglob("*"), Path("base/config.json")]:
        path.chmod(0o755)
    assert modes_of_merge("run --base base") == [0o755, 0o644]
    Path(private).chmod(0o700)
    wanted = [0o755, 0o600] if private.endswith(".ckpt") else [0o700, 0o644]
    assert modes_of_merge("run --base base") == wanted


@pytest.mark.parametrize("line", ["adapter --base base", "base --lora adapter"])
def test_a_private_adapter_gives_a_private_model(line):
    get_peft_model(with_base(), LoraConfig(target_modules=["q_proj"])).save_pretrained("adapter")
    for path in [Path("adapter"), Path("base"), *Path().glob("*/*.json")]:
        path.chmod(0o755)
    assert modes_of_merge(line) == [0o755, 0o644]
    for path in [Path("adapter"), *Path("adapter").iterdir()]:
        path.chmod(0o700)
    assert modes_of_merge(line) == [0o700, 0o600]
