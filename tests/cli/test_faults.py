"""A seeded sample of tests/sweep_faults.py, and proof that its check of the syncs can fail."""

import random

import pytest

from support.sweep import JOBS, Trials
from support.sync_order import Disk


def with_marks(name):
    marks = [pytest.mark.hdf5] * ("hdf5" in name) + [pytest.mark.mpi] * (JOBS[name].ranks > 1)
    return pytest.param(name, marks=marks)


@pytest.mark.parametrize("name", [with_marks(name) for name in JOBS])
def test_a_fault_loses_nothing_and_the_command_can_be_repeated(name):
    """Half of the sample is from the few calls that commit."""
    trials = Trials(name)
    commits = [point for point in trials.points if point[0] in ["sync", "rename"]]
    for points in [trials.points, commits]:
        for point in random.Random(name).sample(points, 5 if JOBS[name].ranks == 1 else 1):
            print(point)
            trials.try_point(*point)


@pytest.mark.parametrize(
    ("name", "synced", "moment"),
    [
        ("merge", ".safetensors", "publishing"),
        ("distribute", "/master", "publishing"),
        ("merge", "/work", "exit 0"),
        ("reshard", "/work", "removing"),
        ("journal", ".safetensors", "a journal entry"),
        ("train", "/run", "pruning|removing"),
    ],
)
def test_the_order_of_syncs_is_checked(name, synced, moment):
    lines = Trials(name).log.read_text().splitlines()
    kept = [line for line in lines if not ("\tsync\t" in line and line.endswith(f"{synced}\t"))]
    with pytest.raises(AssertionError, match=f"not synced before ({moment})"):
        Disk().follow("\n".join(kept)).check_success()


@pytest.mark.mpi
def test_a_trial_without_its_fault_is_no_pass():
    with pytest.raises(AssertionError, match="no fault was injected"):
        Trials("mpi-distribute").try_point("sync", "kill", 1000, 1)
