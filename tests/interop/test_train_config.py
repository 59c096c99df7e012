"""What config.json asks for is done as transformers does it, or refused by name."""

import shutil

import pytest
import torch

from support import parity, reference
from support.chat import write_lines
from support.command import CHECK_FAILED, COLOTRAIN, COULD_NOT, refused
from support.edits import editing_json
from support.families import DENSE, FULL, SLIDING
from support.parity import assert_steps_match, assert_tells_apart, colotrain
from support.reference import Recipe

RECIPE = Recipe(steps=3, global_batch=2, seq_len=20)

LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
# A RoPE type, its settings, and settings that a faulty reader might end up with.
ROPES = {
    "default": ("default", {}, {"rope_theta": 10_000.0}),
    "linear": ("linear", {"factor": 3.0}, {"factor": 1.0}),
    "dynamic": ("dynamic", {"factor": 3.0}, {"factor": 1.0}),
    "llama3": ("llama3", {"factor": 8.0, **LLAMA3}, {"high_freq_factor": 2.0}),
    "yarn": ("yarn", YARN, {"attention_factor": 1.0}),
    "yarn-betas": ("yarn", {**YARN, "beta_fast": 4.0, "beta_slow": 0.5}, {"beta_fast": 32.0}),
    "yarn-untruncated": ("yarn", {**YARN, "truncate": False}, {"truncate": True}),
    "yarn-amplitude": ("yarn", {**YARN, "attention_factor": 0.8}, {"attention_factor": None}),
    "yarn-mscale": ("yarn", {**YARN, "mscale": 2.0, "mscale_all_dim": 0.5}, {"mscale": 1.5}),
}
WINDOWED = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
ORIGINAL = "original_max_position_embeddings"
STILL = {"hidden_dropout": 0.0}
OLD_YARN = {"rope_type": "yarn", **YARN}
OLD_ROPES = {"rope_parameters": None, "rope_theta": 300.0, "rope_scaling": OLD_YARN}
# A model, its settings, and the nearest mistake.
OPTIONS = [
    ("mistral", {"sliding_window": 5}, {"sliding_window": 6}),
    ("mistral", {"sliding_window": None}, {"sliding_window": 12}),
    ("qwen2", {**WINDOWED, "layer_types": None}, {"max_window_layers": 0}),
    ("qwen2", {**WINDOWED, "layer_types": [SLIDING, FULL]}, {"layer_types": [FULL, SLIDING]}),
    ("qwen3", {**WINDOWED, "layer_types": [FULL, SLIDING]}, {"sliding_window": 4}),
    (
        "qwen3",
        {**WINDOWED, "use_sliding_window": False, "layer_types": None},
        {"use_sliding_window": True},
    ),
    ("gpt2", {"scale_attn_weights": False}, {"scale_attn_weights": True}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, {"scale_attn_by_inverse_layer_idx": False}),
    (
        "gpt2",
        {"reorder_and_upcast_attn": True, "scale_attn_by_inverse_layer_idx": True},
        {"scale_attn_by_inverse_layer_idx": False},
    ),
    ("gpt2", {"layer_norm_epsilon": 0.01}, {"layer_norm_epsilon": 1e-5}),
    ("qwen3", {"rms_norm_eps": 0.01}, {"rms_norm_eps": 1e-6}),
    ("opt", {"activation_function": "gelu"}, {"activation_function": "relu"}),
    *(("llama", {"hidden_act": name}, {"hidden_act": "silu"}) for name in ["relu", "gelu"]),
    ("llama", {"hidden_act": "gelu_pytorch_tanh"}, {"hidden_act": "silu"}),
    ("llama", {"hidden_act": "swish"}, {"hidden_act": "gelu"}),
    *(
        ("gpt2", {"activation_function": name}, {"activation_function": "gelu_new"})
        for name in ["relu", "silu"]
    ),
    ("gemma2", {"attn_logit_softcapping": None}, {"attn_logit_softcapping": 2.0}),
    ("gemma2", {"final_logit_softcapping": None}, {"final_logit_softcapping": 3.0}),
    ("gemma3", {"final_logit_softcapping": 3.0}, {"final_logit_softcapping": None}),
    ("gemma3", {**OLD_ROPES, "rope_local_base_freq": 20.0}, {"rope_local_base_freq": 300.0}),
    ("gemma3", {"layer_types": None, "sliding_window_pattern": 2}, {"sliding_window_pattern": 3}),
    ("olmo3", {"rope_parameters": None, "rope_scaling": OLD_YARN}, {"rope_scaling": None}),
    ("neox-partial", {**STILL, "use_parallel_residual": False}, {"use_parallel_residual": True}),
    (
        "neox-partial",
        {**STILL, "rope_parameters": None, "rotary_pct": 0.4, "rotary_emb_base": 50},
        {"rotary_pct": 0.7},
    ),
    # The sequence is longer than that, so the long factors apply.
    ("phi3-longrope", {ORIGINAL: 19}, {ORIGINAL: 20}),
    (
        "smollm3",
        {"no_rope_layers": None, "layer_types": None, "no_rope_layer_interval": 1},
        {"no_rope_layer_interval": 2},
    ),
]
EXACT_GELUS = ["gelu", "gelu_python"]
TANH_GELUS = ["gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh", "gelu_pytorch_tanh"]


