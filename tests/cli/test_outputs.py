"""Where output goes, what it consists of, and what it may never replace."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from support import tensors
from support.command import (
    COULD_NOT,
    assert_verifies,
    refused,
    report,
    run,
    shell,
    snapshot,
)
from support.edits import write_layout
from support.families import logits

WRITERS = ["distribute --mesh 2x2", "convert --dtype fp16", "merge"]
every_writer = pytest.mark.parametrize("writer", WRITERS)


def test_a_sharded_checkpoint_holds_the_documented_files(gpt2):
    run("distribute gpt2 --mesh 1x2 --dtype bf16 --master -o out")
    parts = {f"rank-0000{rank}-part-{part}.safetensors" for rank in "01" for part in "123"}
    manifests = {"coloshard.json", "rank-00000.json", "rank-00001.json"}
    others = {"config.json", "generation_config.json", "master"}
    assert snapshot("out").keys() == parts | manifests | others | {f"master/{p}" for p in parts}
    assert sorted(os.listdir()) == ["gpt2", "out"]


@pytest.mark.parametrize("source", ["llama", "llama/", "./llama//"])
def test_the_default_output_is_named_after_source_and_mesh(llama, source):
    run("distribute", source, "--mesh 2x4")
    assert_verifies("llama-2x4")


def test_a_checkpoint_can_move_and_holds_no_trace_of_its_paths(llama):
    shutil.copytree(llama, "far/away/copy")
    run("distribute llama --mesh 2x2 -o here")
    run("distribute", Path("far/away/copy").resolve(), "--mesh 2x2 -o far/there")
    os.rename("far/there", "moved")
    shutil.rmtree("far")
    assert snapshot("moved") == snapshot("here")
    assert_verifies("moved")


@every_writer
def test_a_writer_leaves_its_source_alone_and_respects_the_umask(llama, writer):
    before = snapshot(llama)
    run(writer, "llama -o out", under=shell("umask 027"))
    assert snapshot(llama) == before
    assert Path("out").stat().st_mode & 0o777 == 0o750
    assert {path.stat().st_mode & 0o777 for path in Path("out").iterdir()} == {0o640}


@every_writer
def test_an_existing_output_needs_overwrite_and_is_then_replaced_whole(llama, writer):
    run("distribute llama --mesh 3x2 -o out")
    for flags in ["", "--dry-run"]:
        refused(writer, "llama -o out", flags, code=COULD_NOT, saying=["out", "--overwrite"])
    run(writer, "llama -o out --overwrite")
    run(writer, "llama -o fresh")
    assert snapshot("out") == snapshot("fresh")
    assert sorted(os.listdir()) == ["fresh", "llama", "out"]


@every_writer
def test_an_empty_folder_is_accepted(llama, writer):
    Path("out").mkdir()
    run(writer, "llama -o out/")
    assert_verifies("out")


@every_writer
@pytest.mark.parametrize(
    "output", ["llama", "./llama/", "llama/../llama", "link", "llama/inside", "link/inside", "."]
)
def test_the_output_may_not_be_in_or_over_the_source(llama, writer, output):
    Path("link").symlink_to("llama")
    refused(writer, "llama --overwrite -o", output, code=COULD_NOT, saying=["source|input"])


def test_the_output_may_not_replace_a_source_file(llama):
    for source in ["llama", "llama/model.safetensors"]:
        line = f"convert {source} --dtype fp16 --overwrite -o llama/model.safetensors"
        refused(line, code=COULD_NOT, saying=["source|input"])


def test_the_output_may_not_replace_what_the_source_links_to(llama):
    Path("view").mkdir()
    Path("view/model.safetensors").symlink_to("../llama/model.safetensors")
    refused("merge view --dtype fp16 --overwrite -o llama", code=COULD_NOT, saying=["source|input"])


def test_an_output_below_a_file_could_not_be_made(llama):
    Path("file").write_text("")
    refused("merge llama -o file/out", code=COULD_NOT, saying=["file"])


@every_writer
def test_a_dry_run_predicts_the_size_and_writes_nothing(llama, writer):
    before = snapshot()
    predicted = report(writer, "llama -o out --dry-run")
    assert snapshot() == before
    assert predicted["dry_run"] is True
    assert predicted["bytes"] == report(writer, "llama -o out")["bytes"]


def test_too_little_space_is_refused_before_writing(large_file):
    replicas = 2 * shutil.disk_usage(".").free // large_file.stat().st_size + 1
    if replicas > 65536:
        pytest.skip("no mesh is large enough to fill this disk")
    options = f"--mesh {replicas} {write_layout({'w': ['R', 'R']})} -o out"
    unable_to_fill_the_disk = shell("ulimit -f 1024")
    refused(
        "distribute",
        large_file,
        options,
        under=unable_to_fill_the_disk,
        code=COULD_NOT,
        saying=["space|free"],
    )


def test_convert_makes_a_folder_or_a_single_file(llama):
    run("convert llama -o folder")
    run("convert llama -o single.safetensors")
    assert snapshot("folder").keys() == snapshot(llama).keys()
    assert tensors.load_folder("folder") == tensors.load_folder(llama)
    assert tensors.load("single.safetensors") == tensors.load_folder(llama)
    assert tensors.read_header("single.safetensors")[0]["__metadata__"]["format"] == "pt"


def test_merge_divides_large_models_into_indexed_files():
    whole = {f"w{i}": tensors.Tensor.random("U8", [400_000], i) for i in range(5)}
    whole["outsized"] = tensors.Tensor.random("U8", [1_500_000])
    tensors.save("in.safetensors", whole)
    run("merge in.safetensors --max-shard-size 1MB -o out")
    files = {path.name: tensors.load(path) for path in Path("out").glob("*.safetensors")}
    assert sorted(map(len, files.values())) == [1, 1, 2, 2]
    assert tensors.load_folder("out") == whole
    index = json.loads(Path("out/model.safetensors.index.json").read_text())
    assert index["weight_map"] == {name: file for file in files for name in files[file]}
    assert index["metadata"]["total_size"] == 3_500_000


def test_transformers_loads_indexed_files_and_convert_keeps_the_division(llama):
    run("merge llama --max-shard-size 0.05MB -o merged")
    assert len(list(Path("merged").glob("*.safetensors"))) > 2
    assert torch.equal(logits("merged"), logits(llama))
    run("convert merged --dtype bf16 --master -o cast")
    for path in Path("merged").glob("*.safetensors"):
        assert tensors.load(Path("cast", path.name)).keys() == tensors.load(path).keys()
    assert report("diff cast/ llama --role working --atol 0.01")["same"]
    assert_verifies("cast")


def test_overwrite_spares_a_folder_of_folders(llama):
    run("merge llama -o runs/first")
    refused("merge llama -o runs --overwrite", code=COULD_NOT, saying=["runs", "not a checkpoint"])


@pytest.mark.parametrize("names", ["thesis.tex", ".profile", "config.json", "notes.txt setup.bin"])
def test_overwrite_spares_a_folder_of_documents(llama, names):
    Path("mine").mkdir()
    for name in names.split():
        Path("mine", name).write_text("years of work")
    refused("merge llama -o mine --overwrite", code=COULD_NOT, saying=["mine", "not a checkpoint"])


def test_overwrite_replaces_a_checkpoint_of_another_format(llama):
    (shutil.copytree(llama, Path("out")) / "model.safetensors").rename("out/pytorch_model.bin")
    run("merge llama -o out --overwrite")
    assert not Path("out/pytorch_model.bin").exists()


def test_overwrite_spares_the_steps_in_a_model_folder(llama):
    shutil.copytree(llama, "run")
    shutil.copytree(llama, "run/checkpoint-500")
    run("merge llama --dtype fp16 -o run --overwrite")
    assert snapshot("run/checkpoint-500") == snapshot(llama)
    run("distribute llama --mesh 1 -o run/step-500")
    refused("merge llama -o run --overwrite", code=COULD_NOT, saying=["training run"])


def test_a_source_that_looks_like_abandoned_output_is_not_cleared_away(llama):
    llama.rename(".out.partial-0123456789abcdef")
    refused("merge .out.partial-0123456789abcdef -o out", code=COULD_NOT, saying=["source"])
