/* Llama, and the dense families that are made of its parts. */
#include "models/families/blocks.h"

#define MLP_BIAS "mlp_bias = flag(mlp_bias)"
#define NO_BIAS "qkv_bias = 0"

static const cs_node llama[] = {
    EMBEDDING("embed_tokens"),
    LAYERS(PRE_NORMS, ATTENTION, GATED_MLP),
    FINAL_NORM("norm"),
    HEAD,
    {0},
};

/* xIELU, an activation function with parameters. */
#define XIELU                                                                                      \
    IN("mlp.act_fn", TENSOR("alpha_p", "1", .start = "0.2033823"),                                 \
       TENSOR("alpha_n", "1", .start = "0 - 1.0502256"),                                           \
       BEING(CS_IS_BUFFER, TENSOR("beta", "", .start = "0.5"),                                     \
             TENSOR("eps", "", .start = "0 - 0.000001")))

/* Its mask comes from the values of all KV heads, so those cannot be repeated. */
static const cs_node doge[] = {
    PRE_NORMS,
    ATTENTION,
    HEAD_NORMS,
    TENSOR("self_attn.A", "kv_heads", .start = "0"),
    LINEAR("self_attn.dt_proj", "kv_heads", "[kv_heads of head]", "qkv_bias"),
    TENSOR("input_residual", "hidden", .start = "1"),
    TENSOR("post_attention_residual", "hidden", .start = "1"),
    GATED_MLP,
    IF("flag(is_moe)", MATRIX("mlp.router_gate", "2 * (sqrt(num_experts) // 1)", "hidden"),
       TENSOR("mlp.down_embed.weight", "num_experts, hidden"),
       TENSOR("mlp.up_embed.weight", "num_experts, hidden")),
    {0},
};

const cs_family cs_dense_families[] = {
    {"llama", llama, .settings = SET(MLP_BIAS)},
    {"granite", .like = "llama"},
    {"smollm3", LIKE("llama", TIED, "num_key_value_heads ?= 4", "default_padding = 128004")},
    {"helium", LIKE("llama", "out_bias = 0", "head_dim ?= 128", "num_key_value_heads ?= 20",
                    "default_padding = 3")},
    {"cwm", LIKE("llama", NO_BIAS, "head_dim ?= 128", "num_key_value_heads ?= 8")},
    {"seed_oss", LIKE("llama", "attention_bias ?= 1", "out_bias = flag(attention_out_bias)",
                      "head_dim ?= 128", "num_key_value_heads ?= 8", "default_padding = 1")},
    {"ernie4_5", LIKE("llama", TIED, "qkv_bias = flag(use_bias)", "mlp_bias = qkv_bias",
                      "head_dim ?= 128", "num_key_value_heads ?= 2", "default_padding = 0")},
    {"mistral", llama, .settings = SET(NO_BIAS, "num_key_value_heads ?= 8")},
    {"ministral", .like = "mistral"},
    {"ministral3", LIKE("mistral", "head_dim ?= 128", "default_padding = 11")},
    {"qwen2", llama, .settings = SET("qkv_bias = 1", "out_bias = 0", "num_key_value_heads ?= 32")},
    {"qwen3", DECODER(PRE_NORMS, ATTENTION, HEAD_NORMS, GATED_MLP),
     .settings = SET("head = head_dim or 128", "num_key_value_heads ?= 32")},
    {"granite_swa", DECODER(PRE_NORMS, ATTENTION, SINKS("0"), GATED_MLP),
     .settings = SET(TIED, MLP_BIAS, "num_key_value_heads ?= 4")},
    {"hyperclovax",
     DECODER(PRE_NORMS, ATTENTION, GATED_MLP,
             IF("flag(use_post_norm)", NORM("post_norm1"), NORM("post_norm2"))),
     .settings = SET(MLP_BIAS, "use_post_norm ?= 1")},
    {"doge", DECODER(USE("", doge)), .settings = SET(MLP_BIAS)},

    /* With fused weights. */
    {"phi3", DECODER(PRE_NORMS, USE("self_attn", cs_fused_attention), FUSED_MLP),
     .settings = SET("default_padding = 32000")},
    {"glm", DECODER(PRE_NORMS, ATTENTION, FUSED_MLP),
     .settings = SET("attention_bias ?= 1", "out_bias = 0", "head_dim ?= 128",
                     "num_key_value_heads ?= 2", "default_padding = 151329")},
    {"glm4",
     DECODER(PRE_NORMS, ATTENTION, FUSED_MLP, NORM("post_self_attn_layernorm"),
             NORM("post_mlp_layernorm")),
     .like = "glm"},

    /* With their norms elsewhere, or without weights. */
    {"olmo", BLOCK(EMBEDDING("embed_tokens"), LAYERS(ATTENTION, GATED_MLP), HEAD),
     .settings = SET("default_padding = 1")},
    {"olmo2", DECODER(ATTENTION, WIDE_NORMS, GATED_MLP, POST_NORMS), .like = "olmo"},
    {"olmo3", .like = "olmo2"},
    {"exaone4", DECODER(ATTENTION, HEAD_NORMS, GATED_MLP, POST_NORMS),
     .settings = SET(NO_BIAS, "num_key_value_heads ?= 32")},
    {"cohere",
     DECODER(NORM("input_layernorm"), ATTENTION, GATED_MLP,
             IF("flag(use_qk_norm)", NORM_OF("self_attn.q_norm", "[heads of 1], head"),
                NORM_OF("self_attn.k_norm", "[kv_heads of 1 repeat], head"))),
     .settings = SET(TIED, "default_padding = 0")},
    {"cohere2", DECODER(NORM("input_layernorm"), ATTENTION, GATED_MLP), .like = "cohere"},
    {"cohere_compass_text", .like = "cohere2"},

    /* With no gate in the MLP. */
    {"arcee", DECODER(PRE_NORMS, ATTENTION, PLAIN_MLP("mlp.up_proj", "mlp.down_proj")),
     .settings = SET(MLP_BIAS)},
    {"jais2", LIKE("arcee", "attention_bias ?= 1", "mlp_bias ?= 1", "norm_bias = 1")},
    {"starcoder2", DECODER(PRE_NORMS, ATTENTION, PLAIN_MLP("mlp.c_fc", "mlp.c_proj")),
     .settings = SET(TIED, "qkv_bias = flag(use_bias)", "mlp_bias = qkv_bias", "use_bias ?= 1",
                     "norm_bias = 1", "num_key_value_heads ?= 2", "initializer_range ?= 0.018042")},
    {"apertus",
     DECODER(NORM("attention_layernorm"), NORM("feedforward_layernorm"), ATTENTION, HEAD_NORMS,
             PLAIN_MLP("mlp.up_proj", "mlp.down_proj"),
             IF("not given(hidden_act) or is(hidden_act, xielu)", XIELU)),
     .settings = SET("default_padding = 3")},
    {"nanochat",
     BLOCK(EMBEDDING("embed_tokens"), LAYERS(ATTENTION, PLAIN_MLP("mlp.fc1", "mlp.fc2")), HEAD),
     .settings = SET("default_padding = 1", "out_deviation = usual_deviation / sqrt(2 * layers)")},
    {0},
};
