"""`distribute --device cuda` on the harness writes the bytes that the CPU writes."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from support import harness, tensors
from support.command import (
    COULD_NOT,
    assert_mentions,
    command_line,
    mpirun,
    refused,
    report,
    run,
    snapshot,
)
from support.edits import write_layout
from support.tensors import BITS, Tensor

both_orders = pytest.mark.parametrize("order", harness.ORDERS)
both_ways_of_reading = pytest.mark.parametrize("reading", ["", "--read root"], ids=["all", "root"])


def assert_matches_cpu(arguments, reading="", under=(), **settings):
    env = harness.environment(**settings)
    on_gpus = report("distribute", arguments, reading, "--device cuda -o gpu", under=under, env=env)
    on_cpu = report("distribute", arguments, "-o cpu")
    assert snapshot("gpu") == snapshot("cpu")
    for field in ["parameters", "bytes", "mesh", "flushed_to_zero", "clamped"]:
        assert on_gpus[field] == on_cpu[field]
    return on_gpus


@pytest.mark.parametrize("ranks", [1, 3])
def test_every_dtype_and_odd_shapes(ranks):
    whole = {dtype: Tensor.random(dtype, [2, 12]) for dtype in BITS}
    whole |= {"scalar": Tensor.random("I64", []), "empty": Tensor.random("F32", [0, 3])}
    tensors.save("in.safetensors", whole)
    assert_matches_cpu(f"in.safetensors --mesh {ranks}")


def test_compressed_files_in_and_out():
    tensors.save("in.safetensors", tensors.from_torch({"w": torch.randn(701, 1103).bfloat16()}))
    run("convert in.safetensors --compress -o in.csz")
    layout = write_layout({"w": ["R", "S0"]})
    assert_matches_cpu(f"in.csz --mesh 3 {layout} --master --compress --max-memory 16MiB")


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("source", ["F32", "F16", "BF16"])
def test_casts_of_any_bits(source, dtype):
    tensors.save("in.safetensors", {"w": Tensor.random(source, [301, 211])})
    assert_matches_cpu(f"in.safetensors --mesh 2 --dtype {dtype} --clamp --master")


@both_orders
@both_ways_of_reading
def test_ranks_that_the_command_starts(gpt2, reading, order):
    assert_matches_cpu("gpt2 --mesh 2x2 --dtype bf16 --master", reading, order=order)


def test_ranks_generate_a_new_model(gpt2):
    assert_matches_cpu("gpt2/config.json --init --seed 3 --mesh 2x2 --dtype bf16 --master")


@pytest.mark.mpi
@both_ways_of_reading
def test_ranks_under_mpirun(llama, reading):
    assert_matches_cpu("llama --mesh 1x4 --dtype fp16 --master", reading, under=mpirun(4))


@both_ways_of_reading
def test_ranks_under_torchrun_meet_beside_its_port(llama, reading):
    line = command_line("distribute llama --mesh 3 --device cuda -o gpu", reading)
    for result in harness.run_ranks(line, 3, harness.environment()):
        assert result.returncode == 0, result.stderr
    run("distribute llama --mesh 3 -o cpu")
    assert snapshot("gpu") == snapshot("cpu")


@both_ways_of_reading
@pytest.mark.parametrize("mesh", ["3", "2x2"], ids=["another mesh", "the same mesh"])
def test_resharding_with_masters(gpt2, mesh, reading):
    run(f"distribute gpt2 --mesh {mesh} --dtype fp16 --master -o sharded")
    assert_matches_cpu("sharded --mesh 2x2", reading)


@pytest.mark.parametrize(
    ("reading", "order"), [("", "needed-only"), ("--read root", "others-first")]
)
def test_a_tensor_that_takes_many_rounds(reading, order):
    values = torch.randn(1501, 4099, generator=torch.Generator().manual_seed(0))
    values[::100, 0], values[5, ::1000] = 1e-9, 1e9
    save_file({"w": values}, "in.safetensors")
    layout = write_layout({"w": ["S0", "S1"]})
    options = f"--mesh 1x2 --dtype fp16 --clamp --master --max-memory 16MiB {layout}"
    result = assert_matches_cpu(f"in.safetensors {options}", reading, order=order)
    assert result["clamped"] == 5


def test_overflow_on_one_gpu_stops_every_rank():
    save_file({"too.big": torch.tensor([1, 2, 1e9])}, "in.safetensors")
    line = "distribute in.safetensors --mesh 3 --dtype fp16 --master --device cuda -o out"
    refused(line, env=harness.environment(), code=COULD_NOT, saying=["too.big"])


def test_a_model_that_is_too_large_for_one_gpu_fits_on_four():
    tensors.save("in.safetensors", {f"w{i}": Tensor.random("F32", [256, 1024]) for i in range(32)})
    line = "distribute in.safetensors --device cuda --max-memory 16MiB"
    env = harness.environment(memory=24 << 20)
    refused(line, "--mesh 1 -o out", env=env, code=COULD_NOT, saying=["GPU 0", "out of memory"])
    run(line, "--mesh 4", env=env)


@pytest.mark.parametrize(("gpus", "saying"), [(0, "no GPU"), (2, "3 ranks need a GPU each")])
def test_too_few_gpus(llama, gpus, saying):
    line = "distribute llama --mesh 3 --device cuda -o out"
    refused(line, env=harness.environment(gpus=gpus), code=COULD_NOT, saying=[saying])


def test_a_rank_that_never_comes_times_the_others_out(llama):
    line = command_line("distribute llama --mesh 3 --device cuda --timeout 1 -o out")
    results = harness.run_ranks(line, 2, harness.environment() | {"WORLD_SIZE": "3"})
    assert_mentions(results[0].stderr, "timed out")
    for result in results:  # rank 1 may see rank 0 give up before its own deadline
        assert result.returncode == COULD_NOT
        assert_mentions(result.stderr, "timed out|rank 0 left", "waiting for rank 2", "127.0.0.1")
    assert not Path("out").exists()
