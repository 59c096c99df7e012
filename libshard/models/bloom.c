/* BLOOM. */
#include "models/families.h"

static const cs_rule rules[] = {
    {"word_embeddings.weight", {VOCAB, HIDDEN}, 0, CS_IS_EMBEDDING},
    LAYER_NORM("word_embeddings_layernorm", 0),
    LAYER_NORM("h.{layer}.input_layernorm", 0),
    COLUMN_PARALLEL("h.{layer}.self_attention.query_key_value", QKV_BY_HEAD, 0, 0),
    ROW_PARALLEL("h.{layer}.self_attention.dense", QUERIES, 0, 0),
    LAYER_NORM("h.{layer}.post_attention_layernorm", 0),
    COLUMN_PARALLEL("h.{layer}.mlp.dense_h_to_4h", MLP, 0, 0),
    ROW_PARALLEL("h.{layer}.mlp.dense_4h_to_h", MLP, 0, 0),
    LAYER_NORM("ln_f", 0),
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
