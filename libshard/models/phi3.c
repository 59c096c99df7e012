/* Phi-3: Llama with Q, K and V in one weight, and the gate and up projections in another. */
#include "models/families.h"

static const cs_rule rules[] = {
    {"embed_tokens.weight", {VOCAB, HIDDEN}, 0, CS_IS_EMBEDDING},
    {"layers.{layer}.input_layernorm.weight", {HIDDEN}, WHOLE, 0},
    {"layers.{layer}.self_attn.qkv_proj.weight", {QKV_BLOCKS, HIDDEN}, 0, 0},
    {"layers.{layer}.self_attn.o_proj.weight", {HIDDEN, QUERIES}, 1, 0},
    {"layers.{layer}.self_attn.rotary_emb.inv_freq", {0}, WHOLE, CS_IS_BUFFER},
    {"layers.{layer}.post_attention_layernorm.weight", {HIDDEN}, WHOLE, 0},
    {"layers.{layer}.mlp.gate_up_proj.weight", {GATE_UP, HIDDEN}, 0, 0},
    {"layers.{layer}.mlp.down_proj.weight", {HIDDEN, MLP}, 1, 0},
    {"norm.weight", {HIDDEN}, WHOLE, 0},
    {"lm_head.weight", {VOCAB, HIDDEN}, 0, CS_IS_HEAD},
    {0},
};

const cs_family cs_phi3 = {.model_type = "phi3",
                           .prefix = "model.",
                           .rules = rules,
                           .read_config = cs_config_read_grouped_heads,
                           PADDING_ROW(32000)};
