/* Reading adapter_config.json, and matching modules' names against it as PEFT does. */
#include "transform/adapter.h"

#include "base/memory.h"
#include "storage/file.h"

#include <math.h>
#include <string.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#define PEFT_DEFAULT 8 /* of r and of lora_alpha */

struct cs_lora_exception {
    pcre2_code *pattern;
    double value;
};

/* Any other key must be switched off, since a new variant announces itself by a new key. */
static const char *const known_keys[] = {
    /* read here */
    "peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "fan_in_fan_out",
    "ensure_weight_tying", "init_lora_weights", "target_modules", "exclude_modules",
    "layers_to_transform", "layers_pattern", "target_parameters",
    /* which other tensors there are, as the adapter's file shows */
    "bias", "modules_to_save", "modules_to_tie", "target_modules_to_tie",
    /* for training or for the record, or of use only with a variant */
    "lora_dropout", "inference_mode", "eva_config", "runtime_config", "task_type", "auto_mapping",
    "base_model_name_or_path", "revision", "peft_version", "megatron_core", "qalora_group_size",
    NULL};

static bool is_off(const cJSON *item) {
    return !item || cJSON_IsNull(item) || cJSON_IsFalse(item) ||
           ((cJSON_IsArray(item) || cJSON_IsObject(item)) && !item->child);
}

static cs_status check_variant(const cJSON *json) {
    const char *type = cs_json_string(cs_json_get(json, "peft_type"));
    if (!type || strcmp(type, "LORA") != 0)
        return cs_fail(CS_UNSUPPORTED, "peft_type is %s, but only LORA can be merged here",
                       type ? type : "missing");
    const char *start = cs_json_string(cs_json_get(json, "init_lora_weights"));
    /* The other ways to start also change the base's weights, or the forward pass. */
    if (start && !cs_is_among(start, CS_WORDS("gaussian", "eva", "orthogonal")))
        return cs_fail(CS_UNSUPPORTED,
                       "init_lora_weights is \"%s\", so the adapter may belong to changed base "
                       "weights; have PEFT save it as plain LoRA, or merge it there",
                       start);
    for (const cJSON *item = json->child; item; item = item->next)
        if (!cs_is_among(item->string, known_keys) && !is_off(item))
            return cs_fail(CS_UNSUPPORTED,
                           "%s is set, which is a variant of LoRA that cannot be merged here; "
                           "merge it with PEFT",
                           item->string);
    return CS_OK;
}

static cs_status read_number(double *value, const cJSON *item) {
    if (!cJSON_IsNumber(item) || !isfinite(item->valuedouble))
        return cs_fail(CS_DAMAGED, "%s is not a number", item->string);
    *value = item->valuedouble;
    return CS_OK;
}

/* Makes `key` a regular expression for the whole name or, if `is_suffix`, also for all that follows
 * one of its dots. */
static cs_status compile(pcre2_code **pattern, const char *key, bool is_suffix) {
    CS_SCOPED(cs_text) source = {0};
    cs_text_printf(&source, "%s(%s)$", is_suffix ? "(.*\\.)?" : "", key);
    CS_TRY(cs_text_status(&source));
    int error;
    PCRE2_SIZE offset;
    *pattern = pcre2_compile((PCRE2_SPTR)source.data, source.length,
                             PCRE2_ANCHORED | PCRE2_UTF | PCRE2_UCP, &error, &offset, NULL);
    return *pattern ? CS_OK : cs_fail(CS_DAMAGED, "\"%s\" is not a regular expression", key);
}

static cs_status read_setting(cs_lora_setting *setting, const cJSON *json, const char *key,
                              const char *pattern_key) {
    const cJSON *usual = cs_json_get(json, key), *patterns = cs_json_get(json, pattern_key);
    setting->usual = PEFT_DEFAULT;
    if (usual)
        CS_TRY(read_number(&setting->usual, usual));
    if (is_off(patterns))
        return CS_OK;
    if (!cJSON_IsObject(patterns))
        return cs_fail(CS_DAMAGED, "%s is not an object", pattern_key);
    for (const cJSON *item = patterns->child; item; item = item->next) {
        CS_TRY(CS_GROW(setting->exceptions, setting->count));
        struct cs_lora_exception *added = &setting->exceptions[setting->count];
        CS_TRY(cs_blame(read_number(&added->value, item), "%s", pattern_key));
        CS_TRY(cs_blame(compile(&added->pattern, item->string, true), "%s", pattern_key));
        setting->count++;
    }
    return CS_OK;
}

static cs_status read_flag(bool *flag, const cJSON *json, const char *key) {
    const cJSON *item = cs_json_get(json, key);
    *flag = cJSON_IsTrue(item);
    return *flag || is_off(item) ? CS_OK : cs_fail(CS_DAMAGED, "%s is not true or false", key);
}

