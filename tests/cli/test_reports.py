"""What inspect, plan and the writers say about a checkpoint."""

import math

from support import shards, tensors
from support.command import assert_mentions, listed, report, run, snapshot
from support.tensors import Tensor


def count(folder):
    return sum(math.prod(tensor.shape) for tensor in tensors.load_folder(folder).values())


def test_inspect_describes_a_folder(llama):
    summary = report("inspect llama")
    assert summary["format"]
    assert summary["family"].lower() == "llama"
    assert (summary["parameters"], summary["bytes"]) == (count(llama), 4 * count(llama))
    assert (summary["roles"], summary["ties"]) == (["working"], {})
    assert "mesh" not in summary
    common = {"dtype": "F32", "buffer": False, "roles": {"working": {"dtype": "F32"}}}
    assert listed("inspect llama") == {
        name: {"name": name, "shape": tensor.shape, **common}
        for name, tensor in tensors.load_folder(llama).items()
    }
    assert_mentions(run("inspect llama").stdout, "llama", "lm_head.weight", "F32")


def test_inspect_gives_global_shapes_and_roles_of_shards(llama):
    run("distribute llama --mesh 2x4 --dtype bf16 --master -o out")
    summary = report("inspect out")
    assert summary["mesh"] == {"pp": 1, "dp": 2, "ep": 1, "tp": 4}
    assert (summary["roles"], summary["parameters"]) == (["working", "master"], count(llama))
    head = listed("inspect out")["lm_head.weight"]
    assert (head["dtype"], head["shape"]) == ("BF16", [101, 48])
    assert [role["dtype"] for role in head["roles"].values()] == ["BF16", "F32"]


def test_numbers_in_names_sort_by_value():
    names = [f"experts.{number}.w" for number in range(12)]
    tensors.save("in.safetensors", {name: Tensor.random("F32", [2]) for name in sorted(names)})
    assert list(listed("inspect in.safetensors")) == names


def test_plan_writes_nothing_and_predicts_what_distribute_writes(llama):
    options = "llama --mesh 2x4 --dtype bf16 --master"
    before = snapshot()
    plan = report("plan", options)
    assert snapshot() == before
    written = report("distribute", options, "-o out")
    held = [shards.data_bytes("out", r) + shards.data_bytes("out/master", r) for r in range(8)]
    assert (plan["layout"], plan["bytes_per_rank"]) == ("rules", held)
    assert (written["bytes"], written["parameters"]) == (sum(held), count(llama))
    assert (written["mesh"], written["dry_run"]) == ({"pp": 1, "dp": 2, "ep": 1, "tp": 4}, False)
    assert written["output"].endswith("out")
    assert written["seconds"] >= 0


def test_traffic_reads_each_byte_once_and_sends_each_rank_its_shard(llama):
    plan = report("plan llama --mesh 2x4")
    assert plan["traffic"]["read"] == 4 * count(llama)
    assert plan["traffic"]["root_read"] == sum(plan["bytes_per_rank"][1:])
    assert 0 < plan["traffic"]["shared_read"] <= sum(plan["bytes_per_rank"])
    alone = report("plan llama --mesh 1")["traffic"]
    assert (alone["shared_read"], alone["root_read"]) == (0, 0)


def test_plan_handles_thousands_of_ranks(llama):
    per_rank = report("plan llama --mesh 4096")["bytes_per_rank"]
    assert (len(per_rank), sum(per_rank), per_rank[-1]) == (4096, 4 * count(llama), 0)
