"""How long a run lasts, which step it keeps as the best, and what its export is."""

import json
from pathlib import Path

import pytest

from support import tensors
from support.command import (
    COLOTRAIN,
    WRONG_USAGE,
    assert_mentions,
    metrics,
    refused,
    report,
    run,
    snapshot,
    train,
)

# The held-out tokens are random, so at this rate their loss wanders.
BEST = "--eval-data held-out.bin --eval-every 1 --keep-best --keep-last 1 --lr 0.05"
BEST += " --schedule constant --threads 1"


def saved_steps(folder="run"):
    return {int(path.name.removeprefix("step-")) for path in Path(folder).glob("step-*")}


def best_logged(after=0, folder="run"):
    lines = [line for line in metrics(folder, "eval.jsonl") if line["step"] > after]
    return min(lines, key=lambda line: line["loss"])


def test_epochs_count_samples_through_resumes(job):
    def steps(*arguments):
        return report(job, "--resume auto", *arguments, program=COLOTRAIN)["step"]

    assert steps("--epochs 0.4 --global-batch 25") == 2  # of 125 samples
    assert steps() == 2
    assert steps("--epochs 1") == 5
    assert steps("--epochs 2 --global-batch 60") == 7
    assert steps("--steps 8") == 8
    assert steps() == 8
    assert steps("--epochs 3") == 9
    saying = ["--steps conflicts with --epochs"]
    refused(job, "--steps 1 --epochs 1", program=COLOTRAIN, code=WRONG_USAGE, saying=saying)


@pytest.mark.parametrize("ranks", ["", pytest.param("--mesh 1x2", marks=pytest.mark.mpi)])
def test_the_best_step_outlives_pruning_and_a_resume(job, ranks):
    train(job, BEST, ranks, "--steps 8")
    assert saved_steps() == {best_logged()["step"], 8}
    result = report("--resume auto --out run --steps 10 --save-every 1", program=COLOTRAIN)
    best = best_logged()
    assert best["step"] < 8, "the resume has to remember it"
    assert saved_steps() == {best["step"], 10}
    path = f"run/step-{best['step']}"
    assert result["best"] == {"step": best["step"], "loss": best["loss"], "checkpoint": path}
    assert_mentions(run("merge run --best -o best").stderr, path)
    run("merge", path, "-o named")
    assert snapshot("best") == snapshot("named")


def test_a_best_step_that_no_longer_compares_is_forgotten(job):
    assert "merge run --best" in train(job, BEST, "--steps 8").stdout
    best = best_logged()["step"]
    train("--resume run --out branch --steps 10")
    assert saved_steps("branch") == {best_logged(8, "branch")["step"], 10}
    Path("held-out.bin").write_bytes(Path("tokens.bin").read_bytes()[-82:])
    assert_mentions(train("--resume auto --out run --steps 11").stderr, f"step-{best} no longer")
    assert saved_steps() == {best_logged(8)["step"], 11}
    train("--resume auto --out run --steps 12 --no-keep-best")
    assert saved_steps() == {12}
    refused("merge run --best -o best", code=WRONG_USAGE, saying=["run/step-12", "--keep-best"])


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ("--keep-best", "--eval-data"),
        ("--keep-best --eval-data held-out.bin", "--eval-every"),
        ("--keep-best --no-save", "--no-save"),
        ("--min-lr 1", "--min-lr is from 0 to --lr"),
        ("--warmup 1.5", "a share below 1"),
        ("--epochs 0", "--epochs"),
    ],
)
def test_options_that_cannot_hold(job, options, saying):
    refused(job, options, program=COLOTRAIN, code=WRONG_USAGE, saying=[saying])


@pytest.mark.parametrize(
    ("base", "precision", "name"),
    [("bf16", "fp32", "bfloat16"), ("fp32", "bf16", "float32"), ("fp16", "bf16", "float16")],
)
def test_an_export_has_its_bases_dtype_and_not_its_card(job, base, precision, name):
    run(f"merge gpt2 --dtype {base} -o base")
    Path("base/README.md").write_text("Scores of the base")
    Path("base/LICENSE").write_text("Terms")
    train(job.replace("gpt2", "base"), "--steps 1 --lr 0.01 --precision", precision)
    train("--resume auto --out run --steps 2")
    assert_mentions(run("merge run -o out").stderr, name, "README.md")
    assert {"LICENSE", "README.md"} & snapshot("out").keys() == {"LICENSE"}
    config = json.loads(Path("out/config.json").read_text())
    assert config.get("dtype", config.get("torch_dtype", name)) == name

    run("merge run --dtype fp32 --include README.md -o masters")
    assert Path("masters/README.md").exists()
    run(f"merge masters --dtype {base} -o rounded-once")
    assert tensors.load_folder("out") == tensors.load_folder("rounded-once")
