"""The tensors that --dtype leaves in fp32, against transformers' own lists."""

import ast
import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.models.auto.configuration_auto import (
    CONFIG_MAPPING_NAMES,
    model_type_to_module_name,
)

from support.command import listed, run

STRICT = "_keep_in_fp32_modules_strict"
LISTS = {"bf16": [STRICT], "fp16": [STRICT, "_keep_in_fp32_modules"]}
DECLARATION = re.compile(r"^    (_keep_in_fp32_modules\w*) = (\[[^]]*\])", re.MULTILINE)


def declared_lists():
    """From each model type to its lists. Reading the source is far quicker than importing it."""
    found = {}
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        for name, words in DECLARATION.findall(path.read_text()):
            found.setdefault(path.parent.name, {}).setdefault(name, set())
            found[path.parent.name][name].update(ast.literal_eval(words))
    # A folder also defines the types of a model's parts, which come inside the whole one's config.
    parts = re.compile(r"_(vision|vision_model|audio|qformer|encoder)$")
    types = [it for it in CONFIG_MAPPING_NAMES if not parts.search(it)]
    return {it: found[module] for it in types if (module := model_type_to_module_name(it)) in found}


def stored_names(model_type, words):
    """A name for each word, and the name in files of whatever transformers renames to have one."""
    yield from (f"model.{word}.x" for word in words)
    for step in get_checkpoint_conversion_mapping(model_type) or []:
        source, target = (
            it[0].replace("\\", "") for it in (step.source_patterns, step.target_patterns)
        )
        if isinstance(step, WeightRenaming) and any(word in target for word in words):
            yield f"model.{source.strip('^$')}x"


def write_model(names, config):
    Path("model").mkdir(exist_ok=True)
    save_file({name: torch.rand(2) for name in names}, "model/model.safetensors")
    Path("model/config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("dtype", LISTS)
def test_our_list_covers_transformers(dtype):
    lists = declared_lists()
    assert lists["deepseek_v3"][STRICT] == {"e_score_correction_bias"}
    rounded = {}
    for model_type, own in lists.items():
        words = {word for name in LISTS[dtype] for word in own.get(name, [])}
        write_model([*stored_names(model_type, words), "plain"], {"model_type": model_type})
        planned = listed("plan model --mesh 1 --dtype", dtype)
        rounded[model_type] = [name for name, it in planned.items() if it["dtype"] != "F32"]
    assert {name: it for name, it in rounded.items() if it != ["plain"]} == {}


@pytest.mark.parametrize(("dtype", "expected"), [("fp16", "F32"), ("bf16", "BF16")])
def test_a_part_of_a_model_has_the_list_of_its_own_type(dtype, expected):
    write_model(["text.wo.weight"], {"model_type": "other", "text_config": {"model_type": "t5"}})
    assert listed("plan model --mesh 1 --dtype", dtype)["text.wo.weight"]["dtype"] == expected


@pytest.mark.parametrize("command", ["convert", "merge", "distribute --mesh 2"])
def test_a_routers_bias_is_exact(command):
    write_model(["gate.e_score_correction_bias", "gate.weight"], {})
    original = load_file("model/model.safetensors")
    run(command, "model --dtype bf16 -o cast")
    run("merge cast -o out")
    expected = original | {"gate.weight": original["gate.weight"].bfloat16()}
    torch.testing.assert_close(load_file("out/model.safetensors"), expected, rtol=0, atol=0)
