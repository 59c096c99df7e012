"""`plan` with the training flags: its figures, its verdicts, and the commands that it offers."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from support import tensors
from support.command import (
    CHECK_FAILED,
    COLOTRAIN,
    COULD_NOT,
    WRONG_USAGE,
    assert_mentions,
    metrics,
    refused,
    report,
    run,
    train,
)

GB = 10**9
OPT_6_7B = {
    "model_type": "opt",
    "hidden_size": 4096,
    "ffn_dim": 16384,
    "vocab_size": 50272,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
V100 = "--precision fp16 --micro-batch 1 --seq-len 512 --recompute --device-memory 32GB"
STATE = ("working", "master", "moments", "gradients")
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
on_each_device = pytest.mark.parametrize("device", ["", "--device cuda"])


@pytest.fixture
def opt():
    Path("opt").mkdir()
    Path("opt/config.json").write_text(json.dumps(OPT_6_7B))


@pytest.fixture
def tokens():
    np.random.default_rng(0).integers(0, 100, 2000, dtype=np.uint16).tofile("tokens.bin")


def count_in_transformers(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config).num_parameters()


def in_a_step(plan, tier="device"):
    return plan["memory"]["step"][tier]


def assert_state(plan, parameters, bytes_each):
    """Padding may add a thousandth."""
    for item, size in zip(STATE, bytes_each, strict=True):
        assert parameters * size <= in_a_step(plan)[item] <= parameters * size * 1.001, item


def remedies(*args):
    """The flags offered, by kind, once each command has been pasted and has kept its word."""
    plan = report("plan", *args, code=CHECK_FAILED)
    assert plan["fits"] is False
    for remedy in plan["remedies"]:
        program, *words = shlex.split(remedy["command"])
        pasted = report(*map(Path, words))
        assert (program, pasted["fits"]) == ("coloshard", True)
        assert pasted["peak_bytes"] == remedy["peak_bytes"]
        assert pasted["job_disk_bytes"] == remedy["job_disk_bytes"]
        for tier, budget in pasted["budget_bytes"].items():
            assert budget is None or pasted["peak_bytes"][tier] <= 0.9 * budget + 1
    return {remedy["kind"]: remedy["flags"] for remedy in plan["remedies"]}


@on_each_device
def test_opt_6_7b_fits_eight_32_gb_gpus_at_stage_3(opt, device):
    plan = report("plan opt/config.json --mesh 8 --zero 3", V100, device)
    assert (plan["fits"], plan["remedies"]) == (True, [])
    assert 14 * 6_658_473_984 / 8 < plan["peak_bytes"]["device"] < 32 * GB
    assert plan["peak_bytes"]["disk"] == pytest.approx(14 * 6_658_473_984, rel=1e-3)


@on_each_device
def test_opt_6_7b_does_not_fit_one_gpu_and_32_gb_of_host_memory(opt, device):
    line = f"opt/config.json --mesh 1 {V100} --host-memory 32GB {device}"
    for offload in ["none", "cpu", "auto"]:
        offered = remedies(line, "--offload", offload)
        assert offered["options"] == "--offload disk"
        assert offered["ranks"].startswith("--mesh 4 ")
        host = float(re.search(r"--host-memory ([\d.]+)GB", offered["memory"])[1])
        assert 14 * 6.658 - 32 < 0.9 * host < 100
    plan = report("plan", line, code=CHECK_FAILED)
    short = plan["peak_bytes"]["device"] - 32 * GB
    assert plan["shortfall_bytes"] == {"device": short, "host": 0, "disk": 0}
    text = run("plan", line, code=CHECK_FAILED).stdout
    assert_mentions(text, f"{short / GB:.1f} GB short", plan["remedies"][0]["command"])


@pytest.mark.parametrize(
    ("flags", "bytes_each"),
    [
        ("--zero 0 --precision fp16", (2, 4, 8, 4)),
        ("--zero 1 --precision fp16", (2, 4 / 8, 8 / 8, 4)),
        ("--zero 2 --precision bf16", (2, 4 / 8, 8 / 8, 4 / 8)),
        ("--zero 3 --precision fp16 --global-batch 16", (2 / 8, 4 / 8, 8 / 8, 4 / 8)),
        ("--zero 3 --precision fp16", (2 / 8, 4 / 8, 8 / 8, 0)),
        ("--zero 3 --precision fp32", (4 / 8, 0, 8 / 8, 4 / 8)),
    ],
)
def test_model_state_follows_from_transformers_parameter_count(opt, flags, bytes_each):
    plan = report("plan opt --mesh 8 --device cuda", flags)
    assert_state(plan, count_in_transformers("opt"), bytes_each)
    assert [item for item, word in plan["certainty"].items() if word != "exact"] == ["runtime"]


@pytest.mark.parametrize(
    ("mesh", "in_training", "in_loading"),
    [("8", 384, 7 * 48), ("1x8", 768, 7 * 48), ("2x4", 1536, 7 * 48), ("16", 384, 8 * 48)],
)
def test_nccls_buffers_are_planned(opt, mesh, in_training, in_loading):
    """In MiB, beyond what one GPU takes."""
    alone = in_a_step(report("plan opt --mesh 1 --device cuda"))["runtime"]
    plan = report("plan opt --device cuda --mesh", mesh)
    step, loading = (plan["memory"][phase]["device"]["runtime"] for phase in ["step", "loading"])
    assert (step - alone, loading - step) == (in_training << 20, in_loading << 20)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--mesh 8 --zero 0 --device-memory 35GB", "--zero 2"),
        ("--mesh 8 --zero 0 --device-memory 32GB", "--zero 3"),  # stage 2 would only just fit
        ("--mesh 8 --micro-batch 8 --device-memory 29GB", "--global-batch 64 --micro-batch 4"),
        ("--mesh 8 --seq-len 2048 --device-memory 19GB", "--recompute"),
        ("--mesh 1 --micro-batch 8 --device-memory 125GB", "--offload cpu"),
        (
            "--mesh 8 --precision fp32 --recompute --device-memory 17.3GB",
            "--mesh 1x8 --global-batch 8",
        ),
        ("--mesh 4 --recompute --device-memory 16GB", "--offload auto"),
    ],
)
def test_the_cheapest_change_comes_first(opt, flags, expected):
    assert remedies("opt --device cuda", flags)["options"] == expected


def test_a_command_survives_odd_words(opt):
    source = Path("opt").rename("it's a model")
    assert remedies("--mesh=8 --zero=0 --gpus 8 --device-memory=32GB", source)


def test_budgets_too_small_for_anything_get_larger_ones(opt):
    assert list(remedies("opt --gpus 8 --device-memory 1MB --host-memory 1MB")) == ["memory"]


def test_auto_takes_the_least_tp_that_fits(opt):
    line = "plan opt --zero 0 --device-memory 40GB --recompute --gpus 8 --mesh"
    plan = report(line, "auto")
    assert (plan["mesh"], plan["device"], plan["precision"]) == (
        {"pp": 1, "dp": 2, "ep": 1, "tp": 4},
        "cuda",
        "bf16",
    )
    assert report(line, "4x2", code=CHECK_FAILED)["fits"] is False
    assert report("plan opt --mesh auto --gpus 6 --global-batch 3")["mesh"] == {
        "pp": 1,
        "dp": 3,
        "ep": 1,
        "tp": 2,
    }


def test_host_and_disk_are_counted_by_machine(opt):
    line = "plan opt --mesh 16 --offload cpu --device"
    usual, half = report(line, "cuda"), report(line, "cuda --ranks-per-node 4")
    assert (usual["ranks_per_node"], report(line, "cpu")["ranks_per_node"]) == (8, 16)
    assert usual["peak_bytes"]["device"] == half["peak_bytes"]["device"]
    assert usual["peak_bytes"]["host"] == 2 * half["peak_bytes"]["host"]
    assert usual["peak_bytes"]["disk"] == 2 * half["peak_bytes"]["disk"] > 0
    assert report(line, "cuda --no-save")["peak_bytes"]["disk"] == 0


def test_the_whole_jobs_disk_has_every_checkpoint_and_all_that_is_offloaded(opt):
    line, checkpoint = "plan opt --mesh 32 --device cuda", 14 * 6_658_473_984
    assert report(line)["job_disk_bytes"] == checkpoint
    line += " --save-every 2 --keep-last 2 --offload disk"
    assert report(line)["job_disk_bytes"] == pytest.approx(4 * checkpoint, rel=0.01)
    assert_mentions(run(line).stdout, "for the whole job, on 4 machines: 3 checkpoints and")


def test_a_plan_that_only_just_fits_says_so(opt):
    line = "plan opt --mesh 8 --device cuda --device-memory"
    assert "yes, but with less than a tenth" in run(line, "18GB").stdout
    assert "fits      yes\n" in run(line, "20GB").stdout


def test_models_that_share_the_devices_are_summed(opt):
    line = "plan opt --gpus 8 --mesh 8 --precision fp16 --recompute"
    alone, pair, frozen = report(line), report(line, "--with opt"), report(line, "--frozen opt")
    assert pair["peak_bytes"] == {tier: 2 * size for tier, size in alone["peak_bytes"].items()}
    added = {item: size - in_a_step(alone)[item] for item, size in in_a_step(frozen).items()}
    assert [added[item] for item in STATE] == [in_a_step(alone)["working"], 0, 0, 0]
    assert 0 < added["activations"] < in_a_step(alone)["activations"]
    assert 0 < added["buffers"] < in_a_step(alone)["buffers"]
    assert frozen["certainty"]["activations"] == "estimated"
    assert frozen["peak_bytes"]["disk"] == alone["peak_bytes"]["disk"]
    offered = remedies("opt --with opt --frozen opt --frozen opt --gpus 8 --mesh 8", V100)
    assert offered["options"] == "--offload auto"


@pytest.mark.parametrize("family", ["bloom", "phi", "glm"])
def test_a_family_that_cannot_be_trained_still_has_its_state_planned(family):
    transformers.AutoConfig.for_model(family, hidden_size=2048).save_pretrained(".")
    plan = report("plan config.json --gpus 4 --zero 2")
    assert_state(plan, count_in_transformers("."), (2, 1, 2, 1))
    assert plan["certainty"]["activations"] == "estimated"
    assert in_a_step(plan)["activations"] > 0


def test_an_unknown_model_has_unknown_activations():
    shapes = {"stem.weight": [64, 4, 8, 8], "blocks.0.w": [128, 64], "blocks.1.w": [128, 64]}
    weights = {name: tensors.Tensor.random("F32", shape) for name, shape in shapes.items()}
    tensors.save("in.safetensors", weights)
    plan = report("plan in.safetensors --gpus 2 --zero 2", code=CHECK_FAILED)
    assert_state(plan, 32768, (2, 2, 4, 2))
    assert plan["certainty"]["activations"] == "unknown"
    refused("plan in.safetensors --mesh 1x2 --zero 2", code=WRONG_USAGE, saying=["--mesh 2"])


def test_it_fits_only_if_everything_was_counted():
    tensors.save("in.safetensors", {"w": tensors.Tensor.random("F32", [64, 64])})
    line = "plan in.safetensors --gpus 1 --device-memory"
    plan = report(line, "80GB", code=CHECK_FAILED)
    assert (plan["fits"], plan["remedies"]) == (None, [])
    assert "fits      unknown" in run(line, "80GB", code=CHECK_FAILED).stdout
    assert report(line, "1MB", code=CHECK_FAILED)["fits"] is False
    text = run(line, "1MB", code=CHECK_FAILED).stdout
    assert "it would fit" in text
    assert "It fits" not in text


def test_modules_beyond_a_familys_rules_are_counted_or_unknown():
    sizes = {"n_embd": 256, "n_head": 2, "n_layer": 1, "vocab_size": 10, "num_labels": 64}
    classifier = transformers.GPT2ForSequenceClassification(transformers.GPT2Config(**sizes))
    classifier.save_pretrained("classifier")
    assert_state(
        report("plan classifier --gpus 1 --zero 2"), classifier.num_parameters(), (2, 4, 8, 4)
    )

    config = transformers.GPT2Config(**sizes, add_cross_attention=True)
    transformers.GPT2LMHeadModel(config).save_pretrained("crossing")
    assert report("plan crossing --gpus 1", code=CHECK_FAILED)["fits"] is None


@pytest.mark.parametrize("role", ["", "llama --frozen"])
@pytest.mark.parametrize(("name", "dtype"), [("down_proj_blocks", "U8"), ("up.weight", "F8_E4M3")])
def test_packed_weights_are_not_taken_for_parameters(llama, role, name, dtype):
    weights = {name: tensors.Tensor.random(dtype, [4, 16]), "w": tensors.Tensor.random("F32", [4])}
    tensors.save("in.safetensors", weights)
    refused("plan", role, "in.safetensors --gpus 1", code=COULD_NOT, saying=["quantized"])


def test_only_a_budget_makes_a_training_plan_for_this_machines_device(opt):
    result = run("plan opt --host-memory 1TB --json", env=NO_GPU)
    plan = json.loads(result.stdout)
    assert (plan["training"], plan["device"], plan["precision"]) == (True, "cpu", "fp32")
    assert plan["budget_bytes"] == {"device": None, "host": 1000 * GB, "disk": None}
    assert_mentions(result.stderr, "--device cuda")


def test_without_training_flags_the_peaks_are_those_of_distributing(llama):
    plan = report("plan llama --mesh 2x4")
    assert (plan["training"], plan["fits"]) == (False, True)
    assert plan["peak_bytes"]["device"] == max(plan["bytes_per_rank"])
    assert plan["peak_bytes"]["disk"] == sum(plan["bytes_per_rank"])


def test_plan_has_every_option_of_colotrain():
    def options(*args, **program):
        return set(re.findall(r"^  (--[a-z-]+)", run(*args, **program).stdout, re.MULTILINE))

    assert options("--help", program=COLOTRAIN) - options("plan --help") == {"--version"}


@pytest.mark.parametrize(
    ("flags", "culprit"),
    [
        ("--mesh auto", "--gpus"),
        ("--mesh 2 --gpus 4", "--gpus"),
        ("--mesh 1x8 --zero 1", "meshes of 8 ranks"),
        ("--mesh 2 --global-batch 3", "--global-batch"),
        ("--gpus 5 --global-batch 3", "--global-batch"),
        ("--zero 0 --offload cpu", "--offload"),
        ("--zero 1 --layout storage", "--layout"),
        ("--model llama", "--model"),
        ("--ranks-per-node 0", "--ranks-per-node"),
        ("--with llama " * 8, "--with"),
    ],
)
def test_wrong_usage(llama, flags, culprit):
    refused("plan llama", flags, code=WRONG_USAGE, saying=[culprit])


@pytest.mark.parametrize(
    "flags",
    [
        "--init --seed 3 --precision bf16 --offload disk --recompute --no-save",
        pytest.param("--mesh 2 --zero 2 --global-batch 4 --save-every 1", marks=pytest.mark.mpi),
    ],
)
def test_a_colotrain_line_plans_the_run_that_it_makes(llama, tokens, flags):
    line = f"--model llama --data tokens.bin --out run --steps 2 --seq-len 16 --lr 1e-3 {flags}"
    line += " --device cpu --threads 1 --host-memory 4GB"
    plan = report("plan", line)
    assert not Path("run").exists()
    done = report(line, program=COLOTRAIN)
    for key in ["mesh", "zero", "precision", "global_batch", "micro_batch", "seq_len"]:
        assert plan[key] == done[key]
    assert done["memory"] == plan["memory"]["step"]
    assert metrics("run")[-1]["peak_bytes"]["device"] <= plan["peak_bytes"]["device"]


def test_colotrain_refuses_as_the_plan_does_and_then_runs_as_advised(llama, tokens):
    line = "--model llama --data tokens.bin --out run --steps 1 --device cpu --threads 1"
    line += " --seq-len 64 --micro-batch 8"
    line += f" --device-memory {report('plan', line)['peak_bytes']['device'] - 100_000}"
    shortfall = re.search("no: (.*)", run("plan", line, code=CHECK_FAILED).stdout)[1]
    flags = remedies(line)["options"]
    refused(line, program=COLOTRAIN, code=CHECK_FAILED, saying=[shortfall, flags])
    train(line, flags)
    assert len(metrics("run")) == 1


@pytest.mark.parametrize(
    ("saves", "at_once"),
    [("--no-save", 0), ("--steps 10 --save-every 4", 3), ("--save-every 2 --keep-last 3", 4)],
)
def test_the_disk_holds_every_checkpoint_that_is_kept(opt, saves, at_once):
    def disk(flags):
        return report("plan opt --mesh 1 --zero 3", flags)["peak_bytes"]["disk"]

    assert disk(saves) == at_once * disk("--steps 10")


def test_more_memory_is_asked_for_the_leanest_set_up(opt):
    flags = "plan opt --gpus 8 --seq-len 2048 --global-batch 64 --device-memory 1GB"
    lean = report(flags, "--mesh 8 --recompute", code=CHECK_FAILED)
    plan = report(flags, "--mesh 8 --micro-batch 8", code=CHECK_FAILED)
    offered = report(*shlex.split(plan["remedies"][-1]["command"])[1:])
    assert offered["peak_bytes"]["device"] <= lean["peak_bytes"]["device"]
