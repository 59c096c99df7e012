"""The programs choose their device and start their GPU ranks, or say why they cannot."""

import os
import sys
from pathlib import Path

import pytest

from support import harness, network, parity
from support.command import (
    BUILD,
    CHECK_FAILED,
    COLOTRAIN,
    COULD_NOT,
    assert_mentions,
    metrics,
    refused,
    run,
    snapshot,
    train,
)

JOB = "--model model --data tokens.bin --out run --steps 1 --seq-len 16 --no-save"
MODULES = BUILD / "lib" / "coloshard"
OWN_NETWORK = ["unshare", "--map-root-user", "--net"]
WITH_LOOPBACK = [*OWN_NETWORK, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]

# As much of NVIDIA's driver as it takes to count one GPU, and to be too old for CUDA 12.
OLD_DRIVER = """
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDriverGetVersion(int *version) { *version = 11040; return 0; }
"""


@pytest.fixture(autouse=True)
def model(scratch, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    parity.save_model("llama")
    parity.write_tokens()


def gpus():
    return harness.environment(memory=4 << 30) | network.PATH


def only_module(path):
    Path("modules").mkdir()
    Path("modules", path.name).symlink_to(path)
    return {"COLOSHARD_MODULES": "modules"}


def with_device_nodes(*names):
    """An `under` in which /dev has only those nodes of NVIDIA's."""
    network.require_namespaces()
    Path("dev").mkdir()
    for name in ["null", *names]:
        Path("dev", name).touch()
    script = 'mount --bind /dev/null dev/null && mount --rbind dev /dev && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]


def with_old_driver():
    Path("driver.c").write_text(OLD_DRIVER)
    run("-shared -fPIC -o libcuda.so.1 driver.c", program="cc")
    return {"LD_LIBRARY_PATH": os.getcwd()}


def assert_not_trained(*saying, mesh=1, **options):
    saying = ["has an NVIDIA GPU", *saying, "--device cpu"]
    refused(JOB, f"--mesh {mesh}", program=COLOTRAIN, code=COULD_NOT, saying=saying, **options)


def assert_trains_on_cpu(*arguments, **options):
    assert_mentions(train(JOB, *arguments, **options).stdout, "cpu")
    assert len(metrics("run")) == 1


@pytest.mark.parametrize("mesh", [1, 2])
def test_a_gpu_without_the_cuda_module_is_an_error(mesh):
    under, env = with_device_nodes("nvidia0"), {"COLOSHARD_MODULES": "."}
    assert_not_trained("no cuda back end", mesh=mesh, under=under, env=env)


def test_doctor_says_no_to_a_gpu_that_cannot_be_used():
    options = {"under": with_device_nodes("nvidia0"), "env": {"COLOSHARD_MODULES": "."}}
    assert_mentions(
        run("doctor", code=CHECK_FAILED, **options).stdout, "FAILED", "no cuda back end"
    )


def test_a_cuda_module_that_does_not_load_is_an_error_until_the_cpu_is_named():
    Path("cuda.so").write_text("not a library")
    options = {"under": with_device_nodes("nvidia3"), "env": {"COLOSHARD_MODULES": "."}}
    assert_not_trained("cannot load", "cuda.so", **options)
    assert_trains_on_cpu("--device cpu", **options)


def test_a_driver_that_is_too_old_is_an_error():
    if not (MODULES / "cuda.so").exists():
        pytest.skip("the CUDA module is not built")
    assert_not_trained(
        "supports CUDA 11.4", "update", under=with_device_nodes(), env=with_old_driver()
    )


@pytest.mark.parametrize("visible", ["", "-1", "NoDevFiles"])
def test_hidden_gpus_leave_the_cpu(visible):
    env = {"COLOSHARD_MODULES": ".", "CUDA_VISIBLE_DEVICES": visible}
    assert_trains_on_cpu(under=with_device_nodes("nvidia0"), env=env)


def test_a_driver_without_a_gpu_leaves_the_cpu():
    assert_trains_on_cpu(under=with_device_nodes("nvidiactl", "nvidia-uvm"))


def test_one_gpu_needs_neither_nccl_nor_a_network():
    network.require_namespaces()
    env = gpus() | only_module(harness.MODULES / "cuda.so")
    assert_mentions(train(JOB, under=OWN_NETWORK, env=env).stdout, "cuda|GPU")
    run("distribute model --mesh 1 --master --device cuda -o gpu", under=OWN_NETWORK, env=env)
    run("distribute model --mesh 1 --master -o cpu")
    assert snapshot("gpu") == snapshot("cpu")
    saying = ["several GPUs need NCCL", "nccl.so"]
    refused(JOB, "--mesh 2", program=COLOTRAIN, env=env, code=COULD_NOT, saying=saying)


def test_the_cuda_module_is_not_linked_to_nccl():
    harness.environment()  # Where the harness is built, both modules are.
    needs = {
        name: run("-d", MODULES / f"{name}.so", program="readelf").stdout
        for name in ["cuda", "nccl"]
    }
    assert "libnccl" in needs["nccl"]
    assert "libnccl" not in needs["cuda"]


@pytest.mark.parametrize("tasks", [1, 4])
def test_a_command_typed_into_srun_starts_its_own_ranks(tasks):
    shell = {"STEP_NUM_TASKS": tasks, "PROCID": 0, "STEP_NUM_NODES": 1, "JOB_ID": 81, "PTY_PORT": 1}
    shell["TASK_PID"] = os.getpgrp()
    env = gpus() | {f"SLURM_{name}": str(value) for name, value in shell.items()}
    as_a_shell_job = {"under": ["setsid", "--wait"], "env": env}
    train(JOB, "--mesh 2 --timeout 60", **as_a_shell_job)
    assert len(metrics("run")) == 1
    run("distribute model --mesh 2 --device cuda --timeout 60 -o gpu", **as_a_shell_job)
    assert Path("gpu").is_dir()


def test_torchrun_starts_gpu_ranks():
    network.require_namespaces()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
    under = [*WITH_LOOPBACK, *torchrun, "--nproc-per-node", 2]
    run("distribute model --mesh 2 --device cuda -o gpu", under=under, env=gpus())
    run("distribute model --mesh 2 -o cpu")
    assert snapshot("gpu") == snapshot("cpu")


def test_a_program_names_the_rank_that_does_not_come():
    network.require_namespaces()
    env = gpus() | {"RANK": "0", "WORLD_SIZE": "2", "NCCL_COMM_ID": "localhost:7000"}
    line = "distribute model --mesh 2 --device cuda --timeout 0.5"
    refused(line, under=WITH_LOOPBACK, env=env, code=COULD_NOT, saying=["waiting for rank 1"])