static cs_status read_all(cs_lora_config *config, const cJSON *json) {
    CS_TRY(check_variant(json));
    CS_TRY(read_flag(&config->is_rank_stabilized, json, "use_rslora"));
    CS_TRY(read_flag(&config->fan_in_fan_out, json, "fan_in_fan_out"));
    CS_TRY(read_flag(&config->keeps_ties, json, "ensure_weight_tying"));
    CS_TRY(read_setting(&config->rank, json, "r", "rank_pattern"));
    return read_setting(&config->alpha, json, "lora_alpha", "alpha_pattern");
}

cs_status cs_lora_config_read(cs_lora_config *config, const char *path) {
    *config = (cs_lora_config){0};
    CS_TRY(cs_json_load_object(&config->json, path));
    return cs_blame(read_all(config, config->json), "%s", path);
}

static void free_setting(cs_lora_setting *setting) {
    for (size_t i = 0; i < setting->count; i++)
        pcre2_code_free(setting->exceptions[i].pattern);
    free(setting->exceptions);
}

void cs_lora_config_free(cs_lora_config *config) {
    free_setting(&config->rank);
    free_setting(&config->alpha);
    cJSON_Delete(config->json);
}

static cs_status match(bool *matches, const pcre2_code *pattern, const char *module) {
    pcre2_match_data *data = pcre2_match_data_create(1, NULL);
    if (!data)
        return cs_out_of_memory();
    int result = pcre2_match(pattern, (PCRE2_SPTR)module, PCRE2_ZERO_TERMINATED, 0, 0, data, NULL);
    pcre2_match_data_free(data);
    *matches = result >= 0;
    if (result < PCRE2_ERROR_NOMATCH)
        return cs_fail(CS_DAMAGED,
                       "a pattern in " CS_LORA_CONFIG_NAME " is too costly to match with %s",
                       module);
    return CS_OK;
}

cs_status cs_lora_setting_for(double *value, const cs_lora_setting *setting, const char *module) {
    bool matches = false;
    *value = setting->usual;
    for (size_t i = 0; i < setting->count && !matches; i++) {
        CS_TRY(match(&matches, setting->exceptions[i].pattern, module));
        if (matches)
            *value = setting->exceptions[i].value;
    }
    return CS_OK;
}

/* The list has whole names, and the last segments of names. */
static bool is_listed(const cJSON *list, const char *name) {
    for (const cJSON *item = list ? list->child : NULL; item; item = item->next) {
        const char *end = cs_json_string(item);
        if (!end || !cs_ends_with(name, end))
            continue;
        size_t start = strlen(name) - strlen(end);
        if (start == 0 || name[start - 1] == '.')
            return true;
    }
    return false;
}

bool cs_lora_targets_parameter(const cs_lora_config *config, const char *parameter) {
    return is_listed(cs_json_get(config->json, "target_parameters"), parameter);
}

/* `modules` is one regular expression, or such a list. */
static cs_status is_named(bool *named, const cJSON *modules, const char *module) {
    *named = false;
    if (cJSON_IsString(modules)) {
        pcre2_code *pattern;
        CS_TRY(compile(&pattern, modules->valuestring, false));
        cs_status status = match(named, pattern, module);
        pcre2_code_free(pattern);
        return status;
    }
    *named = is_listed(modules, module);
    return CS_OK;
}

/* `choice` is one value or a list, and leaves nothing out if it is empty. */
static bool is_chosen(const cJSON *choice, const cJSON *value) {
    if (is_off(choice) || (cJSON_IsString(choice) && !*choice->valuestring))
        return true;
    for (const cJSON *item = choice->child; item; item = item->next)
        if (cJSON_Compare(item, value, true))
            return true;
    return cJSON_Compare(choice, value, true);
}

static bool is_in_chosen_layer(const cJSON *json, const char *module) {
    const cJSON *layers = cs_json_get(json, "layers_to_transform");
    size_t length;
    cJSON layer = {.type = cJSON_Number, .valuedouble = (double)cs_layer_number(&length, module)};
    cs_label stack = cs_label_printf("%.*s", length > 0 ? (int)length - 1 : 0, module);
    char *dot = strrchr(stack.text, '.');
    cJSON word = {.type = cJSON_String, .valuestring = dot ? dot + 1 : stack.text};
    /* Without a pattern, PEFT finds a layer's number only after two segments. */
    const cJSON *words = cs_json_get(json, "layers_pattern");
    return is_off(layers) ||
           (is_chosen(layers, &layer) && is_chosen(words, &word) && (dot || !is_off(words)));
}

cs_status cs_lora_targets(bool *is_target, const cs_lora_config *config, const char *module) {
    const cJSON *targets = cs_json_get(config->json, "target_modules");
    bool is_excluded;
    CS_TRY(is_named(&is_excluded, cs_json_get(config->json, "exclude_modules"), module));
    CS_TRY(is_named(is_target, targets, module));
    *is_target &=
        !is_excluded && (cJSON_IsString(targets) || is_in_chosen_layer(config->json, module));
    return CS_OK;
}
