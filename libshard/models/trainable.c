/* What the config of each family that can be trained says about its arithmetic. */
#include "models/architecture.h"

#include <math.h>
#include <string.h>

/* reorder_and_upcast_attn asks for scores in fp32, as they always are here. */
static void gpt2_architecture(cs_architecture *self, const cs_model *model, cs_settings settings) {
    self->length = model->positions;
    self->norm_epsilon = (float)cs_setting_real(settings, "layer_norm_epsilon", 1e-5, 0);
    self->nonlinearity = cs_setting_nonlinearity(settings, "activation_function", "gelu_new");
    if (!cs_setting_flag(settings, "scale_attn_weights", true))
        self->score_scale = 1;
    self->scale_by_layer = cs_setting_flag(settings, "scale_attn_by_inverse_layer_idx", false);
    self->embedding_dropout = cs_setting_rate(settings, "embd_pdrop", 0.1);
    self->attention_dropout = cs_setting_rate(settings, "attn_pdrop", 0.1);
    self->residual_dropout = cs_setting_rate(settings, "resid_pdrop", 0.1);
}

#define OPT_POSITION_OFFSET 2

static void opt_architecture(cs_architecture *self, const cs_model *model, cs_settings settings) {
    self->position_offset = OPT_POSITION_OFFSET;
    self->length = model->positions - OPT_POSITION_OFFSET;
    if (!cs_setting_flag(settings, "do_layer_norm_before", true))
        self->norm_place = CS_NORM_SUM;
    self->lacks_final_norm = self->norm_place == CS_NORM_SUM ||
                             cs_setting_flag(settings, "_remove_final_layer_norm", false);
    self->norm_epsilon = 1e-5f;
    self->nonlinearity = cs_setting_nonlinearity(settings, "activation_function", "relu");
    self->padding_id = cs_setting_padding_id(settings, model);
    self->attention_dropout = cs_setting_rate(settings, "attention_dropout", 0);
    self->residual_dropout = cs_setting_rate(settings, "dropout", 0.1);
    cs_setting_require(settings, "layerdrop", cs_setting_rate(settings, "layerdrop", 0) == 0);
}

/* ---- What the families with RoPE share ---- */

#define LEAST_SCALE 1e-9 /* of a setting that divides */
#define THETA(usual) ((cs_rope_defaults){"rope_theta", .base = (usual)})

static void read_length(cs_architecture *self, cs_settings settings, double usual) {
    self->length =
        (int64_t)fmin(cs_setting_real(settings, "max_position_embeddings", usual, 1), INT32_MAX);
}

/* All but the nonlinearity and RoPE. */
static void read_decoder(cs_architecture *self, const cs_model *model, cs_settings settings,
                         double usual_length, double usual_epsilon) {
    self->rms_norm = true;
    self->norm_epsilon = (float)cs_setting_real(settings, "rms_norm_eps", usual_epsilon, 0);
    self->padding_id = cs_setting_padding_id(settings, model);
    read_length(self, settings, usual_length);
    cs_setting_require(settings, "rope_interleaved",
                       !cs_setting_flag(settings, "rope_interleaved", false));
    self->attention_dropout = cs_setting_rate(settings, "attention_dropout", 0);
}

static void read_llama_like(cs_architecture *self, const cs_model *model, cs_settings settings,
                            double usual_length, double usual_theta) {
    read_decoder(self, model, settings, usual_length, 1e-6);
    self->nonlinearity = cs_setting_nonlinearity(settings, "hidden_act", "silu");
    cs_setting_rope(self, model, settings, THETA(usual_theta));
}

#define NO_WINDOW INT64_MAX

static void read_window(cs_architecture *self, const cs_model *model, cs_settings settings,
                        int64_t usual, int64_t first_layer) {
    int64_t window = cs_setting_optional(settings, "sliding_window", usual, NO_WINDOW);
    cs_setting_require(settings, "sliding_window", window > 0);
    self->window = window == NO_WINDOW ? 0 : window;
    for (int64_t layer = 0; layer < model->layers; layer++)
        self->windowed[layer] = layer >= first_layer;
}

/* Where the config lists its layers' kinds, that overrides the family's pattern. */
static void read_layer_types(cs_architecture *self, const cs_model *model, cs_settings settings) {
    const cJSON *types = cs_json_get(settings.object, "layer_types");
    for (int layer = 0; cJSON_IsArray(types) && layer < model->layers; layer++) {
        const char *type = cs_json_string(cJSON_GetArrayItem(types, layer));
        self->windowed[layer] = type && strcmp(type, "sliding_attention") == 0;
        cs_setting_require(settings, "layer_types",
                           self->windowed[layer] ? self->window > 0
                                                 : type && strcmp(type, "full_attention") == 0);
    }
}

