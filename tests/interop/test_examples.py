"""The C program and the launch across two hosts in examples/, run as a user would."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from support import parity, reference
from support.command import BUILD, COULD_NOT, metrics, run, snapshot, train
from support.network import require_namespaces

ROOT = Path(__file__).parents[2]
SHARD_AND_READ = BUILD / "bin" / "shard_and_read"
ON_TWO_HOSTS = [ROOT / "tests/support/on_two_hosts", "disk"]
FOUR_RANKS = [*ON_TWO_HOSTS, "mpirun", "--host", "host-a:2,host-b:2", "--bind-to", "none"]
PATH = {"PATH": f"{BUILD / 'bin'}:{os.environ['PATH']}:/usr/sbin:/sbin"}
HOSTS = {"host-a": "0-1", "host-b": "2-3"}


def test_the_c_program_shards_and_reads_back(gpt2):
    name = "transformer.h.1.attn.c_attn.weight"
    printed = run("gpt2 2x2 shards", name, program=SHARD_AND_READ).stdout
    corner = load_file(gpt2 / "model.safetensors")[name][:2, :4]
    assert np.loadtxt(printed.splitlines(), np.float32).tolist() == corner.tolist()
    run("distribute gpt2 --mesh 2x2 -o expected")
    assert snapshot("shards") == snapshot("expected")


def test_the_c_program_tells_the_librarys_error():
    assert "absent" in run("absent 2x2 shards w", program=SHARD_AND_READ, code=1).stderr


@pytest.fixture
def hosts():
    """Two hosts that each see their own folder in disk/ as disk/. Only host-a has the model."""
    require_namespaces()
    parity.save_model("llama", "disk/host-a/model")
    Path("disk/host-b").mkdir()


def gathered(name):
    for host in HOSTS:
        shutil.copytree(Path("disk", host, name), "gathered", dirs_exist_ok=True)
    return snapshot("gathered")


@pytest.mark.mpi
def test_two_hosts_each_keep_their_own_shards(hosts):
    script = ROOT / "examples/two_hosts.sh"
    result = run("host-b disk/model disk/shards", program=script, under=ON_TWO_HOSTS, env=PATH)
    assert os.listdir("disk/host-b") == ["shards"]
    for host, ranks in HOSTS.items():
        assert f"checksums of ranks {ranks}" in result.stdout
        run(f"distribute disk/host-a/model --mesh 2x2 --ranks {ranks} -o {host}")
        assert snapshot(f"disk/{host}/shards") == snapshot(host)
    run("distribute disk/host-a/model --mesh 2x2 -o alone")
    assert gathered("shards") == snapshot("alone")


@pytest.mark.mpi
def test_the_second_host_cannot_see_the_source(hosts):
    result = run("distribute disk/model --mesh 2x2 -o disk/out", under=FOUR_RANKS, code=COULD_NOT)
    assert "rank 2" in result.stderr
    assert "--read root" in result.stderr
    assert not os.listdir("disk/host-b")


@pytest.mark.mpi
def test_two_hosts_train_and_resume_from_their_own_disks(hosts):
    recipe = reference.Recipe(steps=4)
    samples = parity.write_tokens("disk/host-a/tokens.bin")
    for host, ranks in HOSTS.items():
        run(f"distribute disk/host-a/model --mesh 2x2 --ranks {ranks} -o disk/{host}/shards")
    job = [parity.job("disk/shards", "disk/tokens.bin", "disk/run"), recipe.flags()]
    train(*job, "--steps 2", under=FOUR_RANKS)
    for host in HOSTS:
        shutil.rmtree(f"disk/{host}/shards")
    train(*job, "--resume auto", under=FOUR_RANKS)

    expected = reference.train("disk/host-a/model", samples, recipe)
    parity.assert_steps_match(metrics("disk/host-a/run"), expected.steps)
    assert not list(Path("disk/host-a").rglob("rank-0000[23]*"))
    assert not list(Path("disk/host-b").rglob("rank-0000[01]*"))
    gathered("run/step-4")
    parity.assert_weights_match("gathered", expected)
