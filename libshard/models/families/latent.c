/* DeepSeek, and the other families with multi-head latent attention. */
#include "models/families/blocks.h"

#define INDEXER USE("self_attn.indexer", cs_indexer)

/* A norm whose output a small MLP gates. */
#define GATED_NORM(path)                                                                           \
    IN(path, NORM("norm"), MATRIX("mlp.fc1", "gated_norm_rank", "hidden"),                         \
       MATRIX("mlp.fc2", "hidden", "gated_norm_rank"))

static const cs_node axk2[] = {
    GATED_NORM("input_layernorm"),
    IF("is_sparse", GATED_NORM("post_attention_layernorm")),
    IF("not is_sparse", NORM("post_attention_layernorm")),
    LATENT_ATTENTION,
    INDEXER,
    DEEPSEEK_MOE,
    {0},
};

/* Hyper-connections keep several residual streams, and learn how to mix them. */
#define STREAM_MIXER(path, outputs, scales)                                                        \
    TENSOR(path "fn", outputs ", hc_mult * hidden"),                                               \
        TENSOR(path "base", outputs, .start = "unknown"),                                          \
        TENSOR(path "scale", scales, .start = "0.01")

static const cs_node hy_v4[] = {
    EMBEDDING("embed_tokens"),
    LAYERS(PRE_NORMS, LATENT_ATTENTION, SINKS("number(learnable_sink_init) or 0"),
           MATRIX("self_attn.gate_proj", "[heads of value_head]", "hidden"),
           IF("has_indexer", INDEXER), DEEPSEEK_MOE, STREAM_MIXER("attn_hc.", "2 * hc_mult", "2"),
           STREAM_MIXER("ffn_hc.", "2 * hc_mult", "2")),
    BEING(CS_IS_LAST, STREAM_MIXER("hc_head.hc_", "hc_mult", "1")),
    FINAL_NORM("norm"),
    HEAD,
    {0},
};

const cs_family cs_latent_families[] = {
    {"deepseek_v3", DECODER(PRE_NORMS, LATENT_ATTENTION, DEEPSEEK_MOE),
     SET("kv_heads = heads", "head = count(qk_nope_head_dim) + count(qk_rope_head_dim)",
         "value_head = v_head_dim", "has_gated_queries = 0", "q_lora_rank ?= 1536", ROUTED_EXPERTS,
         "shared_mlp = expert_mlp * count(n_shared_experts)",
         "is_sparse = layer >= count(first_k_dense_replace)", "first_k_dense_replace ?= 3"),
     SAVES_EACH_EXPERT},
    {"kimi_k2", .like = "deepseek_v3"},
    {"deepseek_v2",
     DECODER(PRE_NORMS, LATENT_ATTENTION,
             MOE(ROUTER("gate"), EXPERTS, SHARED_EXPERTS("shared_experts"))),
     SET("experts = num_experts or n_routed_experts", "mlp_bias = flag(mlp_bias)",
         "first_k_dense_replace ?= 0"),
     .like = "deepseek_v3", SAVES_EACH_EXPERT},
    {"deepseek_v32", DECODER(PRE_NORMS, LATENT_ATTENTION, INDEXER, DEEPSEEK_MOE),
     SET(SPARSE_OR("layer >= count(first_k_dense_replace)"),
         "experts = num_local_experts or num_experts or n_routed_experts"),
     .like = "deepseek_v3", SAVES_EACH_EXPERT},
    {"glm4_moe_lite", LIKE("deepseek_v3", SPARSE_OR("layer > 0"), "q_lora_rank ?= 768")},
    /* Some of its layers reuse the choice of an earlier one's indexer. */
    {"glm_moe_dsa",
     DECODER(PRE_NORMS, LATENT_ATTENTION, IF("has_indexer", INDEXER),
             IF("not has_indexer", BEING(CS_IS_OPTIONAL, INDEXER)), DEEPSEEK_MOE),
     SET("has_indexer = given(indexer_types) ? is(indexer_types, full) : "
         "given(index_topk_pattern) ? is(index_topk_pattern, F) or is(index_topk_pattern, full) : "
         "layer < skipped or (layer + 1 - skipped) % (count(index_topk_freq) or 1) == 0",
         "skipped = count(index_skip_topk_offset)", "index_skip_topk_offset ?= 2",
         "q_lora_rank ?= 2048"),
     .like = "deepseek_v32", SAVES_EACH_EXPERT},
    {"axk1",
     DECODER(PRE_NORMS, LATENT_ATTENTION, DEEPSEEK_MOE,
             IF("is_sparse", NORM("mlp.post_mlp_layernorm"))),
     SET("first_k_dense_replace ?= 1"), .like = "deepseek_v3",
     .saved_names = RENAME({"mlp.post_mlp", "post_mlp"}), SAVES_EACH_EXPERT},
    /* One projection makes each head's query and then its gate. */
    {"axk2", DECODER(USE("", axk2)),
     SET("has_gated_queries = 1", "q_lora_rank ?= 384",
         SPARSE_OR("layer >= count(first_k_dense_replace) and layer % (moe_layer_freq or 1) == 0"),
         "first_k_dense_replace ?= 1"),
     .like = "deepseek_v3",
     .saved_names = RENAME({"q_gate_proj", "q_b_proj"}, {"norm.mlp.fc1", "norm.W_down"},
                           {"norm.mlp.fc2", "norm.W_up"}),
     SAVES_EACH_EXPERT},
    /* save_pretrained does not give back quite the names that it is published with. */
    {"hy_v4", hy_v4,
     SET(SPARSE_OR("layer > 0"), "hc_mult ?= 4", "default_padding = 120002",
         "has_indexer = given(indexer_types) ? not is(indexer_types, shared) : "
         "layer == 0 or layer % 4 == 1",
         "initializer_range ?= 0.006"),
     .like = "deepseek_v3",
     .saved_names =
         RENAME({"attn_hc.", "hc_pre.hc_attn_layer.hc_"}, {"ffn_hc.", "hc_pre.hc_mlp_layer.hc_"},
                {"hc_head.hc_", "hc_pre.hc_head.hc_head_"}, {".sinks", ".learnable_sink_param"},
                {".gate_proj", ".linear_gate"}),
     .older_names =
         RENAME({"hc_pre.", ""}, {"_layer.hc_", "_layer.hc_pre.hc_"},
                {"mlp.linear_gate", "mlp.gate_proj"}, {"experts.linear_gate", "experts.gate_proj"}),
     SAVES_STACKS(0), .other_forms = CS_OLDER_FORM},

    /* Without experts. */
    {"minicpm3", DECODER(PRE_NORMS, LATENT_ATTENTION, GATED_MLP),
     SET("experts = 0", TIED, "mlp_bias = flag(mlp_bias)", "q_lora_rank ?= 768",
         "value_head = v_head_dim or hidden // heads", "initializer_range ?= 0.1"),
     .like = "deepseek_v3"},
    {"youtu",
     BLOCK(WITH(SET("deviation = number(embedding_initializer_range) or 2 * usual_deviation"),
                EMBEDDING("embed_tokens")),
           LAYERS(PRE_NORMS, LATENT_ATTENTION, GATED_MLP), FINAL_NORM("norm"), HEAD),
     SET("experts = 0", TIED, "usual_deviation = number(initializer_range) or sqrt(0.8 / hidden)"),
     .like = "deepseek_v3"},
    {0},
};
