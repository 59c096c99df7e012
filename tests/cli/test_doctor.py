"""`coloshard doctor` with this build's real modules and no GPU. tests/gpu has it with GPUs."""

import re
import shutil
from pathlib import Path

import pytest

from support.command import (
    BUILD,
    CHECK_FAILED,
    WRONG_USAGE,
    assert_mentions,
    mpirun,
    refused,
    report,
    run,
    strict_json,
)

MODULES = ["mpi", "cuda", "nccl", "hdf5", "hub", "s3"]


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def modules_folder(**contents):
    Path("modules").mkdir()
    for name, text in contents.items():
        Path(f"modules/{name}.so").write_text(text)
    return {"COLOSHARD_MODULES": "modules"}


def test_a_machine_without_gpus_is_healthy():
    result = run("doctor --json")
    found = strict_json(result.stdout)
    assert (found["ok"], found["problems"], found["gpus"]) == (True, [], [])
    assert found["collectives"] is None and found["no_gpu_reason"]
    assert found["version"] in run("--version").stdout
    assert found["launcher"]["name"] is None
    assert found["launcher"]["on_path"]["mpirun"] == shutil.which("mpirun")
    built = [name for name in MODULES if (BUILD / f"lib/coloshard/{name}.so").exists()]
    for name in ["openblas", *built, *(["cublas"] if "cuda" in built else [])]:
        version = found["modules"][name]["version"]
        assert re.search(r"\d+\.\d+", version) and version in result.stderr


def test_the_report_goes_to_stdout_unless_quiet():
    result = run("doctor")
    assert_mentions(result.stdout, *MODULES, "openblas", "cublas", "driver", "launcher", "ok")
    assert result.stderr == ""
    quiet = run("doctor --quiet")
    assert (quiet.stdout, quiet.stderr) == ("", "")


def test_absent_modules_get_a_remedy_and_are_no_fault():
    found = report("doctor", env=modules_folder())
    for name in [*MODULES, "cublas"]:
        assert found["modules"][name]["state"] == "absent"
        assert_mentions(found["modules"][name]["reason"], "install", "build again")


def test_a_broken_module_is_a_fault():
    found = report("doctor", env=modules_folder(hdf5="not a library"), code=CHECK_FAILED)
    assert found["ok"] is False and found["modules"]["hdf5"]["state"] == "unloadable"
    (problem,) = found["problems"]
    assert_mentions(problem, "modules/hdf5.so", "too short", "install")


def test_gpu_modules_need_not_load_without_a_gpu():
    found = report("doctor", env=modules_folder(cuda="not a library", nccl="not a library"))
    for name in ["cuda", "nccl"]:
        assert found["modules"][name]["state"] == "unloadable"
        assert_mentions(found["modules"][name]["reason"], f"modules/{name}.so", "install")


def test_a_missing_openblas_gets_a_remedy():
    Path("libopenblas.so.0").write_text("not a library")
    openblas = report("doctor", env={"LD_LIBRARY_PATH": str(Path.cwd())})["modules"]["openblas"]
    assert_mentions(openblas["reason"], "libopenblas-dev")


def test_openblas_gets_its_kernels_by_the_instructions_unless_the_user_names_them():
    def version(**env):
        return report("doctor", env=env)["modules"]["openblas"]["version"]

    if "DYNAMIC_ARCH" not in version() or " avx2 " not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this OpenBLAS has no choice to make")
    assert {"Haswell", "SkylakeX"} & set(version().split())
    assert "Nehalem" in version(OPENBLAS_CORETYPE="Nehalem")


def test_variables_are_shown_and_secrets_are_not():
    secrets = ["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "NVIDIA_API_KEY", "NCCL_PLUGIN_TOKEN", "OTHER"]
    env = dict.fromkeys(secrets, "hunter2") | {"NCCL_PROXY": "https://me:hunter2@localhost"}
    result = run("doctor --json", env=env | {"NCCL_SOCKET_IFNAME": "lo"})
    variables = strict_json(result.stdout)["variables"]
    assert (variables["NCCL_SOCKET_IFNAME"], variables["CUDA_VISIBLE_DEVICES"]) == ("lo", "")
    assert "hunter2" not in result.stdout + result.stderr


def test_variables_that_describe_no_job_are_a_fault():
    (problem,) = report("doctor", env={"WORLD_SIZE": "2"}, code=CHECK_FAILED)["problems"]
    assert_mentions(problem, "WORLD_SIZE", "RANK")


@pytest.mark.mpi
def test_under_a_launcher_rank_0_alone_reports():
    launcher = report("doctor", under=mpirun(2))["launcher"]
    assert (launcher["name"], launcher["ranks"]) == ("mpirun", 2)


def test_usage():
    assert_mentions(run("doctor --help").stdout, "doctor [options]", "--timeout", "example")
    refused("doctor model", code=WRONG_USAGE, saying=["model"])
