/* Families from before Llama, each with names of its own. */
#include "models/families/blocks.h"

#define PLAIN_HEADS "kv_heads = heads", "head = hidden // heads"

/* GPT-2's projections are stored as [inputs, outputs]. */
#define CONV1D(path, inputs, outputs)                                                              \
    IN(path, TENSOR("weight", inputs ", " outputs), TENSOR("bias", outputs))
#define SHRINKING SET("deviation = usual_deviation / sqrt(2 * layers)")

static const cs_node gpt2[] = {
    EMBEDDING("wte"),
    AS(POSITIONS, TENSOR("wpe.weight", "positions, hidden")),
    IN("h.{layer}", AS(ATTENTION_NORM, NORM("ln_1")),
       AS(QKV, CONV1D("attn.c_attn", "hidden",
                      "[heads of head | heads of head repeat | heads of head repeat]")),
       WITH(SHRINKING, AS(ATTENTION_OUT, CONV1D("attn.c_proj", QUERIES, "hidden"))),
       STALE_BUFFER("attn.bias"), STALE_BUFFER("attn.masked_bias"), AS(MLP_NORM, NORM("ln_2")),
       AS(UP, CONV1D("mlp.c_fc", "hidden", "[mlp]")),
       WITH(SHRINKING, AS(DOWN, CONV1D("mlp.c_proj", "[mlp]", "hidden")))),
    FINAL_NORM("ln_f"),
    HEAD,
    {0},
};

/* The 350M variant embeds into fewer features than it computes with, and has no last norm. */
static const cs_node opt[] = {
    EMBEDDING("embed_tokens"),
    AS(POSITIONS, TENSOR("embed_positions.weight", "positions, hidden")),
    IF("not embedding == hidden", AS(PROJECT_IN, TENSOR("project_in.weight", "hidden, embedding")),
       AS(PROJECT_OUT, TENSOR("project_out.weight", "embedding, hidden", .traits = CS_IS_LAST))),
    LAYERS(AS(QUERY, LINEAR("self_attn.q_proj", QUERIES, "hidden", "qkv_bias")),
           AS(KEY, LINEAR("self_attn.k_proj", QUERIES, "hidden", "qkv_bias")),
           AS(VALUE, LINEAR("self_attn.v_proj", QUERIES, "hidden", "qkv_bias")),
           AS(ATTENTION_OUT, LINEAR("self_attn.out_proj", "hidden", QUERIES, "out_bias")),
           PLAIN_MLP("fc1", "fc2"),
           IF("has_norms", AS(ATTENTION_NORM, NORM("self_attn_layer_norm")),
              AS(MLP_NORM, NORM("final_layer_norm")))),
    IF("has_norms and has_final_norm", FINAL_NORM("final_layer_norm")),
    HEAD,
    {0},
};

/* These two have Q, K and V of one head, and then of the next. */
#define ATTENTION_BY_HEAD(path)                                                                    \
    IN(path, AS(QKV, LINEAR("query_key_value", "[heads of 3 * head]", "hidden", "qkv_bias")),      \
       AS(ATTENTION_OUT, LINEAR("dense", "hidden", QUERIES, "out_bias")))
#define WIDENING_MLP PLAIN_MLP("mlp.dense_h_to_4h", "mlp.dense_4h_to_h")

static const cs_node gpt_neox[] = {
    EMBEDDING("embed_in"),
    LAYERS(PRE_NORMS, ATTENTION_BY_HEAD("attention"), WIDENING_MLP, STALE_BUFFER("attention.bias"),
           STALE_BUFFER("attention.masked_bias"), STALE_BUFFER("attention.rotary_emb.inv_freq")),
    FINAL_NORM("final_layer_norm"),
    /* transformers 5 has the second name in memory, but 4 loads only the first. */
    BEING(CS_IS_LAST, AS(HEAD, TENSOR("embed_out.weight", "[vocab], hidden"),
                         TENSOR("lm_head.weight", "[vocab], hidden", .traits = CS_IS_OPTIONAL))),
    {0},
};

static const cs_node bloom[] = {
    EMBEDDING("word_embeddings"),
    NORM("word_embeddings_layernorm"),
    IN("h.{layer}", PRE_NORMS, ATTENTION_BY_HEAD("self_attention"), WIDENING_MLP),
    FINAL_NORM("ln_f"),
    HEAD,
    {0},
};

static const cs_node phi[] = {
    EMBEDDING("embed_tokens"),
    LAYERS(NORM("input_layernorm"), LINEAR("self_attn.q_proj", QUERIES, "hidden", "1"),
           LINEAR("self_attn.k_proj", KEYS, "hidden", "1"),
           LINEAR("self_attn.v_proj", KEYS, "hidden", "1"),
           LINEAR("self_attn.dense", "hidden", QUERIES, "1"),
           IF("flag(qk_layernorm)", NORM_OF("self_attn.q_layernorm", "hidden // heads"),
              NORM_OF("self_attn.k_layernorm", "hidden // heads")),
           PLAIN_MLP("mlp.fc1", "mlp.fc2")),
    FINAL_NORM("final_layernorm"),
    HEAD,
    HEAD_BIAS,
    {0},
};

const cs_family cs_early_families[] = {
    {"gpt2", gpt2,
     SET("layers = n_layer or num_hidden_layers", "hidden = n_embd or hidden_size",
         "heads = n_head or num_attention_heads", "mlp = n_inner or 4 * hidden",
         "positions = n_positions or max_position_embeddings", PLAIN_HEADS, TIED, "norm_bias = 1",
         "has_padding_row = 0"),
     .prefixes = {{.text = "transformer."}}, .stores_inputs_first = true},
    {"opt", opt,
     SET("embedding = word_embed_proj_dim or hidden", "mlp = ffn_dim", PLAIN_HEADS, TIED,
         "positions = max_position_embeddings + 2", "qkv_bias = flag(enable_bias)",
         "mlp_bias = qkv_bias", "enable_bias ?= 1", "norm_bias = 1",
         "has_norms = flag(layer_norm_elementwise_affine)", "layer_norm_elementwise_affine ?= 1",
         "has_final_norm = flag(do_layer_norm_before) and not flag(_remove_final_layer_norm)",
         "do_layer_norm_before ?= 1", "default_padding = 1", "init_std ?= 0.02",
         "deviation = given(initializer_range) ? number(initializer_range) or 0.02 : "
         "number(init_std)"),
     .prefixes = {{.text = "model.decoder."}}},
    {"gpt_neox", gpt_neox,
     SET(PLAIN_HEADS, "attention_bias ?= 1", "mlp_bias = 1", "norm_bias = 1",
         "has_padding_row = 0"),
     .prefixes = {{.text = "gpt_neox."}}},
    {"bloom", bloom,
     SET("layers = n_layer or num_hidden_layers", "hidden = n_embed or hidden_size",
         "heads = n_head or num_attention_heads", "mlp = 4 * hidden", PLAIN_HEADS, TIED,
         "qkv_bias = 1", "mlp_bias = 1", "norm_bias = 1", "has_padding_row = 0"),
     .prefixes = {{.text = "transformer."}}},
    {"phi", phi, .settings = SET("mlp_bias = 1", "norm_bias = 1")},
    {0},
};
