"""--layout FILE."""

from pathlib import Path

import pytest

from support import shards, tensors
from support.command import COULD_NOT, WRONG_USAGE, listed, refused, report, run
from support.edits import write_layout
from support.families import VARIANTS
from support.shards import Mesh
from support.tensors import Tensor


@pytest.fixture
def matrix():
    whole = {"qkv.weight": Tensor.random("F16", [48, 5])}
    tensors.save("in.safetensors", whole)
    return whole


def test_an_override_is_final_and_other_tensors_follow_the_rules(llama):
    layout = write_layout({"*.down_proj.weight": ["R", "S1"]})
    run("distribute llama --mesh 2x4 -o out", layout)

    def select(name, *where):
        if "down_proj" in name:
            return shards.by_tokens(["R", "S1"], *where)
        return VARIANTS["llama"].select(name, *where)

    shards.assert_ranks_hold("out", tensors.load_folder(llama), Mesh(2, 4), select)
    assert report("plan llama --mesh 2x4", layout)["layout"] == "custom"


@pytest.mark.parametrize("order", [list, reversed])
def test_the_most_specific_glob_wins_in_any_order(order):
    expected = {"a.fc.weight": ["S1"], "b.fc.weight": ["S0"], "b.bias": ["R"]}
    tensors.save("in.safetensors", dict.fromkeys(expected, Tensor.random("F32", [8])))
    rules = [("*", ["R"]), ("*.fc.weight", ["S0"]), ("a.fc.weight", ["S1"])]
    planned = listed("plan in.safetensors --mesh 2x2", write_layout(dict(order(rules))))
    assert {name: tensor["split"] for name, tensor in planned.items()} == expected


def test_the_long_form_splits_sections_by_head_and_repeats_the_short_ones(matrix):
    rule = {"split": ["S10", "R"], "sections": [32, 8, 8], "head_size": 4}
    layout = write_layout({"qkv.weight": rule | {"repeat": [False, True, True]}})
    run("distribute in.safetensors --mesh 2x4 -o out", layout)
    assert shards.held("out", 1, "qkv.weight")[0] == list(range(8, 16))
    assert shards.held("out", 5, "qkv.weight")[0] == [*range(32, 36), *range(40, 44)]
    assert shards.held("out", 6, "qkv.weight")[0] == [*range(36, 40), *range(44, 48)]
    run("merge out -o merged")
    assert tensors.load_folder("merged") == matrix


def test_convert_keeps_a_custom_layout(matrix):
    run("distribute in.safetensors --mesh 2x3 -o first", write_layout({"*": ["S1", "S0"]}))
    Path("layout.json").unlink()
    run("convert first -o second")
    shards.assert_ranks_hold(
        "second", matrix, Mesh(2, 3), lambda _, *where: shards.by_tokens(["S1", "S0"], *where)
    )


BAD_RULES = {
    "too few tokens": ["S0"],
    "too many tokens": ["S0", "R", "R"],
    "unknown token": ["S2", "R"],
    "axis used twice": ["S0", "S01"],
    "a stage that the mesh lacks": {"split": ["R", "R"], "on": {"pp": [1]}},
    "on an axis that only splits": {"split": ["R", "R"], "on": {"dp": [0]}},
    "three indices": {"split": ["R", "R"], "on": {"pp": [0, 0, 0]}},
    "a bare index": {"split": ["R", "R"], "on": {"pp": 0}},
    "ep both splits and confines": {"split": ["Se", "R"], "on": {"ep": [0]}},
    "not a list": "S0",
    "no split": {"sections": [24, 24]},
    "misspelt key": {"split": ["S1", "R"], "section": [24, 24]},
    "sections fall short": {"split": ["S1", "R"], "sections": [24, 23]},
    "negative section": {"split": ["S1", "R"], "sections": [50, -2]},
    "too many sections": {"split": ["S1", "R"], "sections": [4] * 12},
    "part of a head": {"split": ["S1", "R"], "head_size": 5},
    "three heads on two ranks": {"split": ["S1", "R"], "head_size": 16},
    "repeat of another length": {"split": ["S1", "R"], "sections": [24, 24], "repeat": [True]},
}


@pytest.mark.parametrize("fault", BAD_RULES)
def test_a_bad_rule_is_wrong_usage(matrix, fault):
    layout = write_layout({"qkv.weight": BAD_RULES[fault]})
    line = f"distribute in.safetensors --mesh 2x2 {layout} -o out"
    refused(line, code=WRONG_USAGE, saying=["qkv.weight"])


def test_a_glob_that_matches_nothing_is_wrong_usage(matrix):
    layout = write_layout({"*": ["R", "R"], "*.fc9.weight": ["S0", "R"]})
    refused("plan in.safetensors --mesh 2", layout, code=WRONG_USAGE, saying=["*.fc9.weight"])


@pytest.mark.parametrize(
    "text", ["", "[]", '{"*": ["R", "R"]', '{"*": ["R","R"], "*": ["S0","R"]}']
)
def test_a_malformed_file_is_wrong_usage(matrix, text):
    Path("layout.json").write_text(text)
    line = "plan in.safetensors --mesh 2 --layout layout.json"
    refused(line, code=WRONG_USAGE, saying=["layout.json"])


def test_write_layout_spares_an_existing_file(matrix):
    Path("edited.json").write_text("hours of work")
    line = "plan in.safetensors --mesh 2 --write-layout edited.json"
    refused(line, code=COULD_NOT, saying=["edited.json"])
