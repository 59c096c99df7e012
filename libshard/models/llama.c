/* Llama, and the families that differ from it only by options: Mistral, Qwen2 and Qwen3. */
#include "models/families.h"

#include <math.h>
#include <string.h>

static const cs_rule rules[] = {
    {"embed_tokens.weight", {VOCAB, HIDDEN}, 0, AS(TOKENS) | CS_IS_EMBEDDING},
    {"layers.{layer}.input_layernorm.weight", {HIDDEN}, WHOLE, AS(ATTENTION_NORM)},
    COLUMN_PARALLEL("layers.{layer}.self_attn.q_proj", QUERIES, AS(QUERY), CS_IF_QKV_BIAS),
    COLUMN_PARALLEL("layers.{layer}.self_attn.k_proj", KV, AS(KEY), CS_IF_QKV_BIAS),
    COLUMN_PARALLEL("layers.{layer}.self_attn.v_proj", KV, AS(VALUE), CS_IF_QKV_BIAS),
    ROW_PARALLEL("layers.{layer}.self_attn.o_proj", QUERIES, AS(ATTENTION_OUT), CS_IF_OUTPUT_BIAS),
    {"layers.{layer}.self_attn.q_norm.weight", {HEAD}, WHOLE, AS(QUERY_NORM) | CS_IF_QK_NORM},
    {"layers.{layer}.self_attn.k_norm.weight", {HEAD}, WHOLE, AS(KEY_NORM) | CS_IF_QK_NORM},
    {"layers.{layer}.self_attn.rotary_emb.inv_freq", {0}, WHOLE, CS_IS_BUFFER},
    {"layers.{layer}.post_attention_layernorm.weight", {HIDDEN}, WHOLE, AS(MLP_NORM)},
    COLUMN_PARALLEL("layers.{layer}.mlp.gate_proj", MLP, AS(GATE), CS_IF_MLP_BIAS),
    COLUMN_PARALLEL("layers.{layer}.mlp.up_proj", MLP, AS(UP), CS_IF_MLP_BIAS),
    ROW_PARALLEL("layers.{layer}.mlp.down_proj", MLP, AS(DOWN), CS_IF_MLP_BIAS),
    {"norm.weight", {HIDDEN}, WHOLE, AS(FINAL_NORM)},
    {"lm_head.weight", {VOCAB, HIDDEN}, 0, AS(HEAD) | CS_IS_HEAD},
    {0},
};

static unsigned attention_biases(cs_model *model, const cJSON *config) {
    return cs_config_options(model, config, "attention_bias", false,
                             CS_IF_QKV_BIAS | CS_IF_OUTPUT_BIAS);
}

static void read_llama(cs_model *model, const cJSON *config) {
    cs_config_read_grouped_heads(model, config);
    model->options = attention_biases(model, config) |
                     cs_config_options(model, config, "mlp_bias", false, CS_IF_MLP_BIAS);
}

/* As in transformers: null means a KV head for each head, and absence the family's usual count. */
static void read_heads(cs_model *model, const cJSON *config, int64_t usual_kv_heads) {
    cs_config_read_grouped_heads(model, config);
    if (!cs_json_get(config, "num_key_value_heads"))
        model->kv_heads = usual_kv_heads;
}

static void read_mistral(cs_model *model, const cJSON *config) {
    read_heads(model, config, 8);
}

static void read_qwen2(cs_model *model, const cJSON *config) {
    read_heads(model, config, 32);
    model->options = CS_IF_QKV_BIAS;
}

static void read_qwen3(cs_model *model, const cJSON *config) {
    read_heads(model, config, 32);
    model->head_size = cs_config_size(model, config, "head_dim", 128);
    model->options = attention_biases(model, config) | CS_IF_QK_NORM;
}

static void read_common(cs_architecture *self, const cs_model *model, cs_settings settings,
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
    read_common(self, model, settings, 2048);
}

static void mistral_architecture(cs_architecture *self, const cs_model *model,
                                 cs_settings settings) {
    read_common(self, model, settings, 131072);
    read_window(self, model, settings, 0);
    cs_setting_require(settings, "layer_types",
                       !cJSON_IsArray(cs_json_get(settings.object, "layer_types")));
}

static void qwen_architecture(cs_architecture *self, const cs_model *model, cs_settings settings) {
    read_common(self, model, settings, 32768);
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

#define LIKE_LLAMA(type, config_reader, architecture_reader)                                       \
    { type, "model.", rules, config_reader, architecture_reader, PADDING_ROW(CS_NO_PADDING) }

const cs_family cs_llama = LIKE_LLAMA("llama", read_llama, llama_architecture);
const cs_family cs_mistral = LIKE_LLAMA("mistral", read_mistral, mistral_architecture);
const cs_family cs_qwen2 = LIKE_LLAMA("qwen2", read_qwen2, qwen_architecture);
const cs_family cs_qwen3 = LIKE_LLAMA("qwen3", read_qwen3, qwen_architecture);