/* The last of every `period` layers has full attention, and the others a window. */
static void read_alternating_window(cs_architecture *self, const cs_model *model,
                                    cs_settings settings, int64_t period) {
    read_window(self, model, settings, 4096, 0);
    for (int64_t layer = period - 1; layer < model->layers; layer += period)
        self->windowed[layer] = false;
    read_layer_types(self, model, settings);
}

static int64_t read_period(cs_settings settings, const char *key, int64_t usual) {
    int64_t period = cs_setting_optional(settings, key, usual, usual);
    cs_setting_expect(settings, key, period > 0, "is not positive");
    return period > 0 ? period : usual;
}

static void refuse_layer_types(cs_settings settings) {
    cs_setting_require(settings, "layer_types",
                       !cJSON_IsArray(cs_json_get(settings.object, "layer_types")));
}

/* ---- Those families ---- */

static void neox_architecture(cs_architecture *self, const cs_model *model, cs_settings settings) {
    self->interleaves_heads = true;
    self->parallel_branches = cs_setting_flag(settings, "use_parallel_residual", true);
    self->norm_epsilon = (float)cs_setting_real(settings, "layer_norm_eps", 1e-5, 0);
    self->nonlinearity = cs_setting_nonlinearity(settings, "hidden_act", "gelu");
    read_length(self, settings, 2048);
    cs_setting_rope(self, model, settings,
                    (cs_rope_defaults){"rotary_emb_base", 1e4, "rotary_pct", .share = 0.25});
    self->attention_dropout = cs_setting_rate(settings, "attention_dropout", 0);
    self->embedding_dropout = self->residual_dropout =
        cs_setting_rate(settings, "hidden_dropout", 0);
}

static void llama_architecture(cs_architecture *self, const cs_model *model, cs_settings settings) {
    read_llama_like(self, model, settings, 2048, 1e4);
}

static void mistral_architecture(cs_architecture *self, const cs_model *model,
                                 cs_settings settings) {
    read_llama_like(self, model, settings, 131072, 1e4);
    read_window(self, model, settings, 4096, 0);
    refuse_layer_types(settings);
}

static void qwen_architecture(cs_architecture *self, const cs_model *model, cs_settings settings) {
    read_llama_like(self, model, settings, 32768, 1e4);
    if (cs_setting_flag(settings, "use_sliding_window", false))
        read_window(self, model, settings, 4096,
                    cs_setting_optional(settings, "max_window_layers", 28, 28));
    read_layer_types(self, model, settings);
}

static void granite_architecture(cs_architecture *self, const cs_model *model,
                                 cs_settings settings) {
    read_llama_like(self, model, settings, 2048, 1e4);
    self->embedding_scale = (float)cs_setting_real(settings, "embedding_multiplier", 1, 0);
    self->branch_scale = (float)cs_setting_real(settings, "residual_multiplier", 1, 0);
    self->score_scale = cs_setting_real(settings, "attention_multiplier", 1, 0);
    self->logit_scale = (float)(1 / cs_setting_real(settings, "logits_scaling", 1, LEAST_SCALE));
}

/* Despite its name, no_rope_layers has a 1 for each layer that has RoPE. */
static void smollm3_architecture(cs_architecture *self, const cs_model *model,
                                 cs_settings settings) {
    read_llama_like(self, model, settings, 32768, 2e6);
    if (cs_setting_flag(settings, "use_sliding_window", false))
        read_window(self, model, settings, NO_WINDOW, 0);
    int64_t period = read_period(settings, "no_rope_layer_interval", 4);
    const cJSON *list = cs_json_get(settings.object, "no_rope_layers");
    for (int layer = 0; layer < model->layers; layer++) {
        self->lacks_rope[layer] = (layer + 1) % period == 0;
        if (list && !cJSON_IsNull(list)) {
            const cJSON *item = cJSON_GetArrayItem(list, layer);
            cs_setting_expect(settings, "no_rope_layers", cJSON_IsNumber(item),
                              "does not have a number for each layer");
            self->lacks_rope[layer] = cJSON_GetNumberValue(item) == 0;
        }
        self->windowed[layer] = self->lacks_rope[layer];
    }
    read_layer_types(self, model, settings);
}

