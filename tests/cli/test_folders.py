"""Hugging Face folders as they are found in the wild."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support import tensors
from support.command import (
    CHECK_FAILED,
    COULD_NOT,
    WRONG_USAGE,
    assert_mentions,
    mpirun,
    problems,
    refused,
    report,
    run,
    snapshot,
)
from support.edits import BAD_DOWNLOADS, drop_last_byte, editing_json, write_layout
from support.families import VARIANTS
from support.tensors import Tensor

INDEX = Path("indexed/model.safetensors.index.json")


@pytest.fixture
def parts():
    """The weight files of `indexed`, the tiny Llama as transformers saves it in several."""
    VARIANTS["llama"].build().save_pretrained("indexed", max_shard_size="20KB")
    return sorted(Path("indexed").glob("*.safetensors"))


def test_several_files_give_the_same_shards_as_one(llama, parts):
    run("distribute llama --mesh 2x4 -o one")
    run("distribute indexed --mesh 2x4 -o several")
    assert snapshot("several") == snapshot("one")


def test_one_verify_tells_four_kinds_of_bad_download_apart(parts):
    for part, text in zip(parts, BAD_DOWNLOADS.values(), strict=False):
        part.write_text(text)
    drop_last_byte(parts[3])
    found = problems("indexed")
    for part, cause in zip(parts, [*BAD_DOWNLOADS, "short|truncated"], strict=False):
        (diagnosis,) = [problem for problem in found if part.name in problem]
        assert_mentions(diagnosis, cause)
    refused("merge indexed -o out", code=CHECK_FAILED, saying=[parts[0].name, "LFS"])


@pytest.mark.parametrize("name", ["config.json", "coloshard.json", "rank-00001.json"])
def test_a_bad_download_of_a_json_file_is_named_too(llama, name):
    run("distribute llama --mesh 2 -o sharded")
    for cause, text in BAD_DOWNLOADS.items():
        Path("sharded", name).write_text(text)
        refused("merge sharded -o out", code=CHECK_FAILED, saying=[name, cause])


def test_the_index_names_an_absent_file(parts):
    parts[1].unlink()
    refused("merge indexed -o out", code=CHECK_FAILED, saying=[parts[1].name])


def test_the_index_names_an_absent_tensor(parts):
    with editing_json(INDEX) as index:
        index["weight_map"]["ghost.weight"] = parts[0].name
    refused("merge indexed -o out", code=CHECK_FAILED, saying=["ghost.weight"])


def test_the_index_omits_a_tensor(parts):
    name = "model.layers.0.input_layernorm.weight"
    with editing_json(INDEX) as index:
        del index["weight_map"][name]
    refused("merge indexed -o out", code=CHECK_FAILED, saying=[name])


def test_the_index_puts_a_tensor_in_the_wrong_file(parts):
    name = "model.layers.0.input_layernorm.weight"
    with editing_json(INDEX) as index:
        files = index["weight_map"]
        files[name] = next(part.name for part in parts if part.name != files[name])
    refused("merge indexed -o out", code=CHECK_FAILED, saying=[name])


def test_the_index_may_not_lead_out_of_the_folder():
    tensors.save("outside.safetensors", {"w": Tensor.random("F32", [2])})
    INDEX.parent.mkdir()
    INDEX.write_text(json.dumps({"weight_map": {"w": "../outside.safetensors"}}))
    refused("merge indexed -o out", code=CHECK_FAILED, saying=[INDEX.name, "folder"])


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"weight_map": {"w": 7}}'])
def test_a_malformed_index(parts, text):
    INDEX.write_text(text)
    refused("merge indexed -o out", code=CHECK_FAILED, saying=[INDEX.name])


@pytest.mark.parametrize("copy", ["consolidated.safetensors", "pytorch_model.bin"])
def test_another_copy_of_the_weights_is_noted_and_ignored(llama, parts, copy):
    shutil.copy(llama / "model.safetensors", f"indexed/{copy}")
    assert_mentions(run("merge indexed -o out").stderr, copy, "ignor")
    assert tensors.load_folder("out") == tensors.load_folder(llama)
    assert not Path("out", copy).exists()
    assert report("inspect indexed")["parameters"] == report("inspect llama")["parameters"]


def test_an_index_beside_a_single_file_is_ambiguous(llama, parts):
    shutil.copy(llama / "model.safetensors", "indexed")
    refused("merge indexed -o out", code=CHECK_FAILED, saying=[INDEX.name, "both"])


def test_a_folder_without_weights(llama):
    (llama / "model.safetensors").unlink()
    refused("distribute llama --mesh 2 -o out", code=COULD_NOT, saying=["llama"])
    refused("distribute llama/config.json --mesh 2 -o out", code=COULD_NOT, saying=["config.json"])


def test_a_diffusers_folder():
    whole = {"conv.weight": Tensor.random("F16", [5, 2, 3, 3])}
    Path("unet").mkdir()
    tensors.save("unet/diffusion_pytorch_model.safetensors", whole)
    run("merge unet -o out")
    assert tensors.load_folder("out") == whole


@pytest.fixture
def hub_snapshot(llama):
    folder = Path("snapshots/abc123")
    folder.mkdir(parents=True)
    Path("blobs").mkdir()
    for number, file in enumerate(sorted(llama.iterdir())):
        shutil.copy(file, f"blobs/{number}")
        (folder / file.name).symlink_to(f"../../blobs/{number}")
    return folder


def test_a_hub_snapshot_of_links_gives_real_files(hub_snapshot):
    run("distribute", hub_snapshot, "--mesh 2 -o linked")
    run("distribute llama --mesh 2 -o plain")
    assert snapshot("linked") == snapshot("plain")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json"])
def test_a_dangling_link_is_named(hub_snapshot, name):
    os.remove((hub_snapshot / name).resolve())
    refused("merge", hub_snapshot, "-o out", code=CHECK_FAILED, saying=[name, "link"])


def test_side_files_travel_to_the_shards_and_back(llama):
    side = {"tokenizer.json": b"{}", "merges.txt": b"a b\r\n", "tokenizer.model": bytes(range(256))}
    for name, content in side.items():
        (llama / name).write_bytes(content)
    run("distribute llama --mesh 2 -o sharded")
    run("merge sharded -o merged")
    assert snapshot("merged").keys() == snapshot(llama).keys()
    for folder in ["sharded", "merged"]:
        for name in [*side, "config.json", "generation_config.json"]:
            assert Path(folder, name).read_bytes() == (llama / name).read_bytes()


def test_only_a_lone_model_safetensors_takes_the_files_beside_it(llama):
    shutil.copy(llama / "model.safetensors", llama / "other.safetensors")
    run("merge llama/model.safetensors -o with")
    run("merge llama/other.safetensors -o without")
    assert Path("with/config.json").exists()
    assert not Path("without/config.json").exists()


def test_base_supplies_config_and_tokenizer(llama):
    (llama / "tokenizer.json").write_text("{}")
    shutil.copy(llama / "model.safetensors", "bare.safetensors")
    run("merge bare.safetensors --base llama -o out")
    run("merge llama -o expected")
    assert snapshot("out") == snapshot("expected")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_config_saved_on_windows_gives_the_same_bytes(llama, encoding):
    config = llama / "config.json"
    text = config.read_text().replace("{", '{\n  "note": "naïve 🙂",', 1)
    config.write_text(text, encoding="utf-8")
    run("distribute llama --mesh 2x4 -o clean")
    config.write_text(text, encoding=encoding, newline="\r\n")
    run("distribute llama --mesh 2x4 -o windows")
    assert snapshot("windows") == snapshot("clean")


def test_an_index_and_a_layout_saved_on_windows(parts):
    command = f"distribute indexed --mesh 2x2 {write_layout({'*.down_proj.*': ['R', 'S1']})}"
    run(command, "-o clean")
    for path in [INDEX, Path("layout.json")]:
        path.write_text(path.read_text() + "\n\n", encoding="utf-8-sig", newline="\r\n")
    run(command, "-o windows")
    assert snapshot("windows") == snapshot("clean")


@pytest.mark.parametrize("name", [INDEX.name, "config.json", "generation_config.json"])
def test_utf16_is_refused_with_a_command_that_mends_it(parts, name):
    path = INDEX.with_name(name)
    run("merge indexed -o clean")
    path.write_text(path.read_text(), encoding="utf-16", newline="\r\n")
    convert = "iconv -f UTF-16LE -t UTF-8"
    refused("merge indexed -o out", code=CHECK_FAILED, saying=[path.name, "is in UTF-16", convert])
    path.write_bytes(subprocess.check_output([*convert.split(), path]))
    run("merge indexed -o out")
    if name != "generation_config.json":  # which is copied as it is
        assert snapshot("out") == snapshot("clean")


def test_a_cast_changes_nothing_in_a_config_but_the_weights_dtypes(llama):
    config = llama / "config.json"
    extra = r"""{ "a:{\"" :[ 1e400,{"torch_dtype" : "TYPE" } ,[ ],-Infinity ], "empty": { },
        "note": "\"dtype\": \"float32\"", "part":{"dtype":"int8","inner":{"dtype":"TYPE"}},"""
    rest = config.read_text().removeprefix("{")
    config.write_text(extra.replace("TYPE", "float32") + rest)
    run("merge llama --dtype fp16 -o out")
    rest = rest.replace(json.loads("{" + rest)["dtype"], "float16")
    assert Path("out/config.json").read_text() == extra.replace("TYPE", "float16") + rest


def test_a_config_with_pythons_numbers_keeps_them_through_a_cast(llama):
    clean = report("plan llama --mesh 2x4")
    with editing_json(llama / "config.json") as config:
        config |= {"limit": [0.0, float("inf")], "seed": 2**63 + 1, "eps": 1e-05, "x": float("nan")}
    assert report("plan llama --mesh 2x4") == clean
    run("merge llama --dtype fp16 -o out")
    written = json.loads(Path("out/config.json").read_text())
    assert repr(written) == repr(config | {"dtype": "float16"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"model_type": "llama", ', "line 1"),
        ('{\n"model_type": "llama",\n}', "trailing comma"),
        ('{\n// edited\n"model_type": "llama"}', "line 2"),
    ],
)
def test_a_config_that_is_not_json(llama, text, cause):
    (llama / "config.json").write_text(text)
    refused("distribute llama --mesh 2 -o out", code=CHECK_FAILED, saying=["config.json", cause])


@pytest.mark.parametrize("heads", [0, -12, 1.5, "twelve"])
def test_a_config_with_an_impossible_head_count(llama, heads):
    with editing_json(llama / "config.json") as config:
        config["num_attention_heads"] = heads
    saying = ["config.json", "num_attention_heads"]
    refused("distribute llama --mesh 2x4 -o out", code=CHECK_FAILED, saying=saying)


def test_verify_names_a_tensor_whose_shape_contradicts_the_config(llama):
    with editing_json(llama / "config.json") as config:
        config["intermediate_size"] = 64
    assert_mentions("\n".join(problems("llama")), "model.layers.1.mlp.down_proj.weight")


def test_an_unknown_family_is_sharded_for_storage_only(llama):
    with editing_json(llama / "config.json") as config:
        config |= {"model_type": "novel", "architectures": ["NovelModel"]}
    result = run("distribute llama --mesh 2x4 -o out")
    assert_mentions(result.stdout + result.stderr, "storage")
    assert report("plan llama --mesh 2x4")["layout"] == "storage"
    refused("plan llama --mesh dp=2,tp=4", code=WRONG_USAGE, saying=["storage"])


def test_one_of_a_models_files_is_not_written_as_the_model(parts):
    Path("alone").mkdir()
    known_by_name = shutil.copy(parts[0], "alone")
    with editing_json(INDEX) as index:
        for name, file in index["weight_map"].items():
            index["weight_map"][name] = file.replace(parts[0].name, "first.safetensors")
    known_by_index = parts[0].rename("indexed/first.safetensors")
    saying = ["one of the files", "folder"]
    for part in [known_by_name, known_by_index]:
        for line in ["merge", "convert --format hdf5", "distribute --mesh 2"]:
            refused(line, part, "-o out", code=CHECK_FAILED, saying=saying)
        run("convert", part, "--dtype bf16 -o cast.safetensors --overwrite")
        run("merge", part, "--select * -o excerpt --overwrite")


@pytest.mark.mpi
def test_ranks_do_not_write_one_of_a_models_files_either(parts):
    line, saying = "distribute --mesh 2 -o out", ["one of the files", "folder"]
    refused(line, parts[0], under=mpirun(2), code=CHECK_FAILED, saying=saying)


def test_a_single_file_must_suit_the_folder_in_which_it_is_the_model(llama, gpt2, parts):
    shutil.copytree(llama, "out")
    line, saying = "-o out/model.safetensors --overwrite", ["out/config.json"]
    refused("merge gpt2", line, code=CHECK_FAILED, saying=saying)
    refused("merge llama --select *layers.0.*", line, code=CHECK_FAILED, saying=saying)
    refused("merge llama --overwrite -o", parts[0], code=COULD_NOT, saying=["one of the files"])
    run("merge gpt2 -o out/other.safetensors")
    run("merge llama --dtype bf16", line)
    run("verify out")
