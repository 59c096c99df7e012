"""Stopping a run, and runs that lose a rank, their parent or their log."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from support.command import (
    COLOTRAIN,
    COULD_NOT,
    assert_mentions,
    assert_verifies,
    command_line,
    metrics,
    mpirun,
    train,
)

ENDLESS = "--steps 1000000000 --quiet"
TWO = "--mesh 2"
ONE_AND_TWO_RANKS = pytest.mark.parametrize("ranks", ["", pytest.param(TWO, marks=pytest.mark.mpi)])
LOG = Path("run/metrics.jsonl")


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def parents():
    """Maps each running process to its parent."""
    found = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            state, parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                found[int(pid)] = int(parent)
    return found


def descendants(pid):
    children = [child for child, parent in parents().items() if parent == pid]
    return [found for child in children for found in [child, *descendants(child)]]


@contextlib.contextmanager
def training(*args, under=(), env=None):
    """An endless run in a process group of its own, once it has taken a step. It has to take all
    of its processes with it."""
    with subprocess.Popen(
        [*map(str, under), *command_line(ENDLESS, *args, program=COLOTRAIN)],
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            wait_until(lambda: LOG.exists() or process.poll() is not None)
            assert process.poll() is None, process.stderr.read()
            started = descendants(process.pid)
            yield process
            wait_until(lambda: parents().keys().isdisjoint(started), seconds=10)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def last_words(process, seconds=60):
    return process.communicate(timeout=seconds)[1].replace("[fault injected]\n", "")


def assert_stopped_and_saved(message):
    step = metrics("run")[-1]["step"]
    assert_mentions(message, f"after step {step} ", f"run/step-{step}", "--resume auto")
    assert_verifies(f"run/step-{step}")
    assert Path("run/loss.svg").exists()
    return step


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_saves_the_step_and_the_run_resumes(job, number):
    with training(job) as process:
        process.send_signal(number)
        step = assert_stopped_and_saved(last_words(process))
    assert process.returncode == -number
    train(job, f"--resume auto --steps {step + 2}")
    assert [line["step"] for line in metrics("run")] == list(range(1, step + 3))


@ONE_AND_TWO_RANKS
def test_a_stop_does_not_wait_for_an_evaluation(job, ranks):
    train(job, "--steps 1")
    LOG.unlink()
    with open("held-out.bin", "wb") as file:
        file.truncate(20_000_000)
    with training(job, ranks, "--resume auto --eval-data held-out.bin --eval-every 1") as process:
        process.terminate()
        assert assert_stopped_and_saved(last_words(process)) == 2
    assert not Path("run/eval.jsonl").exists()


def test_a_stop_honours_no_save(job):
    with training(job, "--no-save") as process:
        process.terminate()
        assert_mentions(last_words(process), "nothing was saved")
    assert sorted(os.listdir("run")) == ["loss.svg", "metrics.jsonl", "tensorboard"]


@pytest.mark.mpi
@pytest.mark.parametrize("target", ["parent", "group", "everyone"])
def test_own_ranks_get_the_time_that_their_save_takes(job, faulty_storage, target):
    with training(job, TWO, env=faulty_storage("write", "pause")) as process:
        if target == "group":
            os.killpg(process.pid, signal.SIGINT)
        else:
            for pid in [process.pid, *(descendants(process.pid) if target == "everyone" else [])]:
                os.kill(pid, signal.SIGTERM)
        message = last_words(process)
    assert process.returncode == -(signal.SIGINT if target == "group" else signal.SIGTERM)
    assert len(message.splitlines()) == 1, message
    assert_stopped_and_saved(message)


@pytest.mark.mpi
def test_sigusr1_goes_through_the_users_mpirun(job):
    with training(job, TWO, under=mpirun(2)) as process:
        process.send_signal(signal.SIGUSR1)
        assert_stopped_and_saved(last_words(process))
    assert process.returncode != 0


@ONE_AND_TWO_RANKS
def test_a_second_signal_kills(job, faulty_storage, ranks):
    with training(job, ranks, env=faulty_storage("write", "pause")) as process:
        process.terminate()
        assert process.stderr.readline() == "[fault injected]\n"
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        assert last_words(process) == ""
    assert process.returncode == -signal.SIGINT
    assert not list(Path("run").glob("step-*"))


def test_a_signal_cancels_the_loading(job, faulty_storage):
    result = train(job, "--mesh 1", env=faulty_storage("read", "interrupt"), code=-signal.SIGINT)
    assert_mentions(result.stderr, "interrupted")
    assert not list(Path().glob("run/*"))


def test_the_save_outlives_the_reader_of_the_output(job):
    with training(job) as process:
        process.stderr.close()
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM
    assert_verifies(f"run/step-{metrics('run')[-1]['step']}")


@pytest.mark.mpi
def test_a_dead_rank_ends_the_job(job):
    with training(job, TWO) as process:
        (victim,) = [
            pid
            for pid in descendants(process.pid)
            if b"OMPI_COMM_WORLD_RANK=1\0" in Path(f"/proc/{pid}/environ").read_bytes()
        ]
        os.kill(victim, signal.SIGKILL)
        message = last_words(process, seconds=10)
    assert process.returncode == COULD_NOT
    assert_mentions(message, "rank 1 was killed by signal 9")
    assert "---" not in message


@pytest.mark.mpi
def test_the_ranks_die_with_their_parent(job):
    with training(job, TWO) as process:
        assert len(descendants(process.pid)) == 3
        process.kill()


@ONE_AND_TWO_RANKS
def test_a_log_that_cannot_be_written_stops_the_run_with_its_state_saved(job, ranks):
    Path("full").symlink_to("/dev/full")
    with training(job, ranks) as process:
        Path("full").replace(LOG)
        message = last_words(process)
    assert process.returncode == COULD_NOT
    (saved,) = Path("run").glob("step-*")
    assert_mentions(message, str(LOG), "no space", str(saved))
    assert_verifies(saved)


@ONE_AND_TWO_RANKS
def test_data_that_changes_stops_the_run_with_its_state_saved(job, ranks):
    with training(job, ranks) as process:
        os.truncate("tokens.bin", 2000)
        message = last_words(process)
    assert process.returncode > 0
    step = metrics("run")[-1]["step"]
    assert_mentions(message, "tokens.bin", f"step {step} is saved")
    assert_verifies(f"run/step-{step}")


@ONE_AND_TWO_RANKS
def test_a_checkpoint_does_not_wait_for_an_evaluation(job, ranks):
    train(job, "--steps 1")  # a resumed run does not begin with an evaluation
    Path("long.bin").write_bytes(bytes(20_000_000))
    args = "--resume auto --save-every 2 --eval-every 2 --eval-data long.bin"
    with training(job, args, ranks) as process:
        wait_until(Path("run/step-2").exists)
        process.kill()
    assert not Path("run/eval.jsonl").exists()
    assert_verifies("run/step-2")