def configure(settings):
    with editing_json("model/config.json") as config:
        config.update(settings)


def expectation(settings):
    configure(settings)
    samples = parity.write_tokens(seq_len=RECIPE.seq_len)
    return reference.train("model", samples, RECIPE).steps


def assert_honours(settings, mistake):
    expected = expectation(settings)
    steps = colotrain(RECIPE, "--no-save")
    assert_steps_match(steps, expected)
    assert_tells_apart(steps, expectation(mistake))


def spelled(spelling, kind, settings):
    """As transformers 5 writes RoPE settings, or as the two earlier generations did."""
    settings = {"rope_theta": 50.0, **settings}
    if spelling == "rope_parameters":
        return {spelling: {"rope_type": kind, **settings}}
    base = settings.pop("rope_theta")
    scaling = None if kind == "default" else {spelling: kind, **settings}
    return {"rope_theta": base, "rope_scaling": scaling}


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_type", "type"])
@pytest.mark.parametrize("rope", ROPES)
def test_rope(rope, spelling):
    kind, settings, mistake = ROPES[rope]
    length = 8 if kind == "dynamic" else 256  # Dynamic scaling sets in beyond the length.
    parity.save_model("llama", head_dim=16, max_position_embeddings=length)
    with editing_json("model/config.json") as config:
        del config["rope_parameters"]
    assert_honours(spelled(spelling, kind, settings), spelled(spelling, kind, settings | mistake))


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("phi3-longrope", {ORIGINAL: 8}),
        ("llama", {"max_position_embeddings": 8, **spelled("type", "dynamic", {"factor": 3.0})}),
    ],
    ids=["longrope", "dynamic"],
)
def test_rope_scales_each_record_by_its_own_length(variant, settings):
    parity.save_model(variant)
    configure(settings)
    records = [torch.arange(length) * 7 % 50 + 1 for length in (5, 8, 9, 14, 6)]
    write_lines("a.jsonl", [{"input_ids": ids.tolist()} for ids in records])
    total = 0
    for ids in records:  # A model remembers the longest sequence that it has seen.
        model = reference.load("model", dropout=0)
        total += model(ids[None], labels=ids[None]).loss.item() * (len(ids) - 1)
    wanted = total / sum(len(ids) - 1 for ids in records)
    for batch in "--global-batch 2 --micro-batch 2", "--global-batch 5 --no-pack":
        steps = colotrain(RECIPE, "--data a.jsonl --seq-len 24 --steps 1 --no-save", batch)
        assert steps[0]["loss"] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize(("variant", "settings", "mistake"), OPTIONS, ids=str)
def test_an_option(variant, settings, mistake):
    parity.save_model(variant)
    assert_honours(settings, mistake)


@pytest.mark.parametrize("name", EXACT_GELUS + TANH_GELUS)
def test_each_gelu_is_the_exact_one_or_the_approximation(name):
    """The two differ by less than the tolerance, so the right one has to be much the nearer."""
    parity.save_model("gpt2")
    mistaken = expectation({"activation_function": "gelu_new" if name in EXACT_GELUS else "gelu"})
    expected = expectation({"activation_function": name})
    steps = colotrain(RECIPE, "--no-save")
    assert_steps_match(steps, expected)
    right, wrong = (parity.deviation(steps, other, "grad_norm") for other in [expected, mistaken])
    assert right < wrong / 5


