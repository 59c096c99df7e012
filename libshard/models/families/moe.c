/* Mixtures of experts with ordinary attention. */
#include "models/families/blocks.h"

#define LOCAL_EXPERTS "experts = num_experts or num_local_experts"
#define NUM_EXPERTS "experts = num_local_experts or num_experts"
#define WIDE_EXPERTS "expert_mlp = intermediate_size"

/* Each expert's gate and up projections alternate, column by column. MXFP4 packs a stack the other
 * way round, in blocks of 32 inputs that share a scale, and tp must then divide between blocks. */
static const cs_node gpt_oss_experts[] = {
    AS(GATE_UP, TENSOR("gate_up_proj", "experts, hidden, [mlp of 2]"),
       TENSOR("gate_up_proj_bias", "experts, [mlp of 2]")),
    AS(DOWN, TENSOR("down_proj", "experts, [mlp], hidden"),
       TENSOR("down_proj_bias", "experts, hidden")),
    BEING(CS_IS_OPTIONAL,
          TENSOR("gate_up_proj_blocks", "experts, [mlp // 32 of 64], hidden // 32, 16"),
          TENSOR("gate_up_proj_scales", "experts, [mlp // 32 of 64], hidden // 32"),
          TENSOR("down_proj_blocks", "experts, hidden, [mlp // 32 of 1], 16"),
          TENSOR("down_proj_scales", "experts, hidden, [mlp // 32 of 1]")),
    {0},
};

static const cs_node gpt_oss[] = {
    PRE_NORMS,
    ATTENTION,
    SINKS("normal(deviation)"),
    TENSOR("mlp.router.weight", "experts, hidden"),
    TENSOR("mlp.router.bias", "experts", .start = "normal(deviation)"),
    USE("mlp.experts", gpt_oss_experts, .traits = CS_IS_EXPERT | CS_IS_STACK),
    {0},
};

static const cs_node llama4[] = {
    PRE_NORMS,
    ATTENTION,
    IF("is_sparse", IN("feed_forward", ROUTER("router"), EXPERTS, SHARED_EXPERTS("shared_expert"))),
    IF("not is_sparse", USE("feed_forward", cs_gated_mlp)),
    {0},
};

static const cs_node aria[] = {
    PRE_NORMS,
    ATTENTION,
    ROUTER("mlp.router"),
    BEING(CS_IS_EXPERT | CS_IS_STACK,
          TENSOR("mlp.experts.fc1.weight", "experts, hidden, [expert_mlp | expert_mlp]"),
          TENSOR("mlp.experts.fc2.weight", "experts, [expert_mlp], hidden")),
    SHARED_EXPERTS("mlp.shared_experts"),
    {0},
};

static const cs_node granite[] = {
    PRE_NORMS,
    ATTENTION,
    SINKS("0"),
    IN("block_sparse_moe", ROUTER("router"), EXPERTS),
    IF("shared_mlp", MATRIX("shared_mlp.input_linear", "[shared_mlp | shared_mlp]", "hidden"),
       MATRIX("shared_mlp.output_linear", "hidden", "[shared_mlp]")),
    {0},
};

/* Some of its layers choose their tokens with an indexer, which every rank needs whole. */
static const cs_node minimax_m3[] = {
    PRE_NORMS,
    ATTENTION,
    HEAD_NORMS,
    IF("has_indexer",
       IN("self_attn.indexer", MATRIX("q_proj", "index_heads * index_head", "hidden"),
          MATRIX("k_proj", "index_head", "hidden"), NORM_OF("q_norm", "index_head"),
          NORM_OF("k_norm", "index_head"))),
    IF("is_sparse", IN("mlp", ROUTER("gate"), ROUTER_BIAS("gate."), EXPERTS,
                       USE("shared_experts", cs_fused_mlp, .settings = SET("mlp = shared_mlp")))),
    IF("not is_sparse", FUSED_MLP),
    {0},
};

/* Each channel of a short convolution is independent. Its router also weighs the shared experts,
 * which are a stack that ep does not divide. */
#define SHORT_CONVOLUTION(path, channels)                                                          \
    TENSOR(path ".conv1d.weight", channels ", 1, sconv_kernel_size or conv_kernel_size")
#define GLOBAL_SCALE(path) TENSOR(path ".global_scale", "1", .start = "1")

