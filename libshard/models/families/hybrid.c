/* Families that have linear attention in some of their layers. Its heads are independent, as those
 * of ordinary attention are, and so is each channel of its short convolutions. */
#include "models/families/blocks.h"

/* ---- Gated DeltaNet. Each key head serves a group of value heads, which stay with it. ---- */

#define KEY_ROWS "key_heads of key_head"
#define VALUE_ROWS "key_heads of group * linear_value_head"
#define DELTA_NET_SIZES                                                                            \
    "key_heads = linear_num_key_heads", "key_head = linear_key_head_dim",                          \
        "group = linear_num_value_heads // key_heads",                                             \
        "linear_value_head = linear_value_head_dim", "linear_conv_kernel_dim ?= 4"
#define IS_LINEAR_OR(otherwise)                                                                    \
    "is_linear = given(layer_types) ? "                                                            \
    "not (is(layer_types, full_attention) or is(layer_types, attention)) : " otherwise
#define CONVOLUTION(path, channels) TENSOR(path ".weight", channels ", 1, linear_conv_kernel_dim")
#define QKV_ROWS "[" KEY_ROWS " | " KEY_ROWS " | " VALUE_ROWS "]"

/* Published files have a convolution for each of Q, K and V. transformers joins them, and saves
 * them as equal thirds, which tp cannot divide unless they are the same three. */
#define CONVOLUTIONS(queries, keys, values)                                                        \
    AS(QUERY, CONVOLUTION("q_conv1d", queries)), AS(KEY, CONVOLUTION("k_conv1d", keys)),           \
        AS(VALUE, CONVOLUTION("v_conv1d", values))

static const cs_node joined_convolutions[] = {
    IF("in_memory", AS(QKV, CONVOLUTION("conv1d", QKV_ROWS))),
    IF("not in_memory",
       WITH(SET("by_heads = older or key_head == group * linear_value_head",
                "all = key_heads * (2 * key_head + group * linear_value_head)",
                "third = (all + 2) // 3"),
            IF("by_heads", CONVOLUTIONS("[" KEY_ROWS "]", "[" KEY_ROWS "]", "[" VALUE_ROWS "]")),
            IF("not by_heads", CONVOLUTIONS("third", "third", "all - 2 * third")))),
    {0},
};

static const cs_node qwen_delta_net[] = {
    CONVOLUTION("conv1d", QKV_ROWS),
    TENSOR("dt_bias", "[key_heads of group]", .start = "1"),
    TENSOR("A_log", "[key_heads of group]", .start = "log_uniform(0.01, 16)"),
    TENSOR("norm.weight", "linear_value_head", .start = "1"),
    MATRIX("out_proj", "hidden", "[" VALUE_ROWS "]"),
    {0},
};

/* Its projections have all that one key head needs, and then the next one's. */
static const cs_node qwen3_next[] = {
    PRE_NORMS,
    IF("not is_linear", ATTENTION, HEAD_NORMS),
    IF("is_linear",
       IN("linear_attn", USE("", qwen_delta_net),
          MATRIX("in_proj_qkvz", "[key_heads of 2 * (key_head + group * linear_value_head)]",
                 "hidden"),
          MATRIX("in_proj_ba", "[key_heads of 2 * group]", "hidden"))),
    QWEN_MOE,
    {0},
};

static const cs_node qwen3_5[] = {
    PRE_NORMS,
    IF("not is_linear", ATTENTION, HEAD_NORMS),
    IF("is_linear",
       IN("linear_attn", USE("", qwen_delta_net), MATRIX("in_proj_qkv", QKV_ROWS, "hidden"),
          MATRIX("in_proj_z", "[" VALUE_ROWS "]", "hidden"),
          MATRIX("in_proj_b", "[key_heads of group]", "hidden"),
          MATRIX("in_proj_a", "[key_heads of group]", "hidden"))),
    QWEN_MOE,
    {0},
};

static const cs_node olmo[] = {
    IF("not is_linear", ATTENTION, WIDE_NORMS, POST_NORMS),
    IF("is_linear", PRE_NORMS,
       IN("linear_attn", MATRIX("q_proj", "[" KEY_ROWS "]", "hidden"),
          MATRIX("k_proj", "[" KEY_ROWS "]", "hidden"),
          MATRIX("v_proj", "[" VALUE_ROWS "]", "hidden"),
          MATRIX("g_proj", "[" VALUE_ROWS "]", "hidden"),
          MATRIX("a_proj", "[key_heads of group]", "hidden"),
          MATRIX("b_proj", "[key_heads of group]", "hidden"), USE("", joined_convolutions),
          TENSOR("A_log", "[key_heads of group]", .start = "unknown"),
          TENSOR("dt_bias", "[key_heads of group]", .start = "unknown"),
          NORM_OF("o_norm", "linear_value_head"), MATRIX("o_proj", "hidden", "[" VALUE_ROWS "]"))),
    GATED_MLP,
    {0},
};

