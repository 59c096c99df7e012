"""`convert --format hdf5`: what h5py and h5dump see, and that nothing is lost on the way back."""

import json
import random
import shutil
import subprocess
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

from support import parity, tensors
from support.command import (
    CHECK_FAILED,
    COLOSHARD,
    COULD_NOT,
    WRONG_USAGE,
    assert_verifies,
    attempt,
    metrics,
    mpirun,
    refused,
    report,
    run,
    saved_state,
    snapshot,
    train,
)
from support.tensors import Tensor
from support.vocabulary import prose, save_tokenizer

pytestmark = pytest.mark.hdf5
needs_tools = pytest.mark.skipif(not shutil.which("h5dump"), reason="hdf5-tools is not installed")


def archive(source, *options):
    run("convert", source, "--format hdf5 -o a.h5", *options)
    return Path("a.h5")


def tool(line):
    return subprocess.run(line.split(), check=True, capture_output=True, text=True).stdout


@pytest.fixture
def every_dtype():
    weights = {dtype: Tensor.random(dtype, [3, 4], i) for i, dtype in enumerate(tensors.BITS)}
    weights |= {name: Tensor.random("I32", [2]) for name in ["a/b", "a%2Fb", ".", "", "é"]}
    weights |= {"scalar": Tensor.random("F32", []), "empty": Tensor.random("F16", [0, 2])}
    tensors.save("in.safetensors", weights)
    return weights


def test_h5py_reads_every_dtype_and_they_come_back(every_dtype):
    with h5py.File(archive("in.safetensors")) as file:
        for dtype in tensors.BITS:
            dataset, stored = file["working"][dtype], every_dtype[dtype].tobytes()
            assert dataset.attrs["dtype"].decode() == dtype
            if dtype == "BF16":
                widened = (np.frombuffer(stored, "u2").astype("u4") << 16).view("f4")
                assert np.array_equal(dataset.astype("f4")[:].ravel(), widened, equal_nan=True)
            else:
                assert dataset[:].tobytes() == stored
        kinds = [file["working"][dtype].dtype for dtype in ["BOOL", "F16", "C64", "I64"]]
        assert kinds == [bool, np.float16, np.complex64, np.int64]
        assert file["working/a%2Fb"][:].tobytes() == every_dtype["a/b"].tobytes()
    run("convert a.h5 -o back.safetensors")
    assert tensors.load("back.safetensors") == every_dtype


@needs_tools
def test_h5dump_reads_it_and_h5repack_compresses_it(every_dtype):
    archive("in.safetensors")
    assert 'DATASET "BF16"' in tool("h5dump a.h5")
    tool("h5repack -m 1 -f SHUF -f GZIP=1 a.h5 small.h5")
    assert "DEFLATE" in tool("h5dump -p -H -d /working/F4 small.h5")
    run("convert small.h5 -o back.safetensors")
    assert tensors.load("back.safetensors") == every_dtype


def test_a_folder_comes_back_with_its_files_and_ties(gpt2):
    (gpt2 / "extra").mkdir()
    (gpt2 / "extra/large.txt").write_bytes(random.Random(0).randbytes(2_500_001))
    (gpt2 / "empty").touch()
    run("merge gpt2 --max-shard-size 20KB -o parts")
    run("convert parts --dtype bf16 --master -o direct")
    with h5py.File(archive("parts", "--dtype bf16 --master")) as file:
        assert file["master/lm_head.weight"] == file["master/transformer.wte.weight"]
        assert json.loads(bytes(file["files/config.json"][:]))["dtype"] == "bfloat16"
        assert "lm_head.weight" in json.loads(bytes(file["coloshard.json"][:]))["ties"]
    assert_verifies("a.h5")
    run("diff a.h5 direct")
    run("convert a.h5 --format safetensors -o back")
    assert snapshot("back") == snapshot("direct")
    assert len(list(Path("back").glob("*.safetensors"))) > 1


@pytest.mark.parametrize("under", [(), pytest.param(mpirun(4), marks=pytest.mark.mpi)])
def test_a_sharded_checkpoint_comes_back_on_its_mesh(llama, under):
    run("distribute llama --mesh 2x2 --dtype bf16 --master -o shards")
    archive("shards")
    assert report("inspect a.h5")["mesh"] == report("inspect shards")["mesh"]
    run("convert a.h5 -o back")
    run("distribute a.h5 --mesh 2x2 -o again", under=under)
    assert snapshot("back") == snapshot("again") == snapshot("shards")


