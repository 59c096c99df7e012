/* OPT. The 350M variant embeds into fewer features than it computes with, and has no last norm. */
#include "models/families.h"

static const cs_rule rules[] = {
    {"embed_tokens.weight", {VOCAB, EMBEDDING}, 0, AS(TOKENS) | CS_IS_EMBEDDING},
    {"embed_positions.weight", {POSITIONS, HIDDEN}, WHOLE, AS(POSITIONS)},
    {"project_in.weight", {HIDDEN, EMBEDDING}, WHOLE, AS(PROJECT_IN) | CS_IF_PROJECTED},
    {"project_out.weight", {EMBEDDING, HIDDEN}, WHOLE, AS(PROJECT_OUT) | CS_IF_PROJECTED},
    COLUMN_PARALLEL("layers.{layer}.self_attn.q_proj", QUERIES, AS(QUERY), CS_IF_QKV_BIAS),
    COLUMN_PARALLEL("layers.{layer}.self_attn.k_proj", QUERIES, AS(KEY), CS_IF_QKV_BIAS),
    COLUMN_PARALLEL("layers.{layer}.self_attn.v_proj", QUERIES, AS(VALUE), CS_IF_QKV_BIAS),
    ROW_PARALLEL("layers.{layer}.self_attn.out_proj", QUERIES, AS(ATTENTION_OUT),
                 CS_IF_OUTPUT_BIAS),
    LAYER_NORM("layers.{layer}.self_attn_layer_norm", AS(ATTENTION_NORM) | CS_IF_NORM_WEIGHTS),
    COLUMN_PARALLEL("layers.{layer}.fc1", MLP, AS(UP), CS_IF_MLP_BIAS),
    ROW_PARALLEL("layers.{layer}.fc2", MLP, AS(DOWN), CS_IF_MLP_BIAS),
    LAYER_NORM("layers.{layer}.final_layer_norm", AS(MLP_NORM) | CS_IF_NORM_WEIGHTS),
    LAYER_NORM("final_layer_norm", AS(FINAL_NORM) | CS_IF_NORM_WEIGHTS | CS_IF_FINAL_NORM),
    {"lm_head.weight", {VOCAB, EMBEDDING}, 0, AS(HEAD) | CS_IS_HEAD},
    {0},
};

#define POSITION_OFFSET 2

static void read_config(cs_model *model, const cJSON *config) {
    int64_t positions = cs_config_size(model, config, "max_position_embeddings", 0);
    model->positions = positions > 0 ? positions + POSITION_OFFSET : 0;
    model->mlp = cs_config_size(model, config, "ffn_dim", 0);
    model->embedding = cs_config_size(model, config, "word_embed_proj_dim", model->hidden);
    model->tied = true;
    model->options =
        cs_config_options(model, config, "enable_bias", true,
                          CS_IF_QKV_BIAS | CS_IF_OUTPUT_BIAS | CS_IF_MLP_BIAS) |
        cs_config_options(model, config, "layer_norm_elementwise_affine", true, CS_IF_NORM_WEIGHTS);
    if (!cs_config_flag(model, config, "_remove_final_layer_norm", false))
        model->options |=
            cs_config_options(model, config, "do_layer_norm_before", true, CS_IF_FINAL_NORM);
    if (model->embedding != model->hidden)
        model->options |= CS_IF_PROJECTED;
}

static void read_architecture(cs_architecture *self, const cs_model *model, cs_settings settings) {
    self->position_offset = POSITION_OFFSET;
    self->length = model->positions - POSITION_OFFSET;
    self->norm_after = !cs_setting_flag(settings, "do_layer_norm_before", true);
    self->norm_epsilon = 1e-5f;
    self->nonlinearity = cs_setting_nonlinearity(settings, "activation_function", "relu");
    self->padding_id = cs_setting_padding_id(settings, model);
    self->attention_dropout = cs_setting_rate(settings, "attention_dropout", 0);
    self->residual_dropout = cs_setting_rate(settings, "dropout", 0.1);
    cs_setting_require(settings, "layerdrop", cs_setting_rate(settings, "layerdrop", 0) == 0);
}

const cs_family cs_opt = {.model_type = "opt",
                          .prefix = "model.decoder.",
                          .rules = rules,
                          .read_config = read_config,
                          .read_architecture = read_architecture,
                          .deviation_key = "init_std",
                          PADDING_ROW(1)};
