/* The blocks that many families share, and the settings that they read. */
#include "models/families/blocks.h"

const char *const cs_usual_settings[] = {
    "layers = num_hidden_layers",
    "hidden = hidden_size",
    "embedding = hidden",
    "vocab = vocab_size",
    "positions = 0", /* the rows of a learned embedding of positions */
    "tied = flag(tie_word_embeddings)",
    "norm_bias = 0",

    "heads = num_attention_heads",
    "kv_heads = num_key_value_heads or heads",
    "head = head_dim or hidden // heads",
    "query_head = head", /* twice that where each head's gate follows its query */
    "value_head = head",
    "qkv_bias = flag(attention_bias)",
    "out_bias = qkv_bias",

    "mlp = intermediate_size",
    "mlp_bias = 0",
    "is_sparse = 1",
    "experts = 0",
    "active_experts = num_experts_per_tok",
    "expert_mlp = moe_intermediate_size",

    /* For a new model. As in transformers, an initializer_range of 0 means that it is not set. */
    "usual_deviation = number(initializer_range) or 0.02",
    "deviation = usual_deviation",
    "out_deviation = usual_deviation", /* of attention's last projection */
    "norm_start = 1",
    "has_padding_row = 1", /* in the embedding: that of pad_token_id, which starts as zeros */
    "default_padding = unknown",

    "unknown = 0 / 0",
    "layer = 0", /* outside the layers, for the sizes that a model reports */
    NULL,
};

/* ---- Attention ---- */

/* Grouped-query attention. */
const cs_node cs_attention[] = {
    AS(QUERY, LINEAR("q_proj", "[heads of query_head]", "hidden", "qkv_bias")),
    AS(KEY, LINEAR("k_proj", KEYS, "hidden", "qkv_bias")),
    AS(VALUE, LINEAR("v_proj", "[kv_heads of value_head repeat]", "hidden", "qkv_bias")),
    WITH(SET("deviation = out_deviation"),
         AS(ATTENTION_OUT, LINEAR("o_proj", "hidden", "[heads of value_head]", "out_bias"))),
    STALE_BUFFER("rotary_emb.inv_freq"),
    {0},
};

/* The same, with Q, K and V in one weight. */
const cs_node cs_fused_attention[] = {
    AS(QKV,
       MATRIX("qkv_proj", "[heads of head | kv_heads of head repeat | kv_heads of head repeat]",
              "hidden")),
    AS(ATTENTION_OUT, MATRIX("o_proj", "hidden", QUERIES)),
    STALE_BUFFER("rotary_emb.inv_freq"),
    {0},
};

/* Norms of each head's query and key, whose weights the heads share. */
const cs_node cs_head_norms[] = {
    AS(QUERY_NORM, NORM_OF("q_norm", "head")),
    AS(KEY_NORM, NORM_OF("k_norm", "head")),
    {0},
};

/* Norms over all heads at once. The ranks must gather their heads for these, so each has them
 * whole. */
const cs_node cs_wide_norms[] = {
    AS(QUERY_NORM, NORM_OF("q_norm", "heads * head")),
    AS(KEY_NORM, NORM_OF("k_norm", "kv_heads * head")),
    {0},
};

/* DeepSeek's multi-head latent attention. Every head reads all of the compressed query and of the
 * compressed keys and values, so only the projections out of those are divided. */
const cs_node cs_latent_attention[] = {
    IF("not q_lora_rank", MATRIX("q_proj", QUERIES, "hidden")),
    IF("q_lora_rank", LINEAR("q_a_proj", "q_lora_rank", "hidden", "qkv_bias"),
       NORM_OF("q_a_layernorm", "q_lora_rank"),
       IF("not has_gated_queries", MATRIX("q_b_proj", "[heads of head]", "q_lora_rank")),
       IF("has_gated_queries",
          MATRIX("q_gate_proj", "[heads of head + value_head]", "2 * q_lora_rank"))),
    LINEAR("kv_a_proj_with_mqa", "kv_lora_rank + count(qk_rope_head_dim)", "hidden", "qkv_bias"),
    NORM_OF("kv_a_layernorm", "kv_lora_rank"),
    MATRIX("kv_b_proj", "[heads of count(qk_nope_head_dim) + value_head]", "kv_lora_rank"),
    AS(ATTENTION_OUT, LINEAR("o_proj", "hidden", "[heads of value_head]", "out_bias")),
    STALE_BUFFER("rotary_emb.inv_freq"),
    {0},
};

/* What chooses the tokens for DeepSeek's sparse attention. Every rank must make the same choice. */
const cs_node cs_indexer[] = {
    MATRIX("wq_b", "index_n_heads * index_head_dim", "q_lora_rank"),
    MATRIX("wk", "index_head_dim", "hidden"),
    WITH(SET("norm_bias = 1"), NORM_OF("k_norm", "index_head_dim")),
    MATRIX("weights_proj", "index_n_heads", "hidden"),
    {0},
};

/* ---- MLPs and experts ---- */

const cs_node cs_gated_mlp[] = {
    AS(GATE, LINEAR("gate_proj", "[mlp]", "hidden", "mlp_bias")),
    PLAIN_MLP("up_proj", "down_proj"),
    {0},
};

const cs_node cs_fused_mlp[] = {
    AS(GATE_UP, MATRIX("gate_up_proj", "[mlp | mlp]", "hidden")),
    AS(DOWN, MATRIX("down_proj", "hidden", "[mlp]")),
    {0},
};

const cs_node cs_experts[] = {
    IF("not stacked",
       USE("{expert}", cs_gated_mlp, .settings = SET("mlp = expert_mlp", "mlp_bias = 0"))),
    BEING(CS_IS_STACK,
          IF("stacked and not transposed",
             AS(GATE_UP, TENSOR("gate_up_proj", "experts, [expert_mlp | expert_mlp], hidden")),
             AS(DOWN, TENSOR("down_proj", "experts, hidden, [expert_mlp]"))),
          IF("stacked and transposed",
             AS(GATE_UP, TENSOR("gate_up_proj", "experts, hidden, [expert_mlp | expert_mlp]")),
             AS(DOWN, TENSOR("down_proj", "experts, [expert_mlp], hidden")))),
    {0},
};

/* The experts that every token visits are one MLP. Where there are none, transformers may still
 * save its empty tensors. */
const cs_node cs_shared_experts[] = {
    WITH(SET("mlp = shared_mlp"), IF("not mlp == 0", USE("", cs_gated_mlp)),
         IF("mlp == 0", USE("", cs_gated_mlp, .traits = CS_IS_OPTIONAL))),
    {0},
};