def test_the_same_input_gives_the_same_bytes(llama):
    first = archive("llama", "--threads 1").read_bytes()
    time.sleep(1)
    run("convert a.h5 --format hdf5 -o b.h5 --threads 3")
    assert Path("b.h5").read_bytes() == first


@pytest.mark.parametrize("options", ["", parity.on_ranks("--mesh 2")])
def test_training_starts_and_resumes_from_it(options):
    save_tokenizer(parity.save_model("gpt2"), 101)
    Path("text.txt").write_text(prose(600))
    flags = f"--steps 4 --save-every 2 --seq-len 16 --global-batch 2 --precision bf16 {options}"
    train(parity.job(data="text.txt", out="plain"), flags)
    archive("model")
    run("convert plain/step-2 --format hdf5 -o step.h5")
    shutil.rmtree("model")
    train(parity.job("a.h5", "text.txt", "started"), flags)
    train(parity.job("a.h5", "text.txt", "resumed"), flags, "--resume step.h5")
    assert [step["step"] for step in metrics("resumed")] == [3, 4]
    assert (
        saved_state("started/step-4")
        == saved_state("resumed/step-4")
        == saved_state("plain/step-4")
    )
    assert not list(Path("started").glob(".*"))


def test_a_flipped_bit_is_found_unless_it_is_in_padding():
    Path("model").mkdir()
    Path("model/LICENSE").write_text("a side file" * 20)
    tensors.save("model/model.safetensors", {"w": Tensor.random("F16", [20, 10])})
    good, rng = archive("model").read_bytes(), random.Random(0)
    run("convert a.h5 -o good")
    marks = [b"a side file", b'"fingerprint"', b"OHDR", Tensor.random("F16", [20, 10]).tobytes()]
    known = [good.index(mark) + 6 for mark in marks]
    for at in known + rng.sample(range(8, len(good)), 30):
        Path("a.h5").write_bytes(good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :])
        result = attempt("convert a.h5 -o out --overwrite")
        if at in known or result.returncode != 0:
            assert (result.returncode, "a.h5" in result.stderr) == (CHECK_FAILED, True), at
        else:
            assert snapshot("out") == snapshot("good"), at


def test_a_side_file_cannot_be_named_outside_the_output(llama):
    with h5py.File(archive("llama"), "r+") as file:
        manifest = json.loads(bytes(file.pop("coloshard.json")[:]))
        manifest["side_files"].append("../outside")
        file["coloshard.json"] = np.frombuffer(json.dumps(manifest).encode(), "u1")
        file["files/..%2Foutside"] = np.zeros(3, "u1")
    refused("convert a.h5 -o out", code=CHECK_FAILED, saying=["../outside"])


@pytest.mark.parametrize("call", ["write", "sync"])
def test_a_full_disk_at_any_point_leaves_the_old_file(faulty_storage, call):
    tensors.save("in.safetensors", {"w": Tensor.random("F32", [9])})
    Path("a.h5").write_text("old")
    before, line = snapshot(), "convert in.safetensors --format hdf5 -o a.h5 --overwrite"
    for at in range(1, 100):
        result = attempt(line, env=faulty_storage(call, "fail", at))
        if "[fault injected]" not in result.stderr:
            break
        assert (result.returncode, snapshot()) == (COULD_NOT, before), (at, result.stderr)
        assert "No space left" in result.stderr
    assert at > 4
    run("diff a.h5 in.safetensors")


def test_the_library_is_needed_only_for_hdf5(llama, tmp_path):
    archive("llama")
    without = {"COLOSHARD_MODULES": str(tmp_path)}
    run("convert llama -o plain", env=without)
    assert "hdf5" not in tool(f"readelf -d {COLOSHARD}").replace(str(COLOSHARD), "")
    for line in ["inspect a.h5", "convert llama --format hdf5 -o b.h5 --dry-run"]:
        refused(line, code=COULD_NOT, saying=["no hdf5 back end"], env=without)


def test_what_cannot_be_written(llama):
    refused("merge llama -o a.h5", code=WRONG_USAGE, saying=["--format hdf5"])
    refused("convert llama --format hdf5 --compress -o a.h5", code=WRONG_USAGE, saying=["h5repack"])
    Path("folder").mkdir()
    refused("convert llama --format hdf5 -o folder", code=COULD_NOT, saying=["single file"])
