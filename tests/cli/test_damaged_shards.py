"""Sharded checkpoints that are damaged, mixed up, or spread over several folders."""

import shutil
from pathlib import Path

import pytest
import torch

from support import tensors
from support.command import (
    CHECK_FAILED,
    COULD_NOT,
    assert_mentions,
    assert_verifies,
    problems,
    refused,
    run,
    snapshot,
)
from support.edits import (
    drop_last_byte,
    editing_json,
    editing_weights,
    flip_bit,
    forge_checksum,
    write_layout,
)
from support.tensors import Tensor

PART = "rank-00002-part-1.safetensors"
DISTRIBUTE = "distribute llama --mesh 2x2 --dtype bf16 --master"


@pytest.fixture
def sharded(llama):
    run(DISTRIBUTE, "-o sharded")
    return Path("sharded")


def assert_every_reader_refuses(*words):
    assert_mentions("\n".join(problems("sharded")), *words)
    for command in ["merge", "reshard --mesh 3", "convert"]:
        refused(command, "sharded -o out", code=CHECK_FAILED, saying=words)


@pytest.mark.parametrize("damage", [drop_last_byte, Path.unlink], ids=["truncated", "absent"])
def test_a_truncated_or_absent_shard(sharded, damage):
    damage(sharded / PART)
    assert_every_reader_refuses(PART)


def test_one_flipped_bit(sharded):
    flip_bit(sharded / PART, "lm_head.weight")
    assert_every_reader_refuses(PART, "checksum")
    refused("diff sharded llama", code=CHECK_FAILED, saying=[PART])


def test_one_flipped_bit_in_a_master(sharded):
    flip_bit(sharded / "master" / PART, "lm_head.weight")
    assert_mentions("\n".join(problems(sharded)), f"master/{PART}")
    refused("merge sharded --dtype fp32 -o out", code=CHECK_FAILED, saying=[f"master/{PART}"])


def test_one_flipped_bit_in_a_late_block():
    tensors.save("in.safetensors", {"w": Tensor.random("F32", [3001, 1001])})
    run("distribute in.safetensors --mesh 3 -o sharded")
    flip_bit(f"sharded/{PART}")
    assert_every_reader_refuses(PART)


def test_one_flipped_bit_in_a_replica(sharded):
    replica = "rank-00003-part-1.safetensors"
    flip_bit(sharded / replica, "model.norm.weight")
    assert_every_reader_refuses(replica)


def test_replicas_that_differ_under_valid_checksums():
    tensors.save("in.safetensors", tensors.from_torch({"norm": torch.full([4], 2.0**21)}))
    run("distribute in.safetensors --mesh 3 -o sharded", write_layout({"norm": ["R"]}))
    flip_bit(f"sharded/{PART}", "norm")  # The last bit of 2^21 is worth 0.25.
    forge_checksum(Path("sharded", PART))
    assert_every_reader_refuses(
        "norm", "rank 0|ranks 0|rank-00000", "and 2|rank 2|rank-00002", "0.25"
    )


def test_values_that_contradict_their_fingerprint():
    tensors.save("in.safetensors", {"the.culprit": Tensor.random("F32", [9, 4])})
    run("distribute in.safetensors --mesh 3 -o sharded")
    flip_bit(f"sharded/{PART}")
    forge_checksum(Path("sharded", PART))
    assert_mentions("\n".join(problems("sharded")), "the.culprit", "fingerprint")


@pytest.mark.parametrize(
    "change", [{"shape": [100, 48]}, {"shape": [-101, 48]}, {"layout": ["S01", "R"]}], ids=str
)
def test_a_manifest_that_was_edited(sharded, change):
    with editing_json(sharded / "coloshard.json") as manifest:
        manifest["tensors"]["lm_head.weight"] |= change
    assert_every_reader_refuses(".json")


def test_a_header_that_was_edited(sharded):
    data = (sharded / PART).read_bytes()
    (sharded / PART).write_bytes(data.replace(b'"BF16"', b' "F16"', 1))
    assert_every_reader_refuses(PART)


