/* The blocks that families share, and the words in which their tables are written. */
#ifndef CS_MODELS_FAMILIES_BLOCKS_H
#define CS_MODELS_FAMILIES_BLOCKS_H

#include "models/families/families.h"

/* clang-format off */

/* ---- Nodes. Each of these is one, and most take further nodes or fields at their end. ---- */

#define BLOCK(...) ((const cs_node[]){__VA_ARGS__, {0}})
#define SET(...) CS_WORDS(__VA_ARGS__)
#define RENAME(...) ((const cs_renaming[]){__VA_ARGS__, {0}})

/* The fields of a family that is another but for some settings. */
#define LIKE(other, ...) .like = (other), .settings = SET(__VA_ARGS__)

#define TENSOR(path, ...) {.name = path, .shape = __VA_ARGS__}
#define USE(path, ...) {.name = path, .block = __VA_ARGS__}
#define IN(path, ...) USE(path, BLOCK(__VA_ARGS__))
#define IF(condition, ...) USE("", BLOCK(__VA_ARGS__), .when = (condition))
#define WITH(own_settings, ...) USE("", BLOCK(__VA_ARGS__), .settings = (own_settings))
#define AS(own_slot, ...) USE("", BLOCK(__VA_ARGS__), .slot = CS_##own_slot)
#define BEING(own_traits, ...) USE("", BLOCK(__VA_ARGS__), .traits = (own_traits))

/* A buffer that some releases of transformers have saved. */
#define STALE_BUFFER(path) TENSOR(path, NULL, .traits = CS_IS_BUFFER | CS_IS_OPTIONAL)

/* As in Megatron, tp divides the outputs of the projections into a module, and the inputs of the one
 * out of it. `has_bias` is a formula. */
#define LINEAR(path, outputs, inputs, has_bias) \
    IN(path, TENSOR("weight", outputs ", " inputs), TENSOR("bias", outputs, .when = (has_bias)))
#define MATRIX(path, outputs, inputs) LINEAR(path, outputs, inputs, "0")
#define NORM_OF(path, size) \
    IN(path, TENSOR("weight", size, .start = "norm_start"), TENSOR("bias", size, .when = "norm_bias"))
#define NORM(path) NORM_OF(path, "hidden")

#define TIED "tie_word_embeddings ?= 1"
#define QUERIES "[heads of head]"
#define KEYS "[kv_heads of head repeat]"

/* ---- A language model, given the nodes of a layer ---- */

#define EMBEDDING(path) \
    TENSOR(path ".weight", "[vocab], embedding", .slot = CS_TOKENS, .traits = CS_HAS_PADDING_ROW)
#define LAYERS(...) IN("layers.{layer}", __VA_ARGS__)
#define FINAL_NORM(path) BEING(CS_IS_LAST, AS(FINAL_NORM, NORM(path)))
#define HEAD TENSOR("lm_head.weight", "[vocab], embedding", .slot = CS_HEAD, .traits = CS_IS_LAST)
#define HEAD_BIAS TENSOR("lm_head.bias", "[vocab]", .slot = CS_HEAD, .traits = CS_IS_LAST)
#define DECODER(...) BLOCK(EMBEDDING("embed_tokens"), LAYERS(__VA_ARGS__), FINAL_NORM("norm"), HEAD)

/* ---- The usual parts of a layer ---- */

#define PRE_NORMS \
    AS(ATTENTION_NORM, NORM("input_layernorm")), AS(MLP_NORM, NORM("post_attention_layernorm"))
#define POST_NORMS \
    AS(ATTENTION_OUT_NORM, NORM("post_attention_layernorm")), \
    AS(MLP_OUT_NORM, NORM("post_feedforward_layernorm"))
#define ATTENTION USE("self_attn", cs_attention)
#define HEAD_NORMS USE("self_attn", cs_head_norms)
#define WIDE_NORMS USE("self_attn", cs_wide_norms)
#define SINKS(initial) TENSOR("self_attn.sinks", "[heads of 1]", .start = (initial))
#define LATENT_ATTENTION USE("self_attn", cs_latent_attention)
#define GATED_MLP USE("mlp", cs_gated_mlp)
#define FUSED_MLP USE("mlp", cs_fused_mlp)
#define PLAIN_MLP(up, down) \
    AS(UP, LINEAR(up, "[mlp]", "hidden", "mlp_bias")), \
    AS(DOWN, LINEAR(down, "hidden", "[mlp]", "mlp_bias"))

/* ---- A mixture of experts, in the layers where `is_sparse` holds, and an MLP in the rest ---- */

#define MOE(...) IF("is_sparse", IN("mlp", __VA_ARGS__)), IF("not is_sparse", GATED_MLP)
#define ROUTER(path) MATRIX(path, "experts", "hidden")
#define ROUTER_BIAS(path) TENSOR(path "e_score_correction_bias", "experts", .traits = CS_IS_BUFFER)
#define EXPERTS USE("experts", cs_experts, .traits = CS_IS_EXPERT)
#define SHARED_EXPERTS(path) USE(path, cs_shared_experts)
#define DEEPSEEK_MOE \
    MOE(ROUTER("gate"), ROUTER_BIAS("gate."), EXPERTS, SHARED_EXPERTS("shared_experts"))
#define QWEN_MOE \
    MOE(ROUTER("gate"), EXPERTS, SHARED_EXPERTS("shared_expert"), \
        MATRIX("shared_expert_gate", "1", "hidden"))
#define MIXTRAL_NAMES \
    {".mlp.", ".block_sparse_moe."}, {"experts.#.gate_proj", "experts.#.w1"}, \
    {"experts.#.down_proj", "experts.#.w2"}, {"experts.#.up_proj", "experts.#.w3"}
/* The forms of a family whose experts are saved one by one, and of one that saves their stacks. */
#define SAVES_EACH_EXPERT .memory_form = CS_STACKED_EXPERTS
#define SAVES_STACKS(bits) \
    .saved_form = CS_STACKED_EXPERTS | (bits), .memory_form = CS_STACKED_EXPERTS | (bits)
/* The language model of a multimodal one may be saved alone, under the prefix that it had there. */
#define ALONE_OR_NESTED \
    .prefixes = {{.text = "model."}, {.text = "model.language_model."}}, \
    .other_forms = CS_OTHER_PREFIXES
/* Where a config has two names for a size, the one that wins in transformers comes first. */
#define ROUTED_EXPERTS "experts = num_local_experts or n_routed_experts"
/* A setting's formula, for configs that may list each layer's kind of MLP. */
#define SPARSE_OR(otherwise) \
    "is_sparse = given(mlp_layer_types) ? is(mlp_layer_types, sparse) : " otherwise

/* clang-format on */

extern const cs_node cs_attention[], cs_head_norms[], cs_wide_norms[], cs_fused_attention[],
    cs_latent_attention[], cs_indexer[];
extern const cs_node cs_gated_mlp[], cs_fused_mlp[], cs_experts[], cs_shared_experts[];

/* The families, a list for each file. Each list ends with a NULL model_type. */
extern const cs_family cs_early_families[], cs_dense_families[], cs_gemma_families[],
    cs_moe_families[], cs_latent_families[], cs_hybrid_families[], cs_multimodal_families[];

#endif