/* Kimi Delta Attention. Its gates go through a low rank, which every head reads. */
static const cs_node kimi_delta_attention[] = {
    MATRIX("q_proj", "[" KEY_ROWS "]", "hidden"),
    MATRIX("k_proj", "[" KEY_ROWS "]", "hidden"),
    MATRIX("v_proj", "[" KEY_ROWS "]", "hidden"),
    USE("", joined_convolutions),
    IN("forget_gate", MATRIX("f_a_proj", "key_head", "hidden"),
       MATRIX("f_b_proj", "[" KEY_ROWS "]", "key_head"),
       TENSOR("dt_bias", "[" KEY_ROWS "]", .start = "unknown"),
       TENSOR("A_log", "1, 1, [key_heads of 1], 1", .start = "unknown")),
    MATRIX("b_proj", "[key_heads of 1]", "hidden"),
    MATRIX("g_a_proj", "key_head", "hidden"),
    MATRIX("g_b_proj", "[" KEY_ROWS "]", "key_head"),
    NORM_OF("o_norm", "key_head"),
    MATRIX("o_proj", "hidden", "[" KEY_ROWS "]"),
    {0},
};

/* Its norm is over all heads at once. Published checkpoints lack its tables of decay. */
static const cs_node lightning_attention[] = {
    MATRIX("qkv_proj", "[heads of 3 * head]", "hidden"),
    MATRIX("output_gate", QUERIES, "hidden"),
    NORM_OF("norm", "heads * head"),
    MATRIX("out_proj", "hidden", QUERIES),
    BEING(CS_IS_BUFFER | CS_IS_OPTIONAL, TENSOR("slope_rate", "[heads of 1], 1, 1"),
          TENSOR("query_decay", "[heads of 1], block_size, 1"),
          TENSOR("key_decay", "[heads of 1], block_size, 1"),
          TENSOR("diagonal_decay", "1, [heads of 1], block_size, block_size")),
    {0},
};

const cs_family cs_hybrid_families[] = {
    {"qwen3_next", DECODER(USE("", qwen3_next)),
     SET(DELTA_NET_SIZES, IS_LINEAR_OR("(layer + 1) % (full_attention_interval or 4)"),
         "experts = num_experts", "query_head = 2 * head", "head_dim ?= 256",
         "num_key_value_heads ?= 2", "norm_start = 0"),
     .like = "qwen3_moe", SAVES_EACH_EXPERT},
    {"qwen3_5_moe_text", DECODER(USE("", qwen3_5)), SET("is_sparse = 1"), .like = "qwen3_next",
     ALONE_OR_NESTED, SAVES_EACH_EXPERT, .is_published_as_in_memory = true},
    {"qwen3_5_text", DECODER(USE("", qwen3_5)),
     SET("is_sparse = 0", "experts = 0", "num_key_value_heads ?= 4"), .like = "qwen3_next",
     ALONE_OR_NESTED},
    {"olmo_hybrid", DECODER(USE("", olmo)),
     SET(IS_LINEAR_OR("(layer + 1) % 4 and not (layers < 4 and layer == layers - 1)"),
         "key_heads = linear_num_key_heads or heads",
         "key_head = linear_key_head_dim or 0.75 * hidden // key_heads",
         "group = (linear_num_value_heads or heads) // key_heads",
         "linear_value_head = linear_value_head_dim or 2 * key_head",
         "linear_conv_kernel_dim ?= 4"),
     .saved_names = RENAME({"input_layernorm", "attention_layer_norm"},
                           {"post_attention_layernorm", "feedforward_layer_norm"}),
     .other_forms = CS_OLDER_FORM},
    {"kimi_linear",
     DECODER(PRE_NORMS, IF("is_linear", USE("self_attn", kimi_delta_attention)),
             IF("not is_linear", LATENT_ATTENTION), DEEPSEEK_MOE),
     SET(IS_LINEAR_OR("given(linear_attn_config.kda_layers) ? "
                      "has(linear_attn_config.kda_layers, layer + 1) : layer == 0 or layer % 4"),
         "key_heads = linear_attn_config.num_heads or linear_num_heads",
         "key_head = linear_attn_config.head_dim or linear_head_dim", "group = 1",
         "linear_value_head = key_head",
         "linear_conv_kernel_dim ?= linear_attn_config.short_conv_kernel_size or 4",
         "experts = num_experts or num_local_experts",
         "active_experts = num_experts_per_token or num_experts_per_tok",
         "shared_mlp = expert_mlp * (given(num_shared_experts) ? count(num_shared_experts) : "
         "count(n_shared_experts))",
         "q_lora_rank ?= 0", "tied = 0", SPARSE_OR("layer >= count(first_k_dense_replace)"),
         "first_k_dense_replace ?= 1"),
     .like = "deepseek_v3", .saved_names = RENAME(MIXTRAL_NAMES, {"forget_gate.", ""}),
     SAVES_EACH_EXPERT},
    {"minimax",
     DECODER(PRE_NORMS, IF("is_linear", USE("self_attn", lightning_attention)),
             IF("not is_linear", ATTENTION), MOE(ROUTER("gate"), EXPERTS)),
     SET(IS_LINEAR_OR("layer % 2")), .like = "mixtral", .saved_names = RENAME(MIXTRAL_NAMES),
     SAVES_EACH_EXPERT},
    {0},
};
