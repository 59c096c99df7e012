/* What the config of each family that can be trained says about its arithmetic. */
#include "models/architecture.h"

#include <math.h>
#include <string.h>

/* reorder_and_upcast_attn asks for scores in fp32, as they always are here. */
static void gpt2_architecture(cs_architecture *self, const cs_model *model, cs_settings settings) {
    self->length = model->positions;
    self->norm_epsilon = (float)cs_setting_real(settings, "layer_norm_epsilon", 1e-5, 0);
    self->nonlinearity = cs_setting_nonlinearity(settings, "activation_function", "gelu_new");
    self->scale_by_head_size = cs_setting_flag(settings, "scale_attn_weights", true);
    self->scale_by_layer = cs_setting_flag(settings, "scale_attn_by_inverse_layer_idx", false);
    self->embedding_dropout = cs_setting_rate(settings, "embd_pdrop", 0.1);
    self->attention_dropout = cs_setting_rate(settings, "attn_pdrop", 0.1);
    self->residual_dropout = cs_setting_rate(settings, "resid_pdrop", 0.1);
}

#define OPT_POSITION_OFFSET 2

static void opt_architecture(cs_architecture *self, const cs_model *model, cs_settings settings) {
    self->position_offset = OPT_POSITION_OFFSET;
    self->length = model->positions - OPT_POSITION_OFFSET;
    self->norm_after = !cs_setting_flag(settings, "do_layer_norm_before", true);
    self->lacks_final_norm =
        self->norm_after || cs_setting_flag(settings, "_remove_final_layer_norm", false);
    self->norm_epsilon = 1e-5f;
    self->nonlinearity = cs_setting_nonlinearity(settings, "activation_function", "relu");
    self->padding_id = cs_setting_padding_id(settings, model);
    self->attention_dropout = cs_setting_rate(settings, "attention_dropout", 0);
    self->residual_dropout = cs_setting_rate(settings, "dropout", 0.1);
    cs_setting_require(settings, "layerdrop", cs_setting_rate(settings, "layerdrop", 0) == 0);
}

static void read_llama_like(cs_architecture *self, const cs_model *model, cs_settings settings,
                            double default_length) {
    self->rms_norm = true;
    self->norm_epsilon = (float)cs_setting_real(settings, "rms_norm_eps", 1e-6, 0);
    self->nonlinearity = cs_setting_nonlinearity(settings, "hidden_act", "silu");
    self->padding_id = cs_setting_padding_id(settings, model);
    self->length = (int64_t)fmin(
        cs_setting_real(settings, "max_position_embeddings", default_length, 1), INT32_MAX);
    self->rope = cs_setting_rope(settings, self->length);
    cs_setting_require(settings, "rope_interleaved",
                       !cs_setting_flag(settings, "rope_interleaved", false));
    self->attention_dropout = cs_setting_rate(settings, "attention_dropout", 0);
}

static void read_window(cs_architecture *self, const cs_model *model, cs_settings settings,
                        int64_t first_layer) {
    int64_t window = cs_setting_optional(settings, "sliding_window", 4096, INT64_MAX);
    cs_setting_require(settings, "sliding_window", window > 0);
    self->window = window == INT64_MAX ? 0 : window;
    for (int64_t layer = 0; layer < model->layers; layer++)
        self->windowed[layer] = layer >= first_layer;
}

static void llama_architecture(cs_architecture *self, const cs_model *model, cs_settings settings) {
    read_llama_like(self, model, settings, 2048);
}

static void mistral_architecture(cs_architecture *self, const cs_model *model,
                                 cs_settings settings) {
    read_llama_like(self, model, settings, 131072);
    read_window(self, model, settings, 0);
    cs_setting_require(settings, "layer_types",
                       !cJSON_IsArray(cs_json_get(settings.object, "layer_types")));
}

static void qwen_architecture(cs_architecture *self, const cs_model *model, cs_settings settings) {
    read_llama_like(self, model, settings, 32768);
    if (cs_setting_flag(settings, "use_sliding_window", false))
        read_window(self, model, settings,
                    cs_setting_optional(settings, "max_window_layers", 28, 28));
    const cJSON *types = cs_json_get(settings.object, "layer_types");
    for (int layer = 0; cJSON_IsArray(types) && layer < model->layers; layer++) {
        const char *type = cs_json_string(cJSON_GetArrayItem(types, layer));
        self->windowed[layer] = type && strcmp(type, "sliding_attention") == 0;
        cs_setting_require(settings, "layer_types",
                           self->windowed[layer] ? self->window > 0
                                                 : type && strcmp(type, "full_attention") == 0);
    }
}

const cs_trainable cs_trainables[] = {
    {"gpt2", gpt2_architecture},
    {"opt", opt_architecture},
    {"llama", llama_architecture},
    {"mistral", mistral_architecture},
    {"qwen2", qwen_architecture},
    {"qwen3", qwen_architecture},
    {0},
};
