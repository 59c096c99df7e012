#include "models/model.h"

#include "base/memory.h"
#include "models/families.h"

#include <ctype.h>
#include <string.h>

/* Small enough that the product of two sizes is a valid element count. */
#define MAX_CONFIG_SIZE ((int64_t)1 << 23)

static const cs_family *const families[] = {&cs_gpt2,    &cs_opt,      &cs_llama,
                                            &cs_mistral, &cs_qwen2,    &cs_qwen3,
                                            &cs_phi3,    &cs_gpt_neox, &cs_bloom};

const cs_family *cs_family_find(const char *model_type) {
    for (size_t i = 0; model_type && i < CS_LENGTH(families); i++)
        if (strcmp(model_type, families[i]->model_type) == 0)
            return families[i];
    return NULL;
}

cs_label cs_family_names(void) {
    cs_label names = {""};
    for (size_t i = 0; i < CS_LENGTH(families); i++)
        names = cs_label_printf("%s%s%s", names.text, i > 0 ? ", " : "", families[i]->model_type);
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

static bool matches_exactly(const char *pattern, const char *name, int64_t *layer) {
    const char *number = NULL;
    for (; *pattern; pattern++) {
        if (*pattern == '#' && isdigit((unsigned char)*name)) {
            for (number = name; isdigit((unsigned char)*name);)
                name++;
        } else if (*pattern == '#' || *pattern != *name++) {
            return false;
        }
    }
    *layer = number ? strtoll(number, NULL, 10) : -1;
    return *name == '\0';
}

/* Drops one leading segment after another. A number ends the search: what follows it belongs to a
 * layer, and must not be taken for one of the model's own tensors. */
const cs_rule *cs_model_match_prefix(size_t *prefix, const cs_model *model, const char *name,
                                     int64_t *layer) {
    *layer = -1;
    for (*prefix = 0; model->family && !isdigit((unsigned char)name[*prefix]);) {
        for (const cs_rule *rule = model->family->rules; rule->name; rule++)
            if (matches_exactly(rule->name, name + *prefix, layer))
                return rule;
        const char *dot = strchr(name + *prefix, '.');
        if (!dot)
            break;
        *prefix = (size_t)(dot + 1 - name);
    }
    return NULL;
}

const cs_rule *cs_model_match(const cs_model *model, const char *name, int64_t *layer) {
    size_t prefix;
    return cs_model_match_prefix(&prefix, model, name, layer);
}

static void add_section(cs_split *split, int64_t size, bool repeat) {
    split->repeat[split->section_count] = repeat;
    split->sections[split->section_count++] = size;
}

static void add_sections(cs_split *split, const cs_model *model, cs_size size) {
    switch (size) {
    case CS_SIZE_GATE_UP:
        add_section(split, model->mlp, false);
        add_section(split, model->mlp, false);
        break;
    case CS_SIZE_QUERIES:
    case CS_SIZE_KV:
        split->head_size = model->head_size;
        add_section(split, cs_model_size(model, size), size == CS_SIZE_KV);
        break;
    case CS_SIZE_QKV_BLOCKS:
        add_sections(split, model, CS_SIZE_QUERIES);
        add_sections(split, model, CS_SIZE_KV);
        add_sections(split, model, CS_SIZE_KV);
        break;
    case CS_SIZE_QKV_BY_HEAD:
        split->head_size = 3 * model->head_size;
        add_section(split, cs_model_size(model, size), false);
        break;
    default: break;
    }
}

cs_status cs_model_split(cs_split *split, const cs_model *model, const char *name,
                         const cs_shape *shape, int tp) {
    *split = cs_split_replicated();
    if (shape->ndim > 0)
        cs_split_add(split, CS_DP, 0);
    int64_t layer;
    const cs_rule *rule = cs_model_match(model, name, &layer);
    if (!rule || rule->tp_dim == CS_NO_DIM)
        return CS_OK;

    cs_split divided = {.section_axis = CS_TP};
    cs_size size = rule->shape[rule->tp_dim];
    cs_split_add(&divided, CS_TP, rule->tp_dim);
    cs_split_add(&divided, CS_DP, 0);
    add_sections(&divided, model, size);
    bool right_rank = shape->ndim == (rule->shape[1] == CS_SIZE_NONE ? 1 : 2);
    if (right_rank && cs_split_check_shape(&divided, shape) == CS_OK)
        *split = divided;
    else if (tp > 1)
        return cs_fail(CS_INVALID,
                       "%s has the shape %s, which the sizes and heads in config.json do not "
                       "give; name the model's own config with --base",
                       name, cs_shape_label(shape).text);
    return CS_OK;
}
