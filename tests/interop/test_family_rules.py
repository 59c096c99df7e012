"""Our families against transformers' own list of models, built on the meta device."""

import copy
import fnmatch
import json
import random
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig
from transformers.core_model_loading import revert_weight_conversion

from support.command import CHECK_FAILED, COULD_NOT, assert_mentions, attempt, refused, report
from support.tiny import (
    FAMILIES,
    NEEDS,
    NOT_COVERED,
    WITH_A_PLAN,
    WITHOUT_TOWERS,
    build,
    tiny_config,
    tiny_settings,
)

DOCS = Path(__file__).parents[2] / "docs"
# Tables that the model computes again, and that published checkpoints lack.
OPTIONAL = re.compile(r"(_decay|slope_rate)$")


def on_meta(config, dtype=torch.bfloat16):
    with torch.device("meta"):
        return build(config, dtype=dtype)


def saved_shapes(model):
    """What save_pretrained would write. A tied head is left out."""
    tied = model.all_tied_weights_keys
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in tied}
    state = revert_weight_conversion(model, state)
    return {name: list(it.shape) for name, it in state.items() if not OPTIONAL.search(name)}


def shapes_in(plan):
    return {tensor["name"]: tensor["shape"] for tensor in plan["tensors"]}


def saved_name(model, name):
    """The first of the tensors that are saved for one in memory."""
    return next(iter(revert_weight_conversion(model, {name: model.state_dict()[name]})))


