#include "train/data/record.h"

#include "base/encoding.h"
#include "base/memory.h"

#include <string.h>

enum { LISTED_KEYS = 12 };

static cs_status parse_json(cJSON **json, const char *line, const char *end) {
    static const char own_place[] = "invalid JSON at line 1: ";
    cs_text text = {0};
    cs_text_append(&text, line, (size_t)(end - line));
    CS_TRY(cs_text_status(&text));
    cs_status status = cs_json_parse(json, &text, true);
    cs_text_free(&text);
    if (status == CS_OK || !cs_starts_with(cs_last_error(), own_place))
        return status;
    return cs_fail(status, "invalid JSON: %s; each line must be one whole record",
                   cs_last_error() + strlen(own_place));
}

static const char *type_name(const cJSON *item) {
    if (cJSON_IsArray(item))
        return "a list";
    if (cJSON_IsObject(item))
        return "an object";
    return cJSON_IsBool(item) ? "a boolean" : "a number";
}

static bool has(const cJSON *json, const char *key) {
    const cJSON *item = cs_json_get(json, key);
    return item && !cJSON_IsNull(item);
}

static cs_status take_field(cs_str *field, const cJSON *json, const char *key) {
    const cJSON *item = cs_json_get(json, key);
    if (!cJSON_IsString(item))
        return cs_fail(CS_DAMAGED, "\"%s\" is %s, not a string", key, type_name(item));
    *field = cs_json_restore_nuls(item->valuestring);
    return CS_OK;
}

static cs_status refuse_keys(const cJSON *json) {
    if (has(json, "messages"))
        return cs_fail(CS_UNSUPPORTED, "chat records (\"messages\") are not supported; apply the "
                                       "chat template and write \"prompt\" and \"completion\"");
    cs_text keys = {0};
    const cJSON *member = json->child;
    for (int i = 0; member && i < LISTED_KEYS; i++, member = member->next)
        cs_text_printf(&keys, "%s\"%.60s\"%s", i ? ", " : "", member->string,
                       cJSON_IsNull(member) ? " (null)" : "");
    cs_set_error("a record needs \"text\", or \"prompt\" and \"completion\"; this one has %s%s",
                 keys.data ? keys.data : "no keys", member ? " and more" : "");
    cs_text_free(&keys);
    return CS_DAMAGED;
}

cs_status cs_record_parse(cs_record *record, const char *line, size_t length) {
    *record = (cs_record){0};
    const char *end = line + length;
    if (cs_starts_with(line, CS_UTF8_BOM)) /* as joining files leaves it */
        line += strlen(CS_UTF8_BOM);
    line += strspn(line, " \t");
    if (line == end)
        return CS_OK;
    if (*line == '[')
        return cs_fail(CS_UNSUPPORTED, "a JSON array, where each line must be one object; "
                                       "`jq -c '.[]'` converts an array of records");
    CS_TRY(parse_json(&record->json, line, end));
    const cJSON *json = record->json;
    if (has(json, "prompt") && has(json, "completion")) {
        record->ignores_text = has(json, "text");
        CS_TRY(take_field(&record->prompt, json, "prompt"));
        return take_field(&record->completion, json, "completion");
    }
    return has(json, "text") ? take_field(&record->text, json, "text") : refuse_keys(json);
}

void cs_record_free(cs_record *record) {
    cJSON_Delete(record->json);
    *record = (cs_record){0};
}
