"""Between the form that transformers has in memory and those of the Hub: `merge` and `diff`."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file

from support import forms, tiny
from support.command import CHECK_FAILED, COULD_NOT, assert_verifies, listed, refused, report, run
from support.edits import editing_json
from support.forms import assert_same_weights, config_only, weights_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
STACK = "model.layers.1.mlp.experts.gate_up_proj"


def trained(kind, **changes):
    """Leaves save_pretrained's files in `saved`, and their config alone in `config`."""
    model = tiny.tiny_model(kind, **changes)
    model.save_pretrained("saved")
    config_only("saved")
    return model.state_dict()


def save_as_folder(state, folder="memory"):
    save_file(state, Path(config_only("saved", folder), "model.safetensors"))


@pytest.mark.parametrize("kind", tiny.FAMILIES)
def test_a_state_dict_merges_to_what_save_pretrained_writes(kind):
    torch.save(trained(kind), "last.pt")
    run("merge last.pt --base config -o out")
    assert_same_weights("out", "saved")


@pytest.mark.parametrize("kind", tiny.WITHOUT_TOWERS)
def test_towers_without_rules_move_with_the_rest_or_are_refused(kind):
    if kind == "gemma3n":
        pytest.skip("its tower needs timm")
    config = transformers.AutoConfig.for_model(kind, **tiny.with_towers(kind))
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained("saved")
    torch.save(model.state_dict(), "last.pt")
    if kind in ["gemma4_unified", "kimi_k25"]:
        refused("merge last.pt --base saved -o out", code=COULD_NOT, saying=["tower", "in memory"])
    else:
        run("merge last.pt --base saved -o out")
        assert_same_weights("out", "saved")


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl_moe", "qwen3_5_moe"])
def test_a_base_with_weights_gives_its_form_and_published_forms_stay(kind):
    model = tiny.tiny_model(kind)
    forms.publish(model, "base")
    model.save_pretrained("saved")
    dcp.save({"model": model.state_dict()}, checkpoint_id="dcp")
    run("merge dcp --base base -o out")
    assert_same_weights("out", "base")
    for source in "base", "saved":
        run(f"distribute {source} --mesh 2 -o {source}-shards")
        run(f"merge {source}-shards -o {source}-again")
        assert_same_weights(f"{source}-again", source)
    run("diff base saved")


@pytest.mark.parametrize("kind", ["mixtral", "mistral3"])
def test_shards_keep_the_form_until_they_are_merged_from_their_masters(kind):
    state = trained(kind, tie_word_embeddings=True)
    dcp.save({"model": state}, checkpoint_id="dcp")
    run("distribute dcp --base config --mesh 2x2 --dtype bf16 --master -o shards")
    assert listed("inspect shards").keys() == state.keys() - {"lm_head.weight"}
    assert_verifies("shards")
    run("merge shards --dtype fp32 -o out")
    assert_same_weights("out", "saved")


@pytest.mark.parametrize("kind", ["mixtral", "gemma3"])
def test_a_wrappers_prefix_goes_and_a_tensor_without_a_rule_travels(kind):
    state = trained(kind) | {"v_head.weight": torch.ones(1, 48)}
    torch.save({"state_dict": {f"net.{name}": it for name, it in state.items()}}, "last.ckpt")
    run("merge last.ckpt --base config -o out")
    expected = weights_of("saved") | {"v_head.weight": torch.ones(1, 48)}
    torch.testing.assert_close(weights_of("out"), expected, rtol=0, atol=0)


def test_a_quantizers_tensors_follow_their_modules():
    state = trained("gemma3", tie_word_embeddings=False)
    module = "layers.0.mlp.up_proj"
    save_as_folder(state | {f"model.language_model.{module}.weight.absmax": torch.ones(3)})
    with editing_json(Path("memory/config.json")) as config:
        config["quantization_config"] = {"quant_method": "bitsandbytes"}
    run("merge memory -o out")
    extra = weights_of("out").keys() - weights_of("saved").keys()
    assert extra == {f"language_model.model.{module}.weight.absmax"}


def test_quantized_stacks_are_divided_only_once_they_are_dequantized():
    state = trained("qwen3_moe")
    state[STACK] = state[STACK].to(torch.float8_e4m3fn)
    save_as_folder(state | {f"{STACK}_scale_inv": torch.full([6, 1, 1], 2.0)})
    with editing_json(Path("memory/config.json")) as config:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    assert "names stay" in run("merge memory -o packed").stderr
    assert weights_of("packed").keys() == weights_of("memory").keys()
    run("merge memory --dtype fp32 -o out")
    up = weights_of("out")["model.layers.1.mlp.experts.4.up_proj.weight"]
    assert torch.equal(up, 2 * state[STACK][4, 20:].float())


@pytest.mark.parametrize("layer", ["model.layers.4.", "mtp.layers.0."])
def test_a_prediction_layer_changes_with_the_others(layer):
    def with_copy(weights):
        last = {name: it for name, it in weights.items() if name.startswith("model.layers.3.")}
        copies = {name.replace("model.layers.3.", layer): -it for name, it in last.items()}
        return weights | copies | {f"{layer}enorm.weight": torch.ones(48)}

    torch.save(with_copy(trained("deepseek_v3")), "last.pt")
    forms.call_it_kimi_k2("config")
    run("merge last.pt --base config -o out")
    torch.testing.assert_close(weights_of("out"), with_copy(weights_of("saved")), rtol=0, atol=0)


def test_options_speak_of_the_sources_names():
    save_as_folder(trained("mixtral"))
    run("merge memory --dtype bf16 --keep-dtype", STACK, "-o out")
    kept = {name for name, it in weights_of("out").items() if it.dtype == torch.float32}
    experts = "model.layers.1.block_sparse_moe.experts"
    assert kept == {f"{experts}.{n}.{w}.weight" for n in range(6) for w in ["w1", "w3"]}
    run("merge memory --select", STACK, "-o part")
    assert weights_of("part").keys() == kept


def test_a_stack_of_another_shape_is_refused():
    state = trained("mixtral")
    torch.save(state | {STACK: state[STACK].reshape(3, 160, 48)}, "last.pt")
    refused("merge last.pt --base config -o out", code=CHECK_FAILED, saying=[STACK, "[6, 80, 48]"])


def test_stacks_are_refused_without_rules():
    torch.save(trained("mixtral"), "last.pt")
    with editing_json(Path("config/config.json")) as config:
        config["model_type"] = "newer_moe"
    saying = ["stacked", "save_pretrained"]
    refused("merge last.pt --base config -o out", code=COULD_NOT, saying=saying)


def test_diff_compares_across_forms_in_the_names_of_the_first():
    state = trained("mixtral")
    torch.save(state, "same.pt")
    state[STACK][2, 40, 0] += 1
    torch.save(state, "other.pt")
    run("diff same.pt saved")
    run("diff saved same.pt")
    part = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    for sides, name in [("other.pt saved", STACK), ("saved other.pt", part)]:
        (found,) = report("diff", sides, code=CHECK_FAILED)["differences"]
        assert (found["tensor"], found["elements"]) == (name, 1)


def test_a_bare_model_keeps_its_prefix():
    model = transformers.AutoModel.from_config(tiny.tiny_config("mixtral"))
    model.save_pretrained("saved")
    torch.save(model.state_dict(), "last.pt")
    run("merge last.pt --base saved -o out")
    assert_same_weights("out", "saved")
