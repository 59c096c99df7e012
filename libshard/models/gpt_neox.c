/* GPT-NeoX and Pythia. */
#include "models/families.h"

static const cs_rule rules[] = {
    {"embed_in.weight", {VOCAB, HIDDEN}, 0, CS_IS_EMBEDDING},
    {"layers.{layer}.input_layernorm.weight", {HIDDEN}, WHOLE, 0},
    {"layers.{layer}.input_layernorm.bias", {HIDDEN}, WHOLE, 0},
    {"layers.{layer}.attention.query_key_value.weight", {QKV_BY_HEAD, HIDDEN}, 0, 0},
    {"layers.{layer}.attention.query_key_value.bias", {QKV_BY_HEAD}, 0, CS_IF_QKV_BIAS},
    {"layers.{layer}.attention.dense.weight", {HIDDEN, QUERIES}, 1, 0},
    {"layers.{layer}.attention.dense.bias", {HIDDEN}, WHOLE, CS_IF_OUTPUT_BIAS},
    {"layers.{layer}.post_attention_layernorm.weight", {HIDDEN}, WHOLE, 0},
    {"layers.{layer}.post_attention_layernorm.bias", {HIDDEN}, WHOLE, 0},
    {"layers.{layer}.mlp.dense_h_to_4h.weight", {MLP, HIDDEN}, 0, 0},
    {"layers.{layer}.mlp.dense_h_to_4h.bias", {MLP}, 0, 0},
    {"layers.{layer}.mlp.dense_4h_to_h.weight", {HIDDEN, MLP}, 1, 0},
    {"layers.{layer}.mlp.dense_4h_to_h.bias", {HIDDEN}, WHOLE, 0},
    {"layers.{layer}.attention.bias", {0}, WHOLE, CS_IS_BUFFER},
    {"layers.{layer}.attention.masked_bias", {0}, WHOLE, CS_IS_BUFFER},
    {"layers.{layer}.attention.rotary_emb.inv_freq", {0}, WHOLE, CS_IS_BUFFER},
    {"final_layer_norm.weight", {HIDDEN}, WHOLE, 0},
    {"final_layer_norm.bias", {HIDDEN}, WHOLE, 0},
    {"embed_out.weight", {VOCAB, HIDDEN}, 0, CS_IS_HEAD},
    {"lm_head.weight", {VOCAB, HIDDEN}, 0, CS_IS_HEAD | CS_IS_SYNONYM},
    {0},
};

static void read_config(cs_model *model, const cJSON *config) {
    model->options = cs_config_options(model, config, "attention_bias", true,
                                       CS_IF_QKV_BIAS | CS_IF_OUTPUT_BIAS);
}

const cs_family cs_gpt_neox = {
    .model_type = "gpt_neox", .prefix = "gpt_neox.", .rules = rules, .read_config = read_config};