def test_two_ranks_files_swapped(sharded):
    first, second = sharded / "rank-00000-part-1.safetensors", sharded / PART
    first.rename("aside")
    second.rename(first)
    Path("aside").rename(second)
    assert_mentions("\n".join(problems(sharded)), first.name, second.name)


@pytest.mark.parametrize("files", [PART, "rank-00002*"], ids=["data only", "with its checksums"])
def test_a_rank_from_another_step(llama, sharded, files):
    with editing_weights(llama) as weights:
        weights["lm_head.weight"] = Tensor("F32", weights["lm_head.weight"].cells[::-1])
    run(DISTRIBUTE, "-o later")
    for path in Path("later").rglob(files):
        shutil.copy(path, sharded / path.relative_to("later"))
    assert_every_reader_refuses("rank-00002")


@pytest.mark.parametrize("name", ["coloshard.json", "rank-00001.json"])
@pytest.mark.parametrize("text", ["", "{}", "[1]", '{"format": '])
def test_a_malformed_manifest(sharded, name, text):
    (sharded / name).write_text(text)
    assert_every_reader_refuses(name)


def test_shards_without_their_manifest_are_not_taken_for_whole_tensors(sharded):
    (sharded / "coloshard.json").unlink()
    refused("merge sharded -o out", code=CHECK_FAILED, saying=["coloshard.json"])


def test_a_manifest_from_a_later_version_is_unsupported(sharded):
    with editing_json(sharded / "coloshard.json") as manifest:
        manifest["version"] = 3
    refused("merge sharded -o out", code=COULD_NOT, saying=["coloshard.json", "version"])


@pytest.mark.parametrize("piece", [PART, "master"])
def test_a_piece_of_a_checkpoint_is_not_a_source(sharded, piece):
    refused("merge", sharded / piece, "-o out", code=CHECK_FAILED, saying=[piece, "coloshard.json"])


def test_verify_reports_every_problem_in_one_run(sharded):
    names = [f"rank-0000{rank}-part-1.safetensors" for rank in range(4)]
    flip_bit(sharded / names[0])
    drop_last_byte(sharded / names[1])
    (sharded / names[2]).unlink()
    flip_bit(sharded / "master" / names[3])
    assert_mentions("\n".join(problems(sharded)), *names)
    result = run("verify sharded", code=CHECK_FAILED)
    assert_mentions(result.stdout + result.stderr, *names)


def test_folders_of_some_ranks_verify_alone_and_add_up_to_the_whole(sharded):
    for ranks in ["0-0", "1-3"]:
        run(DISTRIBUTE, f"--ranks {ranks} -o host{ranks}")
        assert_verifies(f"host{ranks} --ranks {ranks}")
        shutil.copytree(f"host{ranks}", "together", dirs_exist_ok=True)
    assert snapshot("together") == snapshot(sharded)
    assert snapshot("host0-0")["coloshard.json"] == snapshot("host1-3")["coloshard.json"]
    assert not list(Path("host1-3").rglob("rank-00000*"))
    assert_mentions("\n".join(problems("host1-3")), "rank-00000|rank 0")
    refused("merge host1-3 -o out", code=CHECK_FAILED, saying=["rank-00000|rank 0"])


def test_verify_of_some_ranks_sees_their_damage_and_no_other(sharded):
    flip_bit(sharded / PART)
    assert_verifies("sharded --ranks 0-1")
    assert_mentions("\n".join(problems("sharded --ranks 1-2")), PART)


def test_a_lost_side_file_is_named_and_base_replaces_it(sharded):
    (sharded / "config.json").unlink()
    assert_mentions("\n".join(problems("sharded")), "config.json")
    assert_mentions(run("merge sharded -o bare").stderr, "config.json", "missing")
    assert "missing" not in run("merge sharded --base llama -o whole").stderr
    assert_verifies("whole")
