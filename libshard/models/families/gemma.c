/* Gemma's language models. */
#include "models/families/blocks.h"

#define SANDWICH_NORMS                                                                             \
    AS(ATTENTION_NORM, NORM("input_layernorm")), AS(MLP_NORM, NORM("pre_feedforward_layernorm")),  \
        POST_NORMS

/* From Gemma 3n on, the last layers may reuse the keys and values of earlier ones. Published
 * checkpoints still have their projections, which transformers ignores. */
static const cs_node own_keys_and_values[] = {
    LINEAR("k_proj", KEYS, "hidden", "qkv_bias"),
    NORM_OF("k_norm", "head"),
    IF("not keys_are_values", LINEAR("v_proj", KEYS, "hidden", "qkv_bias")),
    {0},
};

static const cs_node sharing_attention[] = {
    LINEAR("q_proj", QUERIES, "hidden", "qkv_bias"),
    NORM_OF("q_norm", "head"),
    IF("not shares_kv", USE("", own_keys_and_values)),
    IF("shares_kv", USE("", own_keys_and_values, .traits = CS_IS_OPTIONAL)),
    LINEAR("o_proj", "hidden", QUERIES, "out_bias"),
    {0},
};

/* Each layer may also get a small embedding of its own. */
static const cs_node layer_inputs[] = {
    TENSOR("embed_tokens_per_layer.weight", "[vocab_size_per_layer_input], layers * layer_input",
           .traits = CS_HAS_PADDING_ROW),
    MATRIX("per_layer_model_projection", "layers * layer_input", "hidden"),
    NORM_OF("per_layer_projection_norm", "layer_input"),
    LAYERS(MATRIX("per_layer_input_gate", "layer_input", "hidden"),
           MATRIX("per_layer_projection", "hidden", "layer_input"),
           NORM("post_per_layer_input_norm")),
    {0},
};

static const cs_node gemma3n[] = {
    EMBEDDING("embed_tokens"),
    USE("", layer_inputs),
    IN("altup_projections.{block}", TENSOR("weight", "hidden, hidden")),
    LAYERS(SANDWICH_NORMS, USE("self_attn", sharing_attention), GATED_MLP,
           IN("altup", TENSOR("correct_output_scale", "hidden", .start = "0"),
              MATRIX("correction_coefs", "altup_num_inputs", "altup_num_inputs"),
              MATRIX("prediction_coefs", "altup_num_inputs * altup_num_inputs", "altup_num_inputs"),
              MATRIX("modality_router", "altup_num_inputs", "hidden"), NORM("router_norm")),
           IN("laurel", MATRIX("linear_left", "laurel_rank", "hidden"),
              MATRIX("linear_right", "hidden", "laurel_rank"), NORM("post_laurel_norm"))),
    BEING(CS_IS_LAST, IN("altup_unembed_projections.{block}", TENSOR("weight", "hidden, hidden"))),
    FINAL_NORM("norm"),
    HEAD,
    {0},
};

/* Its experts work beside the MLP. */
static const cs_node gemma4[] = {
    EMBEDDING("embed_tokens"),
    IF("layer_input", USE("", layer_inputs)),
    LAYERS(SANDWICH_NORMS, USE("self_attn", sharing_attention), GATED_MLP,
           TENSOR("layer_scalar", "1", .traits = CS_IS_BUFFER, .start = "1"),
           IF("experts", EXPERTS, ROUTER("router.proj"),
              TENSOR("router.scale", "hidden", .start = "1"),
              TENSOR("router.per_expert_scale", "experts", .start = "1"),
              NORM("pre_feedforward_layernorm_2"), NORM("post_feedforward_layernorm_1"),
              NORM("post_feedforward_layernorm_2"))),
    FINAL_NORM("norm"),
    HEAD,
    {0},
};

#define SHARED_KV                                                                                  \
    "first_sharing = layers - (count(num_kv_shared_layers) or 0)",                                 \
        "shares_kv = first_sharing > 0 and layer >= first_sharing",                                \
        "layer_input = count(hidden_size_per_layer_input)", "hidden_size_per_layer_input ?= 256",  \
        "vocab_size_per_layer_input ?= 262144", "norm_start = 1"

const cs_family cs_gemma_families[] = {
    /* Its norms add 1 to their weights. */
    {"gemma", DECODER(PRE_NORMS, ATTENTION, GATED_MLP),
     .settings = SET(TIED, "head_dim ?= 256", "num_key_value_heads ?= 16", "norm_start = 0",
                     "default_padding = 0")},
    {"gemma2", DECODER(SANDWICH_NORMS, ATTENTION, GATED_MLP), SET("num_key_value_heads ?= 4"),
     .like = "gemma"},
    {"vaultgemma",
     DECODER(NORM("input_layernorm"), NORM("pre_feedforward_layernorm"), ATTENTION, GATED_MLP),
     .like = "gemma2"},
    {"gemma3_text", DECODER(SANDWICH_NORMS, ATTENTION, HEAD_NORMS, GATED_MLP), .like = "gemma2"},
    {"gemma3n_text", gemma3n,
     SET(SHARED_KV, "num_kv_shared_layers ?= 15", "keys_are_values = 0",
         "mlp = each(intermediate_size)", "blocks = altup_num_inputs - 1", "altup_num_inputs ?= 4",
         "laurel_rank ?= 64", "num_key_value_heads ?= 2"),
     .like = "gemma", ALONE_OR_NESTED},
    /* Its layers of full attention have larger heads. */
    {"gemma4_text", gemma4,
     SET(SHARED_KV,
         "is_global = layer == layers - 1 or "
         "(given(layer_types) ? is(layer_types, full_attention) : layer % 6 == 5)",
         "keys_are_values = flag(attention_k_eq_v) and is_global",
         "head = (given(per_layer_config) ? own(head_dim) : is_global and (global_head_dim or "
         "512)) "
         "or head_dim",
         "kv_heads = (given(per_layer_config) ? own(num_key_value_heads) : "
         "keys_are_values and num_global_key_value_heads) or num_key_value_heads",
         "mlp = intermediate_size * (flag(use_double_wide_mlp) and shares_kv ? 2 : 1)",
         "experts = flag(enable_moe_block) and num_experts", "active_experts = top_k_experts"),
     .like = "gemma2", SAVES_STACKS(0)},
    {"gemma4_unified_text", LIKE("gemma4_text", "layer_input = 0", "experts = 0")},
    {0},
};
