"""Runs named cases on ranks that are forked from one process, so that imports are paid for once."""

import gc
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support.command import HANG_SECONDS


def _run(rank, ranks, functions, cases):
    meeting = Path(f"meeting-of-{ranks}").resolve().as_uri()
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=ranks)
    outcomes = dict.fromkeys(cases)
    for case in cases:
        function, *arguments = case.split()
        try:
            functions[function](*arguments)
        except (Exception, pytest.fail.Exception):
            outcomes[case] = traceback.format_exc()
    Path(f"rank-{rank}-of-{ranks}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


def run_cases(functions):
    """For the script that `launch` starts. A case is the name of a function, and its arguments."""
    gc.freeze()  # or every rank's collector would walk, and so copy, all the imports
    for ranks, cases in json.loads(sys.argv[1]).items():
        arguments = (int(ranks), functions, cases)
        torch.multiprocessing.start_processes(_run, arguments, int(ranks), start_method="fork")


def launch(script, cases, release, folder):
    """`cases` is from a number of ranks to its cases. `release` is a folder of tools/setup.sh's."""
    packages, root = Path(sys.prefix, "releases", release), Path(__file__).parents[2]
    if not packages.is_dir():
        pytest.skip(f"there is no {packages}, which tests/run installs")
    paths = os.pathsep.join(map(str, [packages, root / "tests", root / "tools/python"]))
    env = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, script, json.dumps(cases)]
    subprocess.run(command, cwd=folder, env=env, check=True, timeout=HANG_SECONDS)


def assert_passed(folder, ranks, case):
    for rank in range(ranks):
        failure = json.loads(Path(folder, f"rank-{rank}-of-{ranks}.json").read_text())[case]
        assert failure is None, f"rank {rank}: {failure}"
