/* GPT-2. Its projections are stored as [input, output]. */
#include "models/families.h"

static const cs_rule rules[] = {
    {"wte.weight", {VOCAB, HIDDEN}, 0, AS(TOKENS) | CS_IS_EMBEDDING},
    {"wpe.weight", {POSITIONS, HIDDEN}, WHOLE, AS(POSITIONS)},
    LAYER_NORM("h.{layer}.ln_1", AS(ATTENTION_NORM)),
    {"h.{layer}.attn.c_attn.weight", {HIDDEN, QKV_BLOCKS}, 1, AS(QKV)},
    {"h.{layer}.attn.c_attn.bias", {QKV_BLOCKS}, 0, AS(QKV)},
    {"h.{layer}.attn.c_proj.weight",
     {QUERIES, HIDDEN},
     0,
     AS(ATTENTION_OUT) | CS_SHRINKS_WITH_DEPTH},
    {"h.{layer}.attn.c_proj.bias", {HIDDEN}, WHOLE, AS(ATTENTION_OUT)},
    {"h.{layer}.attn.bias", {0}, WHOLE, CS_IS_BUFFER},
    {"h.{layer}.attn.masked_bias", {0}, WHOLE, CS_IS_BUFFER},
    LAYER_NORM("h.{layer}.ln_2", AS(MLP_NORM)),
    {"h.{layer}.mlp.c_fc.weight", {HIDDEN, MLP}, 1, AS(UP)},
    {"h.{layer}.mlp.c_fc.bias", {MLP}, 0, AS(UP)},
    {"h.{layer}.mlp.c_proj.weight", {MLP, HIDDEN}, 0, AS(DOWN) | CS_SHRINKS_WITH_DEPTH},
    {"h.{layer}.mlp.c_proj.bias", {HIDDEN}, WHOLE, AS(DOWN)},
    LAYER_NORM("ln_f", AS(FINAL_NORM)),
    {"lm_head.weight", {VOCAB, HIDDEN}, 0, AS(HEAD) | CS_IS_HEAD},
    {0},
};

static void read_config(cs_model *model, const cJSON *config) {
    model->layers = cs_config_size(model, config, "n_layer", model->layers);
    model->hidden = cs_config_size(model, config, "n_embd", model->hidden);
    model->heads = cs_config_size(model, config, "n_head", model->heads);
    model->mlp = cs_config_size(model, config, "n_inner", 4 * model->hidden);
    model->positions = cs_config_size(model, config, "n_positions",
                                      cs_config_size(model, config, "max_position_embeddings", 0));
    model->tied = true;
}

/* reorder_and_upcast_attn asks for scores in fp32, as they always are here. */
static void read_architecture(cs_architecture *self, const cs_model *model, cs_settings settings) {
    self->length = model->positions;
    self->norm_epsilon = (float)cs_setting_real(settings, "layer_norm_epsilon", 1e-5, 0);
    self->nonlinearity = cs_setting_nonlinearity(settings, "activation_function", "gelu_new");
    self->scale_by_head_size = cs_setting_flag(settings, "scale_attn_weights", true);
    self->scale_by_layer = cs_setting_flag(settings, "scale_attn_by_inverse_layer_idx", false);
    self->embedding_dropout = cs_setting_rate(settings, "embd_pdrop", 0.1);
    self->attention_dropout = cs_setting_rate(settings, "attn_pdrop", 0.1);
    self->residual_dropout = cs_setting_rate(settings, "resid_pdrop", 0.1);
}

const cs_family cs_gpt2 = {.model_type = "gpt2",
                           .prefix = "transformer.",
                           .rules = rules,
                           .read_config = read_config,
                           .read_architecture = read_architecture,
                           .stores_inputs_first = true};
