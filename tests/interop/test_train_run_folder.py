"""The steps in a run's folder: which are kept, which are refused, and who reads them."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from support import parity, tensors
from support.command import (
    CHECK_FAILED,
    COLOTRAIN,
    COULD_NOT,
    HANG_SECONDS,
    assert_mentions,
    assert_verifies,
    attempt,
    command_line,
    metrics,
    mpirun,
    problems,
    refused,
    run,
    saved_state,
    shell,
    snapshot,
    train,
)
from support.edits import flip_bit
from support.parity import on_ranks
from support.vocabulary import prose, save_tokenizer

JOB = f"{parity.job()} --global-batch 4 --seq-len 8 --lr 1e-3 --schedule constant"
ONE_RANK_A_HOST = [*mpirun(2), *shell("cd host-$OMPI_COMM_WORLD_RANK")]


@pytest.fixture(autouse=True)
def inputs(scratch):
    parity.save_model("gpt2")
    parity.write_tokens()


def steps_in(folder="run"):
    return sorted(int(path.name.removeprefix("step-")) for path in Path(folder).glob("step-*"))


def losses(folder="run"):
    return [step["loss"] for step in metrics(folder)]


@pytest.mark.parametrize("ranks", ["", on_ranks("--mesh 2")])
def test_keep_last_may_prune_the_step_that_was_resumed(ranks):
    """With the model gone too, the config and the tokenizer have to pass from step to step."""
    save_tokenizer("model", 101)
    Path("text.txt").write_text(prose(500))
    side_files = {path.name: path.read_bytes() for path in Path("model").glob("*.json")}
    job = [JOB, "--data text.txt --save-every 1", ranks]
    train(*job, "--steps 12 --out whole --keep-last 3")
    assert steps_in("whole") == [10, 11, 12]
    train(*job, "--steps 2 --resume auto")
    shutil.rmtree("model")
    train(*job, "--steps 12 --resume auto --keep-last 1")
    assert steps_in() == [12]
    assert not list(Path("run").glob(".*"))
    assert saved_state("run/step-12") == saved_state("whole/step-12")
    run("merge run -o merged")
    assert {name: Path("merged", name).read_bytes() for name in side_files} == side_files


def test_a_run_means_its_last_step_by_number():
    train(JOB, "--steps 10 --save-every 9")
    for source, out in [("run", "last"), ("run/step-10", "ten"), ("run/step-9", "nine")]:
        run("merge", source, "-o", out)
    assert snapshot("last") == snapshot("ten") != snapshot("nine")
    assert tensors.load_folder("last").keys() == tensors.load_folder("model").keys()
    train(JOB, "--steps 11 --resume run --out next")
    assert [step["step"] for step in metrics("next")] == [11]


def test_going_back_to_an_earlier_step_needs_overwrite():
    train(JOB, "--steps 6 --save-every 2")
    before, args = losses(), [JOB, "--steps 3 --resume run/step-2"]
    refused(*args, program=COLOTRAIN, code=COULD_NOT, saying=["step-6", "--overwrite"])
    train(*args, "--overwrite")
    assert (steps_in(), losses()) == ([2, 3], before[:3])


def test_overwrite_leaves_no_step_of_the_old_run_among_the_new():
    train(JOB, "--steps 7 --save-every 1")
    train(JOB, "--steps 6 --save-every 2 --resume run/step-1 --overwrite")
    assert steps_in() == [1, 2, 4, 6]
    train(JOB, "--steps 6 --save-every 3 --overwrite")
    assert steps_in() == [3, 6]


def test_a_step_from_elsewhere_does_not_replace_its_namesake():
    train(JOB, "--steps 2")
    train(JOB, "--steps 2 --out other --lr 1e-2")
    before = snapshot("run/step-2")
    result = train(JOB, "--steps 2 --resume other", code=COULD_NOT)
    assert_mentions(result.stderr, "step-2", "--overwrite")
    assert snapshot("run/step-2") == before


def test_other_work_in_a_step_is_never_removed():
    train(JOB, "--steps 2 --save-every 1")
    run("merge run/step-1 -o export")
    shutil.copytree("export", "theirs/export")
    shutil.copy("export/model.safetensors", "theirs")
    Path("theirs/exp_avg").mkdir()
    for name in ["README.md", ".scores", "exp_avg/norms.csv"]:
        Path("theirs", name).write_text("mine")
    shutil.copytree("theirs", "run/step-1", dirs_exist_ok=True)
    args = [JOB, "--steps 3 --overwrite"]
    refused(*args, program=COLOTRAIN, code=COULD_NOT, saying=["run/step-1/", "move it"])
    train(JOB, "--steps 3 --resume auto --keep-last 1")
    assert steps_in() == [1, 3]
    assert snapshot("run/step-1") == snapshot("theirs")
    assert not list(Path("run").glob(".*"))
    refused(*args, program=COLOTRAIN, code=COULD_NOT, saying=["run/step-1/", "move it"])


@pytest.mark.parametrize("ranks", ["", on_ranks("--mesh 2")])
@pytest.mark.parametrize("damage", ["flipped bit", "another step's file", "lost file"])
def test_a_damaged_step_is_refused(damage, ranks):
    train(JOB, "--steps 2 --save-every 1", ranks)
    name = f"exp_avg/rank-0000{1 if ranks else 0}-part-1.safetensors"
    if damage == "flipped bit":
        flip_bit(f"run/step-2/{name}")
    elif damage == "lost file":
        os.remove(f"run/step-2/{name}")
    else:
        shutil.copy(f"run/step-1/{name}", f"run/step-2/{name}")
    args = [JOB, "--steps 4 --resume auto --keep-last 1"]
    refused(*args, program=COLOTRAIN, code=CHECK_FAILED, saying=[f"step-2/{name}"])
    assert_mentions("\n".join(problems("run")), f"step-2/{name}")


def test_weights_alone_cannot_be_resumed():
    refused(JOB, "--resume model", program=COLOTRAIN, code=2, saying=["optimizer", "--model"])


@pytest.mark.parametrize("fault", ["kill", "fail"])
@pytest.mark.parametrize("call", ["write", "sync", "rename"])
def test_the_only_good_step_survives_a_fault_anywhere_in_a_save(faulty_storage, call, fault):
    train(JOB, "--steps 3 --out whole")
    train(JOB, "--steps 1 --out first")
    args = [JOB, "--steps 3 --save-every 1 --keep-last 1 --resume auto --threads 1"]
    failures = 0
    for at in [1, 2, 3, 4, 6, 9, 14, 20]:
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree("first", "run")
        result = attempt(*args, program=COLOTRAIN, env=faulty_storage(call, fault, at))
        failures += result.returncode != 0
        assert_verifies(f"run/step-{steps_in()[-1]}")
        train(*args)
        assert saved_state("run/step-3") == saved_state("whole/step-3"), at
        assert losses() == losses("whole"), at
    assert failures >= 3


def test_a_killed_save_is_cleared_away_even_if_its_step_is_not_saved_again(faulty_storage):
    attempt(JOB, "--steps 1", program=COLOTRAIN, env=faulty_storage("write", "kill", 3))
    assert list(Path("run").glob(".step-1.partial-*"))
    train(JOB, "--steps 2 --resume auto")
    assert not list(Path("run").glob(".*"))


def test_a_second_trainer_is_turned_away_from_a_folder_in_use():
    line = command_line(JOB, "--steps 1000000000 --quiet", program=COLOTRAIN)
    with subprocess.Popen(line, stderr=subprocess.DEVNULL) as first:
        try:
            deadline = time.monotonic() + HANG_SECONDS
            while not Path("run/metrics.jsonl").exists():
                assert first.poll() is None and time.monotonic() < deadline
                time.sleep(0.01)
            result = train(JOB, "--steps 1 --resume auto --overwrite", code=COULD_NOT)
            assert_mentions(result.stderr, "run", "another trainer")
        finally:
            first.terminate()
    (last,) = steps_in()
    assert [step["step"] for step in metrics("run")] == list(range(1, last + 1))


@pytest.mark.mpi
def test_hosts_that_share_no_disk_resume_from_the_newest_step_that_all_have():
    run("distribute model --mesh 2 -o shards")
    job = [JOB, "--model shards --save-every 2 --resume auto"]
    train(*job, "--steps 6")
    for rank in range(2):
        Path(f"host-{rank}").mkdir()
        run(f"distribute model --mesh 2 --ranks {rank}-{rank} -o host-{rank}/shards")
    shutil.copy("tokens.bin", "host-0")

    train(*job, "--steps 4", under=ONE_RANK_A_HOST)
    assert not list(Path("host-1").rglob("rank-00000*"))
    shutil.rmtree("host-1/run/step-4")  # as if that host had died while saving
    train(*job, "--steps 6 --keep-last 2", under=ONE_RANK_A_HOST)
    assert losses("host-0/run") == losses()
    for host in ["host-0", "host-1"]:
        assert steps_in(f"{host}/run") == [4, 6]
        shutil.copytree(f"{host}/run/step-6", "gathered", dirs_exist_ok=True)
    assert saved_state("gathered") == saved_state("run/step-6")


@pytest.mark.mpi
def test_a_rank_on_the_same_mesh_reads_only_its_own_shards():
    """Each rank runs in a folder where the other ranks' shards, headers too, are all zeros."""
    train(JOB, "--steps 2 --save-every 1 --mesh 2x2 --precision bf16")
    for rank in range(4):
        step = shutil.copytree("run/step-1", Path(f"host-{rank}/step"))
        for path in step.rglob("rank-*.safetensors"):
            if not path.name.startswith(f"rank-{rank:05}"):
                path.write_bytes(bytes(path.stat().st_size))
    under = [*mpirun(4), *shell("cd host-$OMPI_COMM_WORLD_RANK")]
    args = [
        JOB,
        "--steps 2 --precision bf16 --resume step --no-save --data",
        Path.cwd() / "tokens.bin",
    ]
    train(*args, under=under)
    assert losses("host-0/run") == losses()[1:]
