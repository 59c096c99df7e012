"""A tiny transformers model of any family. Its sizes differ from each other, so that no mistake
hides behind a square, and its four layers include each kind that the family has."""

import copy

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

MULTIMODAL = [
    *["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"],
    *["gemma3", "mistral3", "llama4"],
]
WITH_A_PLAN = [
    name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if CONFIG_MAPPING[name].base_model_tp_plan
]
NOT_COVERED = ["hrm_text", "longcat_flash", "phi4_multimodal", "qwen4_exp_text"]
# Multimodal families whose rules list only the language model.
WITHOUT_TOWERS = [
    *["gemma3n", "gemma4", "gemma4_unified", "paligemma", "internvl", "glm4v", "glm4v_moe"],
    "kimi_k25",
]
# transformers cannot build these from their default configs.
NEEDS = {
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1},
    "ministral": {"head_dim": 128},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
}
FAMILIES = sorted({*WITH_A_PLAN, *MULTIMODAL, "gpt_oss"} - {*NOT_COVERED})
# The families that people ask for by name, which get every kind of test.
NAMED = [
    *["gpt_oss", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "gemma3"],
    *["mistral3", "qwen3_moe", "qwen3_next", "mixtral", "deepseek_v3", "glm4", "glm4_moe"],
    *["llama4", "gemma2", "gemma3_text", "olmo2", "olmo3", "granite", "smollm3"],
]


def _each(value, keys):
    return dict.fromkeys(keys.split(), value)


# A family gets those of these keys that its config has.
_TEXT = {
    **_each(101, "vocab_size vocab_size_per_layer_input"),
    "hidden_size": 48,
    **_each(4, "num_hidden_layers num_attention_heads"),
    "num_key_value_heads": 2,
    "head_dim": 16,
    **_each(40, "intermediate_size ffn_dim"),
    **_each(56, "intermediate_size_mlp dense_intermediate_size"),
    "moe_intermediate_size": 20,
    **_each(28, "shared_expert_intermediate_size shared_intermediate_size"),
    **_each(6, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_each(2, "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts"),
    **_each(2, "n_shared_experts num_shared_experts moe_num_shared_experts"),
    **_each(1, "n_group topk_group num_expert_group first_k_dense_replace num_kv_shared_layers"),
    "moe_layer_end_index": -1,
    "interleave_moe_layer_step": 2,
    **{"q_lora_rank": 22, "kv_lora_rank": 18, "v_head_dim": 14},
    **{"qk_nope_head_dim": 10, "qk_rope_head_dim": 16},
    **{"index_n_heads": 3, "index_head_dim": 26, "gated_norm_rank": 5},
    **{"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_num_heads": 4},
    **{"linear_key_head_dim": 6, "linear_value_head_dim": 10, "linear_head_dim": 6},
    **{"hidden_size_per_layer_input": 7, "laurel_rank": 5, "block_size": 4},
    **{"max_position_embeddings": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
_VISION = {
    **_each(24, "hidden_size embed_dim"),
    **_each(2, "num_hidden_layers depth"),
    **_each(4, "num_attention_heads num_heads patch_size"),
    **{"intermediate_size": 36, "out_hidden_size": 48, "image_size": 16, "head_dim": 6},
    **{"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
    **_each(44, "projector_input_dim projector_output_dim vision_output_dim"),
}


def _rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, **parameters}}


_MROPE = _rope(mrope_section=[2, 3, 3])
_OWN = {
    **_each(_rope(mrope_section=[2, 2, 2]), "qwen2_vl qwen2_5_vl"),
    **_each(_MROPE, "qwen3_vl qwen3_vl_moe"),
    **_each({"layer_types": ["sliding_attention", "full_attention"] * 2}, "gemma3n_text"),
    **_each(
        {"layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 32},
        "gemma4_text gemma4_unified_text",
    ),
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE["rope_parameters"]}},
    "inkling_text": {
        "layer_types": ["hybrid_sliding", "hybrid"] * 2,
        "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
        **{"swa_num_attention_heads": 8, "swa_num_key_value_heads": 4, "swa_head_dim": 10},
        **{"d_rel": 3, "rel_extent": 30, "sliding_window_size": 9},
    },
    **_each(_rope(mrope_section=[2, 2, 2]), "glm4v_text"),
    "glm4_moe": {"head_dim": 16},
    "helium": {"head_dim": 12},
    "mimo_v2_flash": {"head_dim": 24},
    "doge": {"num_experts": 16},
}


def _shrunk(default, sizes):
    keys = default.to_dict()
    settings = {key: value for key, value in sizes.items() if key in keys}
    if "kv_lora_rank" in settings:  # latent attention has no grouped heads
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    return settings


def tiny_settings(model_type, vision=None, **changes):
    """The arguments of the family's config. `changes` are to the language model's, and `vision`
    has those to the tower's."""
    default = AutoConfig.for_model(model_type)
    text = _shrunk(default.get_text_config(), _TEXT) | _OWN.get(model_type, {}) | changes
    if model_type not in MULTIMODAL:
        return copy.deepcopy(text)
    tower = _shrunk(default.vision_config, _VISION | (vision or {}))
    whole = {"text_config": text, "vision_config": tower}
    if "tie_word_embeddings" in changes:
        whole["tie_word_embeddings"] = changes["tie_word_embeddings"]
    return copy.deepcopy(whole | ({"mm_tokens_per_image": 4} if model_type == "gemma3" else {}))


def with_towers(model_type):
    """The arguments of the config of a family in WITHOUT_TOWERS."""
    default = AutoConfig.for_model(model_type)
    text = default.text_config.model_type
    vision = default.vision_config or default.sub_configs["vision_config"]()
    return {
        "text_config": tiny_settings(text) | {"model_type": text},
        "vision_config": _shrunk(vision, _VISION | {"num_key_value_heads": 4, "mm_embed_dim": 24}),
    }


def tiny_config(model_type, **changes):
    return AutoConfig.for_model(model_type, **tiny_settings(model_type, **changes))


def auto_class(model_type):
    return AutoModelForImageTextToText if model_type in MULTIMODAL else AutoModelForCausalLM


def build(config, **options):
    """With transformers' own initial values, or none under `torch.device("meta")`."""
    return auto_class(config.model_type).from_config(config, **options)


def tiny_model(model_type, **changes):
    """Every value is random, since constant biases and norms would hide a wrong slice."""
    torch.manual_seed(0)
    model = build(tiny_config(model_type, **changes))
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and not name.endswith(("_decay", "slope_rate")):
            tensor.normal_(std=0.2)
    return model.eval()
