"""The collectives of a lone process and of MPI pass the conformance suite."""

import os
import subprocess

import pytest

from support.command import BUILD, HANG_SECONDS, assert_mentions, mpirun

SKIPPED = 77


def conformance(*arguments, under=(), env=None):
    return subprocess.run(
        [*map(str, under), BUILD / "bin" / "collective_conformance", *arguments],
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=HANG_SECONDS,
        check=False,
    )


@pytest.mark.mpi
@pytest.mark.parametrize(("ranks", "subgroups"), [(1, 0), (3, 1), (4, 3), (6, 5)])
def test_every_rank_passes(ranks, subgroups):
    result = conformance("cpu", under=mpirun(ranks))
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(f"of {ranks} passed") == ranks
    assert result.stdout.count(f" {subgroups} subgroups") == ranks


@pytest.mark.mpi
def test_an_absent_rank_is_given_up_on():
    """mpirun ends the job when a rank leaves it early, so the verdict is in the output."""
    result = conformance("cpu", "--absent-rank", under=mpirun(3))
    output = result.stdout + result.stderr
    assert_mentions(output, "timed out after 4 s waiting for rank 2", "rank 1 left without")
    assert "of 3 passed" in output


def test_a_missing_back_end_is_a_skip_with_its_reason():
    result = conformance("cuda", env={"COLOSHARD_MODULES": "."})
    assert result.returncode == SKIPPED
    assert_mentions(result.stderr, "skipped", "no cuda back end")