static const cs_node inkling[] = {
    PRE_NORMS,
    ATTENTION,
    HEAD_NORMS,
    IN("self_attn", SHORT_CONVOLUTION("k_sconv", KEYS), SHORT_CONVOLUTION("v_sconv", KEYS),
       MATRIX("r_proj", "[heads of d_rel]", "hidden"),
       TENSOR("rel_logits_proj.proj",
              "d_rel, is_sliding ? sliding_window or sliding_window_size : rel_extent")),
    SHORT_CONVOLUTION("attn_sconv", "hidden"),
    SHORT_CONVOLUTION("mlp_sconv", "hidden"),
    MOE(MATRIX("gate", "experts + shared", "hidden"), ROUTER_BIAS("gate."), GLOBAL_SCALE("gate"),
        EXPERTS,
        IN("shared_experts", TENSOR("gate_proj", "shared, [expert_mlp], hidden"),
           TENSOR("up_proj", "shared, [expert_mlp], hidden"),
           TENSOR("down_proj", "shared, hidden, [expert_mlp]"))),
    IF("not is_sparse", GLOBAL_SCALE("mlp")),
    {0},
};

const cs_family cs_moe_families[] = {
    {"mixtral", DECODER(PRE_NORMS, ATTENTION, MOE(ROUTER("gate"), EXPERTS)),
     SET(LOCAL_EXPERTS, WIDE_EXPERTS, "qkv_bias = 0", "num_key_value_heads ?= 8"),
     .saved_names = RENAME(MIXTRAL_NAMES), SAVES_EACH_EXPERT},
    {"minimax_m2",
     DECODER(PRE_NORMS, ATTENTION, WIDE_NORMS, MOE(ROUTER("gate"), ROUTER_BIAS(""), EXPERTS)),
     SET("head_dim ?= 128"), .like = "mixtral", .saved_names = RENAME(MIXTRAL_NAMES),
     SAVES_EACH_EXPERT},
    {"minimax_m3_vl_text", DECODER(USE("", minimax_m3)),
     SET(SPARSE_OR("not given(moe_layer_freq) or each(moe_layer_freq)"),
         "has_indexer = given(layer_types) ? is(layer_types, minimax_m3_sparse) : "
         "each(sparse_attention_config.sparse_attention_freq)",
         "index_heads = sparse_attention_config.sparse_num_index_heads or index_n_heads",
         "index_head = sparse_attention_config.sparse_index_dim or index_head_dim",
         "mlp = dense_intermediate_size", "shared_mlp = shared_intermediate_size",
         "head_dim ?= 128", "num_key_value_heads ?= 4", "norm_start = 0"),
     .like = "mixtral", SAVES_STACKS(0)},

    {"qwen2_moe", DECODER(PRE_NORMS, ATTENTION, QWEN_MOE),
     SET(NUM_EXPERTS, "shared_mlp = count(shared_expert_intermediate_size)",
         "is_sparse = not has(mlp_only_layers, layer) and (layer + 1) % decoder_sparse_step == 0",
         "decoder_sparse_step ?= 1", "qkv_bias = flag(qkv_bias)", "qkv_bias ?= 1", "out_bias = 0",
         "num_key_value_heads ?= 16"),
     SAVES_EACH_EXPERT},
    {"qwen3_moe", DECODER(PRE_NORMS, ATTENTION, HEAD_NORMS, MOE(ROUTER("gate"), EXPERTS)),
     SET("qkv_bias = flag(attention_bias)", "out_bias = qkv_bias", "num_key_value_heads ?= 4"),
     .like = "qwen2_moe", SAVES_EACH_EXPERT},
    {"mellum", LIKE("qwen3_moe", SPARSE_OR("1"), "head_dim ?= 128")},

    {"olmoe", DECODER(PRE_NORMS, ATTENTION, WIDE_NORMS, MOE(ROUTER("gate"), EXPERTS)),
     SET(NUM_EXPERTS, WIDE_EXPERTS, "default_padding = 1"), SAVES_EACH_EXPERT},
    {"flex_olmo", DECODER(ATTENTION, WIDE_NORMS, MOE(ROUTER("gate"), EXPERTS), POST_NORMS),
     SET("default_padding = 100277"), .like = "olmoe", SAVES_EACH_EXPERT},

    /* With DeepSeek's router and shared experts. */
    {"glm4_moe", DECODER(PRE_NORMS, ATTENTION, IF("has_head_norms", HEAD_NORMS), DEEPSEEK_MOE),
     SET(ROUTED_EXPERTS, "shared_mlp = expert_mlp * count(n_shared_experts)",
         "is_sparse = layer >= count(first_k_dense_replace)", "first_k_dense_replace ?= 1",
         "has_head_norms = flag(use_qk_norm)", "out_bias = 0", "num_key_value_heads ?= 8"),
     SAVES_EACH_EXPERT},
    {"solar_open", LIKE("glm4_moe", "is_sparse = 1", "has_head_norms = 0", "head_dim ?= 128")},
    {"dots1", LIKE("glm4_moe", "has_head_norms = 1", "out_bias = qkv_bias",
                   "first_k_dense_replace ?= 0", "num_key_value_heads ?= 32")},
    {"exaone_moe", DECODER(PRE_NORMS, ATTENTION, HEAD_NORMS, DEEPSEEK_MOE),
     SET("experts = num_experts", "shared_mlp = expert_mlp * count(num_shared_experts)",
         SPARSE_OR("layer >= count(first_k_dense_replace)"), "first_k_dense_replace ?= 1",
         "qkv_bias = 0", "num_key_value_heads ?= 32", "default_padding = 0"),
     .saved_names = RENAME({"mlp.gate.e_score", "mlp.e_score"}), SAVES_EACH_EXPERT},
    {"hy_v3",
     DECODER(PRE_NORMS, ATTENTION, HEAD_NORMS,
             MOE(ROUTER("gate"), ROUTER_BIAS(""), EXPERTS, SHARED_EXPERTS("shared_experts"))),
     SET(NUM_EXPERTS, "shared_mlp = expert_mlp * num_shared_experts", SPARSE_OR("layer > 0"),
         "mlp_bias = flag(mlp_bias)", "head_dim ?= 128", "num_key_value_heads ?= 8",
         "initializer_range ?= 0.006"),
     .saved_names = RENAME({"e_score_correction_bias", "expert_bias"},
                           {"mlp.gate.", "mlp.router.gate."}, {"shared_experts", "shared_mlp"}),
     SAVES_EACH_EXPERT},
    {"ernie4_5_moe",
     BLOCK(EMBEDDING("embed_tokens"),
           LAYERS(PRE_NORMS, ATTENTION,
                  MOE(TENSOR("gate.weight", "experts, hidden", .start = "0"),
                      TENSOR("gate.moe_statics.e_score_correction_bias", "1, experts"), EXPERTS,
                      SHARED_EXPERTS("shared_experts"))),
           FINAL_NORM("norm"), HEAD, IF("qkv_bias", HEAD_BIAS)),
     SET("experts = num_experts or moe_num_experts",
         "active_experts = num_experts_per_tok or moe_k",
         "shared_mlp = expert_mlp * count(moe_num_shared_experts)",
         "first_sparse = count(moe_layer_start_index)", "last_sparse = number(moe_layer_end_index)",
         "is_sparse = (layer + 1) % moe_layer_interval == 0 and layer >= first_sparse and "
         "not (last_sparse >= 0 and layer > last_sparse)",
         "moe_layer_interval ?= 1", "moe_layer_start_index ?= 1", "qkv_bias = flag(use_bias)",
         "mlp_bias = qkv_bias", TIED, "num_key_value_heads ?= 4", "default_padding = 0"),
     .saved_names = RENAME({"gate.moe_statics", "moe_statics"}), SAVES_EACH_EXPERT},
    {"laguna",
     DECODER(PRE_NORMS, ATTENTION, HEAD_NORMS,
             MATRIX("self_attn.g_proj", "[heads of gate]", "hidden"),
             MOE(ROUTER("gate"), TENSOR("gate.e_score_correction_bias", "experts"), EXPERTS,
                 SHARED_EXPERTS("shared_experts"))),
     SET("experts = num_experts", "shared_mlp = shared_expert_intermediate_size",
         SPARSE_OR("layer > 0"),
         "heads = each(num_attention_heads_per_layer) or num_attention_heads",
         "gate = is(gating, per-element) or not (is(gating, per-head) or flag(gating)) ? head : 1",
         "gating ?= 1", "head_dim ?= 128", "num_key_value_heads ?= 8"),
     .saved_names =
         RENAME({"mlp.gate.e_score", "mlp.experts.e_score"}, {"shared_experts", "shared_expert"}),
     SAVES_EACH_EXPERT},
    /* Its layers with a sliding window have sinks, and twice the KV heads. */
    {"mimo_v2_flash",
     DECODER(PRE_NORMS, ATTENTION, IF("is_sliding", SINKS("normal(deviation)")),
             MOE(ROUTER("gate"), ROUTER_BIAS("gate."), EXPERTS)),
     SET(ROUTED_EXPERTS, SPARSE_OR("layer > 0"),
         "is_sliding = given(layer_types) ? is(layer_types, sliding_attention) : "
         "layer > 0 and (layer + 1) % 6",
         "kv_heads = num_key_value_heads * (is_sliding ? 2 : 1)", "num_key_value_heads ?= 4",
         "head_dim ?= 192", "value_head = v_head_dim", "out_bias = 0"),
     .saved_names = RENAME({".sinks", ".attention_sink_bias"}), SAVES_EACH_EXPERT},

    {"cohere2_moe",
     DECODER(NORM("input_layernorm"), ATTENTION,
             MOE(ROUTER("gate"), EXPERTS, SHARED_EXPERTS("shared_experts"))),
     SET("experts = num_experts", WIDE_EXPERTS,
         "shared_mlp = expert_mlp * count(num_shared_experts)",
         SPARSE_OR("layer >= (count(first_k_dense_replace) or 0)"), "num_shared_experts ?= 0",
         "mlp = prefix_dense_intermediate_size or intermediate_size", "head_dim ?= 128"),
     .like = "cohere", SAVES_EACH_EXPERT},

    /* These are saved with their experts stacked. */
    {"gpt_oss", DECODER(USE("", gpt_oss)),
     SET(LOCAL_EXPERTS, WIDE_EXPERTS, "attention_bias ?= 1", "head_dim ?= 64",
         "num_key_value_heads ?= 8"),
     SAVES_STACKS(CS_TRANSPOSED_EXPERTS)},
    {"llama4_text", DECODER(USE("", llama4)),
     SET(LOCAL_EXPERTS, WIDE_EXPERTS, "shared_mlp = expert_mlp", "mlp = intermediate_size_mlp",
         "is_sparse = given(moe_layers) ? has(moe_layers, layer) : "
         "(layer + 1) % (interleave_moe_layer_step or 1) == 0",
         "head_dim ?= 128", "num_key_value_heads ?= 8"),
     SAVES_STACKS(CS_TRANSPOSED_EXPERTS)},
    {"aria_text", DECODER(USE("", aria)),
     SET("experts = moe_num_experts", "active_experts = moe_topk", WIDE_EXPERTS,
         "shared_mlp = expert_mlp * count(moe_num_shared_experts)", "mlp_bias = flag(mlp_bias)",
         "default_padding = 2"),
     SAVES_STACKS(CS_TRANSPOSED_EXPERTS)},
    {"granitemoe_swa", DECODER(USE("", granite)),
     SET(LOCAL_EXPERTS, WIDE_EXPERTS, "shared_mlp = count(shared_intermediate_size)"),
     SAVES_STACKS(0)},
    {"inkling_text",
     BLOCK(EMBEDDING("embed_tokens"), NORM("embed_norm"), LAYERS(USE("", inkling)),
           FINAL_NORM("norm"), HEAD),
     SET(ROUTED_EXPERTS, "shared = count(n_shared_experts)",
         SPARSE_OR("layer >= (count(dense_mlp_idx) or 0)"),
         "mlp = dense_intermediate_size or intermediate_size",
         "is_sliding = given(layer_types) ? is(layer_types, hybrid_sliding) : "
         "given(local_layer_ids) ? has(local_layer_ids, layer) : (layer + 1) % 6",
         "heads = is_sliding ? swa_num_attention_heads : num_attention_heads",
         "kv_heads = is_sliding ? swa_num_key_value_heads : num_key_value_heads",
         "head = is_sliding ? swa_head_dim : head_dim", "conv_kernel_size ?= 4", "qkv_bias = 0",
         "tied = 0"),
     SAVES_STACKS(0)},
    {0},
};
