"""colotrain refuses wrong options, data and launches, and says where the fault is."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from support.command import (
    CHECK_FAILED,
    COLOTRAIN,
    COULD_NOT,
    WRONG_USAGE,
    assert_mentions,
    mpirun,
    refused,
    report,
    run,
    train,
)
from support.vocabulary import save_tokenizer

ON_TWO_RANKS = pytest.param("--mesh 2", marks=pytest.mark.mpi)


def fails(*args, code, saying, **options):
    """One line of stderr explains the failure, and nothing was trained."""
    result = train(*args, code=code, **options)
    (message,) = [line for line in result.stderr.splitlines() if line.startswith("colotrain: ")]
    assert_mentions(message, *saying)
    assert not list(Path().glob("run/*"))
    assert result.stdout == ""
    return result


def test_the_manual_has_every_option_of_the_help():
    options = set(re.findall(r"^  (--[a-z-]+)", train("--help").stdout, re.MULTILINE))
    manual = (Path(__file__).parents[2] / "docs" / "training.md").read_text()
    assert options - set(re.findall(r"`(--[a-z-]+)", manual)) == {"--help", "--version"}


def test_version_and_no_arguments():
    assert train("--version").stdout.split() == ["colotrain", run("--version").stdout.split()[1]]
    assert "examples:" in train(code=WRONG_USAGE).stderr


@pytest.mark.parametrize(
    "words",
    [
        *["--steps 0", "--steps 1.5", "--steps 99999999999999999999", "--steps", "--warmup -1"],
        *["--zero 4", "--precision fp8", "--device tpu", "--mesh 2x", "--schedule step"],
        *["--global-batch 0", "--micro-batch -1", "--seq-len 8k", "--threads 0", "--seed -1"],
        *["--lr nan", "--lr -1e-4", "--eps 0", "--clip inf", "--loss-scale 0", "--dropout 1"],
        *["--betas 0.9", "--betas 0.9,1", "--weight-decay x", "--keep-last 0", "--recompute=1"],
        *["--no-save --save-every 2", "--no-save --keep-last 2", "--eval-every 2"],
        *["--unknown", "stray"],
    ],
)
def test_a_wrong_option_is_named(words):
    name = re.split("[ =]", words)[0]
    arguments = "--model gpt2 --data tokens.bin --out run"
    refused(arguments, words, program=COLOTRAIN, code=WRONG_USAGE, saying=[name, "--help"])


@pytest.mark.parametrize("name", ["--model", "--out", "--resume"])
def test_two_inputs_or_outputs_for_one_option_are_refused(job, name):
    saying = [name, "twice", "first", "second"]
    others = re.sub(rf"{name} \S+", "", job)
    words = [others, name, f"first {name}=second"]
    refused(*words, program=COLOTRAIN, code=WRONG_USAGE, saying=saying)
    refused("plan", *words, code=WRONG_USAGE, saying=saying)


@pytest.mark.parametrize(
    "line",
    [
        "merge gpt2 -o a --output b",
        "merge gpt2 -o a --lora one --lora two",
        "merge gpt2 -o a --base gpt2 --base other",
        "distribute gpt2 -o a --mesh 2 --layout one.json --layout storage",
        "distribute gpt2 -o a --mesh 2 --ranks 0 --ranks 1",
    ],
)
def test_coloshard_refuses_them_too(gpt2, line):
    refused(line, code=WRONG_USAGE, saying=["twice"])


def test_several_files_of_data_add_up_but_each_counts_once(job):
    def samples(*words):
        return json.loads(train(job, "--steps 1 --no-save --json --overwrite", *words).stdout)[
            "samples"
        ]

    both = samples("--data=tokens.bin --data=held-out.bin")
    assert both == samples() + samples("--data held-out.bin")


def test_a_later_setting_wins_and_the_same_path_may_be_repeated(job):
    assert report(job, "--steps 5 --data=tokens.bin --steps 1", program=COLOTRAIN)["step"] == 1


@pytest.mark.parametrize("missing", ["--model", "--data", "--out"])
def test_a_missing_option_is_named_in_json_too(missing):
    words = [f"{name} x" for name in ["--model", "--data", "--out"] if name != missing]
    assert missing in report(*words, program=COLOTRAIN, code=WRONG_USAGE)["error"]


@pytest.mark.mpi
def test_a_batch_that_the_mesh_does_not_divide(job):
    fails(job, "--mesh 3 --global-batch 8", code=WRONG_USAGE, saying=["batch", "8", "3"])


@pytest.mark.parametrize("ranks", ["", ON_TWO_RANKS])
def test_a_token_outside_the_vocabulary(job, ranks):
    tokens = np.fromfile("tokens.bin", "<u2")
    tokens[777] = 4321
    tokens.tofile("tokens.bin")
    saying = ["tokens.bin", "4321|4,321", "777|778", "101"]
    result = fails(job, ranks, code=CHECK_FAILED, saying=saying)
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize("file", ["tokens.bin", "held-out.bin"])
def test_too_little_data(job, file):
    os.truncate(file, 2 * 8)
    saying = [file, "too little", "8 tokens", "9"]
    fails(job, "--eval-data held-out.bin", code=WRONG_USAGE, saying=saying)


def test_a_bad_jsonl_line(job):
    save_tokenizer("gpt2", 101)
    good = '{"text": "ba de fi go"}\n'
    Path("data.jsonl").write_text(good * 6 + '{"text": "ba\n' + good)
    fails(job, "--data data.jsonl", code=CHECK_FAILED, saying=["data.jsonl", "line 7"])


@pytest.mark.mpi
@pytest.mark.parametrize("started", [1, 3])
def test_a_launcher_of_the_wrong_size(job, started):
    saying = ["dp=2,tp=1", f"{started} were|{started} was"]
    fails(job, "--mesh 2", under=mpirun(started), code=WRONG_USAGE, saying=saying)


@pytest.mark.mpi
def test_cpu_ranks_without_mpirun(job):
    saying = ["mpirun", "PATH", "--mesh 1"]
    fails(job, "--mesh 2", env={"PATH": os.getcwd()}, code=COULD_NOT, saying=saying)


@pytest.mark.mpi
def test_a_failure_of_mpirun_itself_shows_its_words(job):
    env = {"OMPI_MCA_plm": "absent"}
    result = fails(job, "--mesh 2", env=env, code=COULD_NOT, saying=["mpirun failed"])
    assert "absent" in result.stderr


@pytest.mark.parametrize("mesh", ["1", "2"])
def test_cuda_does_not_fall_back(job, mesh):
    env = {"CUDA_VISIBLE_DEVICES": ""}
    fails(job, "--device cuda --mesh", mesh, env=env, code=COULD_NOT, saying=["cuda|gpu"])


def test_an_earlier_run_is_replaced_only_on_request(job):
    train(job, "--steps 3")
    saying = ["--resume", "--overwrite"]
    refused(job, "--steps 2", program=COLOTRAIN, code=COULD_NOT, saying=saying)
    train(job, "--steps 2 --overwrite")
    assert [path.name for path in Path("run").glob("step-*")] == ["step-2"]
    shutil.rmtree("gpt2")
    train(job.replace("--model gpt2", ""), "--steps 3 --resume auto")


def test_options_that_may_not_be_meant_get_a_note(llama):
    np.arange(100, dtype="<u2").tofile("tokens.bin")
    command = "--model llama --data tokens.bin --out run --seq-len 8 --resume auto"
    first = train(command, "--steps 1 --precision bf16 --global-batch 2 --lr 0.5")
    assert "note" not in first.stderr
    resumed = train(
        command,
        "--steps 2 --warmup 3 --loss-scale 8 --offload-dir scratch",
        "--global-batch 1 --lr 0.1 --precision fp32",
    )
    changes = "--global-batch 2; this run has 1", "--lr 0.5", "--precision bf16"
    assert_mentions(resumed.stderr, *changes, "--warmup", "--loss-scale", "--offload-dir")
