/* GPT-NeoX and Pythia. */
#include "models/families.h"

static const cs_rule rules[] = {
    {"embed_in.weight", {VOCAB, HIDDEN}, 0, CS_IS_EMBEDDING},
    LAYER_NORM("layers.{layer}.input_layernorm", 0),
    COLUMN_PARALLEL("layers.{layer}.attention.query_key_value", QKV_BY_HEAD, 0, CS_IF_QKV_BIAS),
    ROW_PARALLEL("layers.{layer}.attention.dense", QUERIES, 0, CS_IF_OUTPUT_BIAS),
    LAYER_NORM("layers.{layer}.post_attention_layernorm", 0),
    COLUMN_PARALLEL("layers.{layer}.mlp.dense_h_to_4h", MLP, 0, 0),
    ROW_PARALLEL("layers.{layer}.mlp.dense_4h_to_h", MLP, 0, 0),
    {"layers.{layer}.attention.bias", {0}, WHOLE, CS_IS_BUFFER},
    {"layers.{layer}.attention.masked_bias", {0}, WHOLE, CS_IS_BUFFER},
    {"layers.{layer}.attention.rotary_emb.inv_freq", {0}, WHOLE, CS_IS_BUFFER},
    LAYER_NORM("final_layer_norm", 0),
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
