#include "models/model.h"

#include "base/memory.h"
#include "models/families.h"

#include <string.h>

/* Small enough that the product of two sizes is a valid element count. */
#define MAX_CONFIG_SIZE ((int64_t)1 << 23)

#define ADDRESS_OF(family) &(family),
static const cs_family *const families[] = {CS_FAMILIES(ADDRESS_OF)};

const cs_family *cs_family_find(const char *model_type) {
    for (size_t i = 0; model_type && i < CS_LENGTH(families); i++)
        if (strcmp(model_type, families[i]->model_type) == 0)
            return families[i];
    return NULL;
}

cs_label cs_family_names(bool only_trainable) {
    cs_label names = {""};
    for (size_t i = 0; i < CS_LENGTH(families); i++)
        if (!only_trainable || families[i]->read_architecture)
            names = cs_label_printf("%s%s%s", names.text, *names.text ? ", " : "",
                                    families[i]->model_type);
    return names;
}

int64_t cs_config_size(cs_model *model, const cJSON *config, const char *key, int64_t fallback) {
    const cJSON *item = cs_json_get(config, key);
    int64_t size;
    if (cs_json_count(item, &size) && size >= 1 && size <= MAX_CONFIG_SIZE)
        return size;
    if (item && !cJSON_IsNull(item))
        model->bad_key = key;
    return fallback;
}

cs_status cs_model_check_config(const cs_model *model) {
    if (model->bad_key)
        return cs_fail(CS_DAMAGED, "%s in config.json is not a whole number from 1 to %s",
                       model->bad_key, cs_count_label(MAX_CONFIG_SIZE).text);
    if (model->bad_flag)
        return cs_fail(CS_DAMAGED, "%s in config.json is neither true nor false", model->bad_flag);
    return CS_OK;
}

bool cs_config_flag(cs_model *model, const cJSON *config, const char *key, bool fallback) {
    const cJSON *flag = cs_json_get(config, key);
    if (!flag || cJSON_IsNull(flag))
        return fallback;
    if (!cJSON_IsBool(flag))
        model->bad_flag = key;
    return cJSON_IsTrue(flag);
}

unsigned cs_config_options(cs_model *model, const cJSON *config, const char *key, bool fallback,
                           unsigned options) {
    return cs_config_flag(model, config, key, fallback) ? options : 0;
}

void cs_config_read_grouped_heads(cs_model *model, const cJSON *config) {
    model->kv_heads = cs_config_size(model, config, "num_key_value_heads", 0);
    model->head_size = cs_config_size(model, config, "head_dim", 0);
}

static bool is_language_model(const cJSON *config) {
    const char *name = cs_json_string(cJSON_GetArrayItem(cs_json_get(config, "architectures"), 0));
    return !name || cs_ends_with(name, "ForCausalLM") || cs_ends_with(name, "LMHeadModel");
}

static cs_dtype read_dtype(const cJSON *config) {
    const char *name = cs_json_string(cs_json_get(config, "dtype"));
    if (!name)
        name = cs_json_string(cs_json_get(config, "torch_dtype"));
    cs_dtype dtype = name ? cs_dtype_parse_torch(name) : CS_NO_DTYPE;
    return dtype == CS_NO_DTYPE ? CS_F32 : dtype;
}

void cs_model_from_config(cs_model *model, const cJSON *config) {
    *model = (cs_model){
        .family = cs_family_find(cs_json_string(cs_json_get(config, "model_type"))),
        .has_head = is_language_model(config),
        .fp32_rules = cs_fp32_rules_of(config),
        .dtype = read_dtype(config),
    };
    cs_quantization_read_config(&model->quantization, config);
    model->quantized = model->quantization.is_declared;
    cs_outline_read(&model->outline, config);
    if (!model->family)
        return;

    model->has_cross_attention = cJSON_IsTrue(cs_json_get(config, "add_cross_attention"));
    model->layers = cs_config_size(model, config, "num_hidden_layers", 0);
    model->hidden = cs_config_size(model, config, "hidden_size", 0);
    model->vocab = cs_config_size(model, config, "vocab_size", 0);
    model->mlp = cs_config_size(model, config, "intermediate_size", 0);
    model->heads = cs_config_size(model, config, "num_attention_heads", 0);
    model->family->read_config(model, config);
    model->tied = cs_config_flag(model, config, "tie_word_embeddings", model->tied);
    if (model->kv_heads == 0)
        model->kv_heads = model->heads;
    if (model->head_size == 0 && model->heads > 0)
        model->head_size = model->hidden / model->heads;
}

int64_t cs_model_size(const cs_model *model, cs_size size) {
    switch (size) {
    case CS_SIZE_NONE: break;
    case CS_SIZE_LAYERS: return model->layers;
    case CS_SIZE_EXPERTS: return model->experts;
    case CS_SIZE_HIDDEN: return model->hidden;
    case CS_SIZE_EMBEDDING: return model->embedding;
    case CS_SIZE_VOCAB: return model->vocab;
    case CS_SIZE_POSITIONS: return model->positions;
    case CS_SIZE_MLP: return model->mlp;
    case CS_SIZE_GATE_UP: return 2 * model->mlp;
    case CS_SIZE_HEAD: return model->head_size;
    case CS_SIZE_QUERIES: return model->heads * model->head_size;
    case CS_SIZE_KV: return model->kv_heads * model->head_size;
    case CS_SIZE_QKV_BLOCKS:
    case CS_SIZE_QKV_BY_HEAD: return (model->heads + 2 * model->kv_heads) * model->head_size;
    }
    return 0;
}