def assert_fp32_tensors_agree(model, plan, dtype):
    patterns = set(model._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        patterns |= set(model._keep_in_fp32_modules or ())
    kept = {
        name: tensor
        for name, tensor in model.state_dict().items()
        if tensor.dtype == torch.float32 or any(pattern in name for pattern in patterns)
    }
    expected = {name for name in revert_weight_conversion(model, kept) if not OPTIONAL.search(name)}
    ours = {tensor["name"] for tensor in plan["tensors"] if tensor["dtype"] == "F32"}
    # We keep every router's bias, although transformers forgets it in some families.
    assert {name for name in ours - expected if "correction_bias" not in name} == set()
    assert expected - ours == set()


def planned_splits(model):
    """From a tensor's name in memory to the dimension that transformers' plan plainly divides."""
    dims = {}
    for name, tensor in model.named_parameters():
        for pattern, style in model._tp_plan.items():
            if style in ("colwise", "rowwise") and any(
                fnmatch.fnmatchcase(name, pattern + leaf) for leaf in ("", ".weight", ".bias")
            ):
                if tensor.ndim > 1:
                    dims[name] = tensor.ndim - (2 if style == "colwise" else 1)
                else:
                    dims[name] = 0 if style == "colwise" else None
    return dims


def test_nearly_all_are_covered_and_the_docs_list_them():
    assert len(WITH_A_PLAN) - len(NOT_COVERED) - len(NEEDS) >= 70
    covered, missing = (DOCS / "families.md").read_text().split("## Without rules")
    assert [name for name in FAMILIES + WITHOUT_TOWERS if f"`{name}`" not in covered] == []
    assert [name for name in NOT_COVERED if f"`{name}`" not in missing] == []


@pytest.mark.parametrize("model_type", NOT_COVERED)
def test_a_family_without_rules_says_so(model_type):
    Path("config.json").write_text(json.dumps({"model_type": model_type}))
    refused("plan config.json --mesh 2", code=COULD_NOT, saying=["no rules"])


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_default_model(model_type):
    config = AutoConfig.for_model(model_type, dtype="bfloat16", **NEEDS.get(model_type, {}))
    config.to_json_file("config.json", use_diff=False)
    model = on_meta(config)
    plan = report("plan config.json --mesh 1")
    assert shapes_in(plan) == saved_shapes(model)
    assert plan["parameters"] == model.num_parameters()
    assert_fp32_tensors_agree(model, plan, torch.bfloat16)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_splits_agree_with_transformers_plan(model_type):
    config = AutoConfig.for_model(model_type, dtype="float16", **tiny_settings(model_type))
    config.to_json_file("config.json", use_diff=False)
    model = on_meta(config, torch.float16)
    plan = report("plan config.json --mesh 1x2")
    assert_fp32_tensors_agree(model, plan, torch.float16)
    splits = {tensor["name"]: tensor["split"] for tensor in plan["tensors"]}
    state = model.state_dict()
    for name, dim in planned_splits(model).items():
        saved = saved_name(model, name)
        over_tp = [d - len(splits[saved]) for d, token in enumerate(splits[saved]) if "1" in token]
        assert over_tp == ([] if dim is None else [dim - state[name].ndim]), name


# Keys that some families read and others ignore.
FOREIGN = {"attention_bias": True, "mlp_bias": True, "use_bias": True, "head_dim": 20}


def edits_of(settings):
    """Each is the path of a key, and its new value or `...` to leave it out."""
    text = ("text_config",) if "text_config" in settings else ()
    yield from (((*text, key), value) for key, value in FOREIGN.items())
    parts = [key for key in ("text_config", "vision_config") if key in settings]
    for path in (), *((part,) for part in parts):
        for key, value in (settings[path[0]] if path else settings).items():
            if key in ("model_type", *parts) or re.match(
                r"_|output_|return_|is_enc|use_cache", key
            ):
                continue
            where = (*path, key)
            if value is not None:
                yield where, ...
            if isinstance(value, bool):
                yield where, not value
            elif isinstance(value, int):
                yield from ((where, other) for other in (0, 2 * value + 2, None))
            elif isinstance(value, list):
                yield where, value[::-1]


def edited(settings, edits):
    settings = copy.deepcopy(settings)
    for (*path, key), value in edits:
        part = settings[path[0]] if path else settings
        if value is ...:
            part.pop(key, None)
        else:
            part[key] = value
    return settings


def compare(settings):
    """False if transformers refuses the config. We may refuse, but never list other tensors."""
    Path("config.json").write_text(json.dumps(settings))
    try:
        theirs = saved_shapes(on_meta(AutoConfig.from_pretrained("config.json")))
    except Exception:
        return False
    result = attempt("plan config.json --mesh 1 --json")
    if result.returncode == 0:
        ours = shapes_in(json.loads(result.stdout))
        assert ours == {name: shape for name, shape in theirs.items() if 0 not in shape}
    else:
        assert result.returncode == CHECK_FAILED
        assert_mentions(result.stderr, "missing or out of range|not a whole number")
    return True


def is_runnable(model_type, key):
    """transformers builds a model with any value of these keys, but cannot run it."""
    if key == "head_dim":
        return model_type not in ("helium", "olmoe", "glm4_moe_lite")
    return key not in ("linear_num_key_heads", "linear_num_value_heads", "num_kv_shared_layers")


@pytest.mark.parametrize("model_type", FAMILIES)
def test_other_settings_give_transformers_tensors(model_type):
    settings = json.loads(tiny_config(model_type).to_json_string(use_diff=False))
    edits = [edit for edit in edits_of(settings) if is_runnable(model_type, edit[0][-1])]
    flags = [edit for edit in edits if isinstance(edit[1], bool)]
    # Lists by layer hide the keys that they were computed from.
    by_layer = re.compile(r"(?!num_).*(_types|_layers|per_layer_config)")
    lists = [edit for edit in edits if edit[1] is ... and by_layer.fullmatch(edit[0][-1])]
    singles = [[edit] for edit in random.Random(model_type).sample(edits, 3)]
    assert sum(compare(edited(settings, chosen)) for chosen in [flags, lists, *singles]) >= 2


def aliases_of(model_type):
    names = type(tiny_config(model_type).get_text_config()).attribute_map
    return [alias for alias in names if re.search("experts$|kernel|window", alias)]


@pytest.mark.parametrize("model_type", [*filter(aliases_of, FAMILIES)])
def test_a_size_under_two_names(model_type):
    config = tiny_config(model_type)
    settings = json.loads(config.to_json_string(use_diff=False))
    text = ("text_config",) if "text_config" in settings else ()
    sizes = {alias: getattr(config.get_text_config(), alias) for alias in aliases_of(model_type)}
    assert compare(edited(settings, [((*text, key), size + 2) for key, size in sizes.items()]))


def test_the_keys_that_minimax_m3_is_published_with():
    settings = json.loads(tiny_config("minimax_m3_vl_text").to_json_string(use_diff=False))
    del settings["layer_types"], settings["mlp_layer_types"]
    sparse = {"sparse_attention_freq": [0, 0, 1, 1], "sparse_index_dim": 12}
    assert compare(settings | {"moe_layer_freq": [0, 1, 0, 1], "sparse_attention_config": sparse})
    assert report("plan config.json --mesh 1")["tensors"]


@pytest.mark.parametrize(
    "forged",
    [
        {f"key{i}": 0 for i in range(100_000)},
        {"mlp_only_layers": [-1] * 100_000},
    ],
    ids=["keys", "items"],
)
def test_a_config_cannot_make_each_layer_search_for_long(forged):
    settings = {"model_type": "qwen3_moe"} | tiny_settings("qwen3_moe", num_hidden_layers=100)
    Path("config.json").write_text(json.dumps(settings | forged))
    refused("plan config.json --mesh 1", code=CHECK_FAILED, saying=["limit of 1024"])
