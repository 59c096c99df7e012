#include "models/architecture.h"

#include "base/memory.h"
#include "storage/file.h"

#include <math.h>
#include <string.h>

static const cJSON *find(cs_settings settings, const char *key) {
    const cJSON *item = cs_json_get(settings.object, key);
    return cJSON_IsNull(item) ? NULL : item;
}

static void reject(cs_settings settings, const char *key, cs_status status, const char *why) {
    if (*settings.status != CS_OK)
        return;
    char *value = cJSON_PrintUnformatted(cs_json_get(settings.object, key));
    *settings.status = cs_fail(status, "\"%s\": %.100s %s", key, value ? value : "null", why);
    cJSON_free(value);
}

void cs_setting_require(cs_settings settings, const char *key, bool implemented) {
    if (!implemented)
        reject(settings, key, CS_UNSUPPORTED, "is not implemented for training");
}

void cs_setting_expect(cs_settings settings, const char *key, bool holds, const char *fault) {
    if (!holds)
        reject(settings, key, CS_DAMAGED, fault);
}

double cs_setting_real(cs_settings settings, const char *key, double fallback, double least) {
    const cJSON *item = find(settings, key);
    double value = !item ? fallback : cJSON_IsNumber(item) ? item->valuedouble : NAN;
    if (isfinite(value) && value >= least)
        return value;
    reject(settings, key, CS_DAMAGED, cs_label_printf("is not a number from %g up", least).text);
    return least;
}

float cs_setting_rate(cs_settings settings, const char *key, double fallback) {
    float rate = (float)cs_setting_real(settings, key, fallback, 0);
    if (rate >= 1)
        reject(settings, key, CS_DAMAGED, "is not below 1");
    return rate;
}

bool cs_setting_flag(cs_settings settings, const char *key, bool fallback) {
    const cJSON *item = find(settings, key);
    if (item && !cJSON_IsBool(item))
        reject(settings, key, CS_DAMAGED, "is neither true nor false");
    return item ? cJSON_IsTrue(item) : fallback;
}

int64_t cs_setting_optional(cs_settings settings, const char *key, int64_t fallback, int64_t none) {
    const cJSON *item = cs_json_get(settings.object, key);
    if (!item || cJSON_IsNull(item))
        return item ? none : fallback;
    if (cJSON_IsNumber(item) && fabs(item->valuedouble) <= INT32_MAX &&
        item->valuedouble == floor(item->valuedouble))
        return (int64_t)item->valuedouble;
    reject(settings, key, CS_DAMAGED, "is not a whole number");
    return none;
}

cs_nonlinearity cs_setting_nonlinearity(cs_settings settings, const char *key,
                                        const char *fallback) {
    static const struct {
        const char *name;
        cs_nonlinearity function;
    } known[] = {
        {"relu", CS_RELU},
        {"silu", CS_SILU},
        {"swish", CS_SILU},
        {"gelu", CS_GELU},
        {"gelu_python", CS_GELU},
        {"gelu_new", CS_GELU_TANH},
        {"gelu_fast", CS_GELU_TANH},
        {"gelu_accurate", CS_GELU_TANH},
        {"gelu_python_tanh", CS_GELU_TANH},
        {"gelu_pytorch_tanh", CS_GELU_TANH},
    };
    const cJSON *item = find(settings, key);
    const char *name = item ? cs_json_string(item) : fallback;
    for (size_t i = 0; name && i < CS_LENGTH(known); i++)
        if (strcmp(name, known[i].name) == 0)
            return known[i].function;
    cs_setting_require(settings, key, false);
    return CS_RELU;
}

static cs_status check_sizes(const cs_model *model) {
    CS_TRY(cs_model_check_config(model));
    if (!model->layers || !model->hidden || !model->vocab || !model->mlp || !model->head_size ||
        !model->heads)
        return cs_fail(CS_DAMAGED, "it does not give all of the layers, hidden size, MLP size, "
                                   "heads and vocabulary");
    if (model->layers > CS_MAX_TRAINED_LAYERS)
        return cs_fail(CS_UNSUPPORTED, "training takes at most %d layers", CS_MAX_TRAINED_LAYERS);
    if (model->heads % model->kv_heads != 0)
        return cs_fail(CS_DAMAGED, "num_key_value_heads does not divide num_attention_heads");
    return CS_OK;
}

static cs_status read_settings(cs_architecture *architecture, const cs_model *model,
                               const cJSON *config) {
    cs_status status = CS_OK;
    cs_settings settings = {config, &status};
    const cs_trainable *family = cs_trainables;
    cs_label others = {""};
    for (; family->model_type && strcmp(family->model_type, model->outline.model_type) != 0;
         family++)
        others =
            cs_label_printf("%s%s%s", others.text, *others.text ? ", " : "", family->model_type);
    if (!family->model_type || !model->family) {
        reject(settings, "model_type", CS_UNSUPPORTED,
               cs_label_printf("cannot be trained; %s can", others.text).text);
        return status;
    }
    CS_TRY(check_sizes(model));
    cs_setting_require(settings, "architectures", model->has_head);
    cs_setting_require(settings, "quantization_config", !model->quantized);
    cs_setting_require(settings, "add_cross_attention",
                       !cs_setting_flag(settings, "add_cross_attention", false));
    cs_setting_require(settings, "is_causal", cs_setting_flag(settings, "is_causal", true));
    cs_setting_require(settings, "pruned_heads",
                       cJSON_GetArraySize(find(settings, "pruned_heads")) == 0);
    cs_setting_require(settings, "per_layer_config",
                       cJSON_GetArraySize(find(settings, "per_layer_config")) == 0);
    *architecture = (cs_architecture){.inputs_first = model->family->stores_inputs_first,
                                      .padding_id = -1,
                                      .score_scale = 1 / sqrt((double)model->head_size),
                                      .embedding_scale = 1,
                                      .branch_scale = 1,
                                      .logit_scale = 1,
                                      .embedding_dropout = CS_NO_DROPOUT,
                                      .residual_dropout = CS_NO_DROPOUT};
    family->read(architecture, model, settings);
    return status;
}

cs_status cs_architecture_read(cs_architecture *architecture, const cs_model *model,
                               const char *config_path) {
    CS_SCOPED_JSON config = NULL;
    CS_TRY(cs_json_load_object(&config, config_path));
    return cs_blame(read_settings(architecture, model, config), "%s", config_path);
}

int64_t cs_setting_padding_id(cs_settings settings, const cs_model *model) {
    int64_t id =
        cs_setting_optional(settings, "pad_token_id", model->default_padding, CS_NO_PADDING);
    return id == CS_NO_PADDING ? -1 : id < 0 ? id + model->vocab : id; /* as Python indexes */
}
