"""LoRA in colotrain, against PEFT from the same factors."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from support import parity, reference
from support.chat import CHATML, WITH_PYTHON, save_chat_tokenizer, turns, write_lines
from support.command import (
    COLOTRAIN,
    COULD_NOT,
    WRONG_USAGE,
    assert_verifies,
    listed,
    metrics,
    refused,
    report,
    run,
    saved_state,
    train,
)
from support.edits import editing_json
from support.parity import assert_steps_match, colotrain, job, on_ranks
from support.reference import Recipe

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")

RECIPE = Recipe(steps=5, lr=3e-3, clip=0.2)
LLAMA_RUN = f"{job()} {RECIPE.flags()} --lora-rank 4"


def save_adapter(folder="start", **settings):
    """PEFT's own, for `model`. Its B is not zero, so that every product shows from the first step.
    The scale is no power of two, and dp 3 does not divide the rank."""
    torch.manual_seed(1)
    settings = {"r": 5, "lora_alpha": 3, "target_modules": "all-linear"} | settings
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
    peft.get_peft_model(reference.load("model"), config).save_pretrained(folder)


def train_with_peft(samples, recipe=RECIPE, adapter="start"):
    def wrap(model):
        return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)

    return reference.train("model", samples, recipe, wrap=wrap)


def export(source="run", folder="adapter"):
    shutil.rmtree(folder, ignore_errors=True)
    run(f"merge {source} --adapter -o {folder}")
    return load_file(f"{folder}/adapter_model.safetensors")


def assert_factors_match(expected, precision="fp32"):
    factors = export()
    names = {name.replace(".default", ""): name for name in expected.weights}
    assert factors.keys() == names.keys()
    for name, factor in factors.items():
        wanted, initial = expected.weights[names[name]], expected.initial[names[name]]
        assert factor.dtype == torch.float32
        tolerance = parity.TOLERANCES[precision]["weights"]
        assert (factor - wanted).norm() <= tolerance * (wanted - initial).norm(), name


@pytest.mark.parametrize(
    ("variant", "settings", "strategies"),
    [
        on_ranks(
            "llama",
            {},
            [
                "--mesh 1 --micro-batch 2",
                "--mesh 3 --zero 0",
                "--mesh 2x2 --zero 1 --recompute",
                "--mesh 2 --zero 2 --offload cpu",
                "--mesh 3 --offload disk --micro-batch 2",
                "--mesh 2 --precision bf16 --micro-batch 3 --offload cpu",
                "--mesh 2 --precision fp16 --zero 1 --loss-scale 1024",
            ],
        ),
        on_ranks("gpt2", {}, ["--mesh 2x2"]),
        ("gpt2", {"target_modules": ["attn.c_proj", "c_fc"], "use_rslora": True}, ["--mesh 1"]),
        on_ranks("opt-350m", {}, ["--mesh 2x2 --zero 2"]),
        on_ranks("phi3", {}, ["--mesh 1x4"]),  # fused projections, with repeated heads inside
        on_ranks("neox-partial", {}, ["--mesh 1x2 --recompute"]),
        ("gemma3", {"target_modules": ["k_proj", "down_proj"]}, ["--mesh 1"]),
    ],
)
def test_follows_peft(variant, settings, strategies):
    parity.save_model(variant)
    save_adapter(**settings)
    expected = train_with_peft(parity.write_tokens())
    assert max(step["grad_norm"] for step in expected.steps) > RECIPE.clip
    for options in strategies:
        precision = next((word for word in ["bf16", "fp16"] if word in options), "fp32")
        assert_steps_match(colotrain(RECIPE, "--lora start", options), expected.steps, precision)
        assert_factors_match(expected, precision)
    assert_verifies("run")  # The ranks of tp still have equal factors.


@pytest.mark.mpi
def test_new_factors_resumed_on_another_mesh_and_exported():
    parity.save_model("gpt2")
    samples, recipe = parity.write_tokens(), replace(RECIPE, steps=20)
    still = replace(recipe, steps=1, lr=0)
    colotrain(still, "--lora-rank 8 --mesh 3 --offload cpu --precision bf16")
    start = export(folder="start")
    for name, factor in start.items():
        bound = factor.shape[1] ** -0.5 if "lora_A" in name else 0
        assert 0.9 * bound <= factor.max() <= bound and -bound <= factor.min() <= -0.9 * bound
    assert len({factor[0, 0].item() for factor in start.values()}) == len(start) // 2 + 1
    colotrain(replace(still, seed=1), "--lora-rank 8")
    assert not any(f.equal(start[name]) for name, f in export().items() if "lora_A" in name)

    colotrain(recipe, "--lora-rank 8 --mesh 2x2 --steps 8")
    train("--resume auto --out run --device cpu --mesh 3 --zero 1 --steps 20")
    expected = train_with_peft(samples, recipe)
    assert_steps_match(metrics("run"), expected.steps)
    assert_factors_match(expected)
    assert listed("inspect run").keys() == start.keys()

    config = peft.PeftConfig.from_pretrained("adapter")
    assert (config.r, config.lora_alpha) == (8, 16)
    assert config.base_model_name_or_path == str(Path("model").resolve())
    run("merge run -o merged")
    tokens = torch.tensor([samples[0][0]])
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")(tokens).logits
    torch.testing.assert_close(reference.load("merged")(tokens).logits, adapted, atol=1e-4, rtol=0)
    assert (reference.load("model")(tokens).logits - adapted).abs().max() > 0.01


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return parity.save_model("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture
def model(llama):
    shutil.copytree(llama, "model")
    parity.write_tokens()


def test_a_resume_is_exact_and_keeps_the_files_of_its_step(model):
    Path("model/notes.txt").write_text("mine")
    options = f"{LLAMA_RUN} --precision bf16 --include notes.txt --resume auto"
    train(options, "--out whole")
    train(options, "--steps 2")
    train(options)
    assert saved_state("run/step-5") == saved_state("whole/step-5")
    assert Path("run/step-5/notes.txt").exists()


def test_a_moved_base_is_named_and_another_is_refused(model):
    train(LLAMA_RUN, "--steps 1")
    run("merge run -o before")
    Path("model").rename("moved")
    resume = "--resume auto --out run --device cpu --steps 2"
    refused(resume, program=COLOTRAIN, code=WRONG_USAGE, saying=["no longer there", "--model"])
    refused("merge run -o merged", code=WRONG_USAGE, saying=["no longer there", "--base"])

    shutil.copytree("moved", "model")
    weights = load_file("moved/model.safetensors")
    weights["model.norm.weight"] += 0.01
    save_file(weights, "model/model.safetensors")
    refused(resume, program=COLOTRAIN, code=COULD_NOT, saying=["weights differ"])
    refused("merge run -o merged", code=COULD_NOT, saying=["weights differ"])
    run("merge model --lora run/step-1 -o on-another")
    with editing_json(Path("model/config.json")) as config:
        config["rms_norm_eps"] = 0.1
    refused(resume, program=COLOTRAIN, code=COULD_NOT, saying=["config differs"])

    run("distribute moved --mesh 2 --compress -o shards")
    run("merge run --base shards -o after")
    run("diff before after")
    train(resume, "--model shards")
    run("merge run -o merged")  # The new step knows the new place.


def test_an_adapter_brings_its_template_and_a_resume_keeps_it(model):
    save_adapter()
    save_chat_tokenizer("model", 101)
    template = CHATML.replace("{{ m.content }}", "{{ m.content }} do")
    Path("start/chat_template.jinja").write_text(template)
    Path("start").chmod(0o700)
    write_lines("a.jsonl", [{"messages": turns("ba", "de")}])
    for name in "coloshard", "json", "linecache":  # which must not be imported from here
        Path(f"{name}.py").write_text("raise SystemExit(9)")
    options = f"{job(data='a.jsonl')} --lora start --seq-len 48 --resume auto --show-samples 1"
    assert "[[de do<|im_end|>" in train(options, "--steps 1", env=WITH_PYTHON).stdout
    assert Path("run/step-1").stat().st_mode & 0o077 == 0
    Path("model/chat_template.jinja").write_text("changed")
    resumed = train(options, "--steps 2", env={"COLOSHARD_PYTHON": "absent"})
    assert "[[de do<|im_end|>" in resumed.stdout
    run("merge run -o merged")
    assert Path("merged/chat_template.jinja").read_text() == template
    assert Path("merged/tokenizer.json").exists()


def test_an_export_has_the_dtype_of_the_first_base_and_no_card(model):
    Path("model/README.md").write_text("Scores of the base")
    run("merge model --dtype fp16 -o half")
    train(job("half", out="first"), "--steps 1 --seq-len 16")
    stages = ["half --lora-rank 2", "first --lora-rank 2 --precision fp16", "first"]
    for number, stage in enumerate(stages):
        base, _, options = stage.partition(" ")
        train(job(base, out=f"run-{number}"), "--steps 1 --seq-len 16", options)
        run(f"merge run-{number} -o out-{number}")
        weights = load_file(f"out-{number}/model.safetensors")
        assert {weight.dtype for weight in weights.values()} == {torch.float16}, stage
        assert not Path(f"out-{number}/README.md").exists()


def test_refusals(model):
    train(LLAMA_RUN, "--steps 1")
    train(job(out="full"), "--steps 1 --seq-len 16")
    new, resume = job(out="new"), "--resume auto --device cpu --steps 2 --out"
    for options, saying in {
        f"{new} --lora-rank 4 --lora-targets q_proj,query": ['"query"', "down_proj,gate_proj"],
        f"{new} --lora-rank 4 --lora-targets lm_head": ['"lm_head"'],
        f"{new} --lora-rank 4 --lora-targets ,": ["--lora-targets"],
        f"{new} --lora-rank 5000": ["4096"],
        f"{new} --lora-alpha 4": ["need --lora-rank"],
        f"{new} --lora-rank 4 --init": ["--init"],
        f"{new} --lora run --lora-rank 8": ["cannot change"],
        f"{new} --model run": ["adapter", "--lora"],
        f"{resume} run --lora-rank 8": ["--lora-rank 4", "cannot change"],
        f"{resume} run --lora-alpha 1": ["cannot change"],
        f"{resume} run --lora-targets q_proj": ["cannot change"],
        f"{resume} full --lora-rank 4": ["without LoRA"],
    }.items():
        refused(options, program=COLOTRAIN, code=WRONG_USAGE, saying=saying)
    save_adapter(modules_to_save=["norm"])
    refused(new, "--lora start", program=COLOTRAIN, code=COULD_NOT, saying=["norm", "no factor"])


def test_the_default_rate_suits_lora(model):
    for options, rate in [("", 2e-4), ("--lr 2e-5", 2e-5)]:
        train(job(), "--lora-rank 2 --steps 1 --seq-len 16 --overwrite", options)
        assert metrics("run")[0]["lr"] == rate


def test_frozen_weights_have_no_state_and_plan_knows(model):
    options = "--lora-rank 64 --lora-targets q_proj --precision bf16 --seq-len 16 --device cpu"
    ran = report(job(), options, "--steps 1", program=COLOTRAIN)
    config = json.loads(Path("model/config.json").read_text())
    factors = config["num_hidden_layers"] * 2 * 64 * config["hidden_size"]
    assert ran["lora"]["parameters"] == factors
    state = ran["memory"]["device"]
    assert [state[item] / factors for item in ["master", "moments", "gradients"]] == [4, 8, 4]
    for plan in [report("plan model", options), report("plan --resume run --device cpu")]:
        assert plan["memory"]["step"]["device"] == state
        assert plan["peak_bytes"]["disk"] == 14 * factors
    estimated = report("plan model --mesh pp=2", options)  # which colotrain does not run
    assert estimated["memory"]["step"]["device"]["moments"] == 8 * factors // 2
