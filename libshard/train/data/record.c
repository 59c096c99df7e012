#include "train/data/record.h"

#include "base/encoding.h"
#include "base/memory.h"

#include <string.h>

/* cJSON's strings end at a NUL. So U+0000 passes through it as SHIFT and '0', and U+0001, which
 * is SHIFT itself, as SHIFT and '1'. */
#define SHIFT '\x01'

enum { ESCAPE_LENGTH = 6, LISTED_KEYS = 12 };

/* The code unit of a \uXXXX at `text`, or -1. */
static long escaped_unit(const char *text) {
    if (text[0] != '\\' || text[1] != 'u' || strspn(text + 2, "0123456789abcdefABCDEF") < 4)
        return -1;
    return strtol((char[]){text[2], text[3], text[4], text[5], '\0'}, NULL, 16);
}

static bool is_surrogate(long unit, long first) {
    return unit >= first && unit < first + 0x400;
}

/* Of the escape at `text`. cJSON would cut a string short at a malformed \u. */
static cs_status measure_escape(size_t *length, const char *text) {
    *length = text[1] == 'u' ? ESCAPE_LENGTH : 2;
    if (text[1] != 'u')
        return text[1] != '\0' && strchr("\"\\/bfnrt", text[1])
                   ? CS_OK
                   : cs_fail(CS_DAMAGED, "invalid JSON: a backslash that starts no escape");
    long unit = escaped_unit(text);
    if (unit < 0)
        return cs_fail(CS_DAMAGED, "invalid JSON: \\u needs four hexadecimal digits");
    if (is_surrogate(unit, 0xd800) && is_surrogate(escaped_unit(text + ESCAPE_LENGTH), 0xdc00))
        *length += ESCAPE_LENGTH;
    else if (is_surrogate(unit, 0xd800) || is_surrogate(unit, 0xdc00))
        return cs_fail(CS_DAMAGED, "%.6s is half of a surrogate pair, not a character", text);
    return CS_OK;
}

static cs_status shift_nuls(cs_text *shifted, const char *line, const char *end) {
    const char *copied = line;
    for (const char *at = line; at < end;) {
        size_t length = 1;
        long unit = *at == SHIFT ? SHIFT : -1;
        if (*at == '\\') {
            CS_TRY(measure_escape(&length, at));
            unit = escaped_unit(at);
        }
        if (unit == 0 || unit == SHIFT) {
            cs_text_append(shifted, copied, (size_t)(at - copied));
            cs_text_add(shifted, unit == 0 ? "\\u00010" : "\\u00011");
            copied = at + length;
        }
        at += length;
    }
    cs_text_append(shifted, copied, (size_t)(end - copied));
    return cs_text_status(shifted);
}

static cs_str restore_nuls(char *string) {
    size_t length = 0;
    for (const char *at = string; *at; at++)
        string[length++] = (char)(*at == SHIFT ? *++at - '0' : *at);
    return (cs_str){string, length};
}

static cs_status parse_json(cJSON **json, const char *line, const char *end) {
    static const char own_place[] = "invalid JSON at line 1: ";
    cs_text shifted = {0};
    cs_status status = shift_nuls(&shifted, line, end);
    if (status == CS_OK)
        status = cs_json_parse_object(json, &shifted);
    cs_text_free(&shifted);
    if (status == CS_OK || !cs_starts_with(cs_last_error(), own_place))
        return status;
    cs_label cause = cs_label_printf("%s", cs_last_error() + strlen(own_place));
    return cs_fail(status, "invalid JSON: %s; each line must be one whole record", cause.text);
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
    *field = restore_nuls(item->valuestring);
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