# What decides the tensors must be saved as the defaults have it. Some depths reach the end of a
# family's pattern of layers.
AS_BY_DEFAULT = {
    "qwen3": {"head_dim": 128},
    "gemma2": {"head_dim": 256, "attention_bias": False},
    "gemma3": {"head_dim": 256, "num_hidden_layers": 6, "layer_types": None},
    "neox-partial": {"hidden_size": 96},
    "olmo2": {"attention_bias": False},
    "granite": {"mlp_bias": False},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layers": None},
}


@pytest.mark.parametrize("variant", ["gpt2", "opt", "llama", "mistral", "qwen2", "qwen3", *DENSE])
def test_absent_settings_take_the_defaults_of_transformers(variant):
    parity.save_model(variant, **AS_BY_DEFAULT.get(variant, {}))
    sizes = ["size", "num_", "n_layer", "n_head", "n_embd", "position", "ffn_dim", "proj_dim"]
    with editing_json("model/config.json") as config:
        for key in list(config):
            if not any(part in key for part in [*sizes, "model_type", "tie_word"]):
                del config[key]
        if variant in ["phi3-longrope", "smollm3"]:  # whose default is beyond this vocabulary
            config["pad_token_id"] = 0
    recipe = Recipe(steps=3, dropout=None)
    expected = reference.train("model", parity.write_tokens(), recipe)
    assert_steps_match(colotrain(recipe, "--no-save"), expected.steps)


@pytest.mark.parametrize(
    ("variant", "key", "value", "named"),
    [
        ("llama", "rope_parameters", {"rope_type": "proportional"}, "proportional"),
        ("llama", "rope_scaling", {"type": "novel", "factor": 2.0}, "novel"),
        ("llama", "rope_parameters", {FULL: {"rope_type": "default"}}, "rope_parameters"),
        ("llama", "rope_parameters", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", "rope_scaling", 4.0, None),
        ("llama", "partial_rotary_factor", 0.5, None),
        ("llama", "rope_interleaved", True, None),
        ("llama", "hidden_act", "relu2", None),
        ("llama", "is_causal", False, None),
        ("llama", "quantization_config", {"quant_method": "gptq", "bits": 4}, None),
        ("llama", "architectures", ["LlamaForSequenceClassification"], None),
        ("mistral", "layer_types", [FULL, SLIDING], None),
        ("qwen2", "layer_types", [FULL, "linear_attention"], None),
        ("gpt2", "activation_function", "quick_gelu", None),
        ("gpt2", "add_cross_attention", True, None),
        ("gpt2", "pruned_heads", {"0": [1]}, None),
        ("opt", "layerdrop", 0.1, None),
        ("neox", "rope_parameters", {"partial_rotary_factor": 0.75}, "partial_rotary_factor"),
        ("phi3", "layer_types", [FULL, SLIDING], None),
        ("bloom", "model_type", "bloom", None),
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_name(tiny_model, variant, key, value, named):
    assert_refused(tiny_model(variant), {key: value}, COULD_NOT, named or key)


@pytest.mark.parametrize(
    ("variant", "key", "value"),
    [
        ("gemma2", "use_bidirectional_attention", True),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "rope_parameters", {"rope_type": "default", "rope_theta": 100.0}),
        ("olmo3", "rope_theta", 10_000.0),
    ],
    ids=str,
)
def test_what_a_newer_family_lacks_is_refused_by_name(variant, key, value):
    assert_refused(parity.save_model(variant, "saved"), {key: value}, COULD_NOT, key)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"rope_parameters": {"rope_type": "longrope", "short_factor": [1]}}, "short_factor"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"attention_dropout": 1}, "attention_dropout"),
        ({"mlp_bias": "true"}, "mlp_bias"),
    ],
    ids=str,
)
def test_a_senseless_setting_is_refused_by_name(tiny_model, settings, named):
    assert_refused(tiny_model("llama"), settings, CHECK_FAILED, named)


def assert_refused(model, settings, code, named):
    shutil.copytree(model, "model")
    configure(settings)
    parity.write_tokens()
    saying = ["config.json", named]
    refused(parity.job(), RECIPE.flags(), program=COLOTRAIN, code=code, saying=saying)
