/* BLOOM. */
#include "models/families.h"

static const cs_rule rules[] = {
    {"word_embeddings.weight", {VOCAB, HIDDEN}, 0, CS_IS_EMBEDDING},
    {"word_embeddings_layernorm.weight", {HIDDEN}, WHOLE, 0},
    {"word_embeddings_layernorm.bias", {HIDDEN}, WHOLE, 0},
    {"h.{layer}.input_layernorm.weight", {HIDDEN}, WHOLE, 0},
    {"h.{layer}.input_layernorm.bias", {HIDDEN}, WHOLE, 0},
    {"h.{layer}.self_attention.query_key_value.weight", {QKV_BY_HEAD, HIDDEN}, 0, 0},
    {"h.{layer}.self_attention.query_key_value.bias", {QKV_BY_HEAD}, 0, 0},
    {"h.{layer}.self_attention.dense.weight", {HIDDEN, QUERIES}, 1, 0},
    {"h.{layer}.self_attention.dense.bias", {HIDDEN}, WHOLE, 0},
    {"h.{layer}.post_attention_layernorm.weight", {HIDDEN}, WHOLE, 0},
    {"h.{layer}.post_attention_layernorm.bias", {HIDDEN}, WHOLE, 0},
    {"h.{layer}.mlp.dense_h_to_4h.weight", {MLP, HIDDEN}, 0, 0},
    {"h.{layer}.mlp.dense_h_to_4h.bias", {MLP}, 0, 0},
    {"h.{layer}.mlp.dense_4h_to_h.weight", {HIDDEN, MLP}, 1, 0},
    {"h.{layer}.mlp.dense_4h_to_h.bias", {HIDDEN}, WHOLE, 0},
    {"ln_f.weight", {HIDDEN}, WHOLE, 0},
    {"ln_f.bias", {HIDDEN}, WHOLE, 0},
    {"lm_head.weight", {VOCAB, HIDDEN}, 0, CS_IS_HEAD},
    {0},
};

static void read_config(cs_model *model, const cJSON *config) {
    model->layers = cs_config_size(model, config, "n_layer", model->layers);
    model->hidden = cs_config_size(model, config, "n_embed", model->hidden);
    model->heads = cs_config_size(model, config, "n_head", model->heads);
    model->mlp = 4 * model->hidden;
    model->tied = true;
}

const cs_family cs_bloom = {
    .model_type = "bloom", .prefix = "transformer.", .rules = rules, .read_config = read_config};