/* transformers does not use embd_pdrop. */
static void phi3_architecture(cs_architecture *self, const cs_model *model, cs_settings settings) {
    read_decoder(self, model, settings, 4096, 1e-5);
    self->nonlinearity = cs_setting_nonlinearity(settings, "hidden_act", "silu");
    cs_setting_rope(self, model, settings,
                    (cs_rope_defaults){"rope_theta", 1e4, "partial_rotary_factor", 1,
                                       .original_length = 4096, .has_longrope_aliases = true});
    read_window(self, model, settings, NO_WINDOW, 0);
    refuse_layer_types(settings);
    self->residual_dropout = cs_setting_rate(settings, "resid_pdrop", 0);
}

static void read_olmo(cs_architecture *self, const cs_model *model, cs_settings settings) {
    read_decoder(self, model, settings, 2048, 1e-5);
    self->nonlinearity = cs_setting_nonlinearity(settings, "hidden_act", "silu");
    self->norm_place = CS_NORM_OUTPUT;
    self->norms_all_heads = true;
}

static void olmo2_architecture(cs_architecture *self, const cs_model *model, cs_settings settings) {
    read_olmo(self, model, settings);
    cs_setting_rope(self, model, settings, THETA(1e4));
}

/* Releases of transformers disagree on whether a rope_theta outside rope_parameters is for the
 * windowed layers too, so only the usual one, which is also their default, has a meaning. */
static void olmo3_architecture(cs_architecture *self, const cs_model *model, cs_settings settings) {
    const double theta = 5e5;
    read_olmo(self, model, settings);
    cs_setting_two_ropes(self, model, settings, THETA(theta), THETA(theta));
    cs_setting_require(settings, "rope_theta",
                       cs_setting_real(settings, "rope_theta", theta, 2) == theta);
    read_alternating_window(self, model, settings, 4);
}

/* Null means no cap, which is 0 here. */
static float read_cap(cs_settings settings, const char *key, float usual) {
    const cJSON *item = cs_json_get(settings.object, key);
    return !item                ? usual
           : cJSON_IsNull(item) ? 0
                                : (float)cs_setting_real(settings, key, usual, LEAST_SCALE);
}

static void read_gemma(cs_architecture *self, const cs_model *model, cs_settings settings,
                       double usual_length) {
    read_decoder(self, model, settings, usual_length, 1e-6);
    self->nonlinearity =
        cs_setting_nonlinearity(settings, "hidden_activation", "gelu_pytorch_tanh");
    self->norm_place = CS_NORM_BOTH;
    self->norm_offset = 1;
    self->embedding_scale = (float)sqrt((double)model->hidden);
    self->score_scale =
        1 / sqrt(cs_setting_real(settings, "query_pre_attn_scalar", 256, LEAST_SCALE));
    cs_setting_require(settings, "use_bidirectional_attention",
                       !cs_setting_flag(settings, "use_bidirectional_attention", false));
}

static void gemma2_architecture(cs_architecture *self, const cs_model *model,
                                cs_settings settings) {
    read_gemma(self, model, settings, 8192);
    cs_setting_rope(self, model, settings, THETA(1e4));
    read_alternating_window(self, model, settings, 2);
    self->score_cap = read_cap(settings, "attn_logit_softcapping", 50);
    self->logit_cap = read_cap(settings, "final_logit_softcapping", 30);
}

/* transformers takes a cap on the scores from this config, and does not apply it. */
static void gemma3_architecture(cs_architecture *self, const cs_model *model,
                                cs_settings settings) {
    read_gemma(self, model, settings, 131072);
    cs_setting_two_ropes(self, model, settings, THETA(1e6),
                         (cs_rope_defaults){"rope_local_base_freq", .base = 1e4});
    read_alternating_window(self, model, settings,
                            read_period(settings, "sliding_window_pattern", 6));
    cs_setting_require(settings, "attn_logit_softcapping",
                       read_cap(settings, "attn_logit_softcapping", 0) == 0);
    self->logit_cap = read_cap(settings, "final_logit_softcapping", 0);
}

const cs_trainable cs_trainables[] = {
    {"gemma2", gemma2_architecture},
    {"gemma3_text", gemma3_architecture},
    {"gpt2", gpt2_architecture},
    {"gpt_neox", neox_architecture},
    {"granite", granite_architecture},
    {"llama", llama_architecture},
    {"mistral", mistral_architecture},
    {"olmo2", olmo2_architecture},
    {"olmo3", olmo3_architecture},
    {"opt", opt_architecture},
    {"phi3", phi3_architecture},
    {"qwen2", qwen_architecture},
    {"qwen3", qwen_architecture},
    {"smollm3", smollm3_architecture},
    {0},
};
