#include "train/tokenizer/fields.h"

const cJSON *cs_field(const cJSON *object, const char *key) {
    const cJSON *item = cs_json_get(object, key);
    return cJSON_IsNull(item) ? NULL : item;
}

bool cs_field_is(const cJSON *object, const char *key, const char *value) {
    const char *string = cs_json_string(cs_json_get(object, key));
    return string && strcmp(string, value) == 0;
}

cs_status cs_field_flag(bool *flag, const cJSON *object, const char *key, bool fallback) {
    const cJSON *item = cs_field(object, key);
    *flag = item ? cJSON_IsTrue(item) : fallback;
    if (item && !cJSON_IsBool(item))
        return cs_fail(CS_DAMAGED, "\"%s\" is neither true nor false", key);
    return CS_OK;
}

cs_status cs_field_string(const char **string, const cJSON *object, const char *key) {
    *string = cs_json_string(cs_json_get(object, key));
    return *string ? CS_OK : cs_fail(CS_DAMAGED, "\"%s\" is missing or not a string", key);
}

cs_status cs_field_list(const cJSON **list, const cJSON *object, const char *key) {
    *list = cs_json_get(object, key);
    if (!*list || !cJSON_IsArray(*list))
        return cs_fail(CS_DAMAGED, "\"%s\" is missing or not a list", key);
    return CS_OK;
}

cs_status cs_field_choice(int *choice, const cJSON *object, const char *key,
                          const char *const *choices) {
    const char *string;
    CS_TRY(cs_field_string(&string, object, key));
    for (*choice = 0; choices[*choice]; ++*choice)
        if (strcmp(string, choices[*choice]) == 0)
            return CS_OK;
    return cs_not_implemented("the %s \"%s\"", key, string);
}

cs_status cs_token_id(int32_t *id, const cJSON *item) {
    int64_t value;
    if (!cs_json_count(item, &value) || value > CS_MAX_TOKEN_ID)
        return cs_fail(CS_DAMAGED, "an id is not a whole number from 0 to %d", CS_MAX_TOKEN_ID);
    *id = (int32_t)value;
    return CS_OK;
}

cs_status cs_token_text(cs_text *text, const char *string) {
    text->length = 0;
    cs_text_add(text, string);
    CS_TRY(cs_text_status(text));
    text->length = cs_json_restore_nuls(text->data).length;
    return CS_OK;
}
