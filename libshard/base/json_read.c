#include "base/json_read.h"

#include "base/memory.h"

#include <string.h>
#include <strings.h>

#define MAX_COUNT (((int64_t)1 << 53) - 1)

bool cs_is_json_name(const char *name) {
    const char *extension = strrchr(name, '.');
    return extension && strcasecmp(extension, ".json") == 0;
}

static cs_status fail_at(const char *start, const char *place, const char *cause) {
    size_t line = 1;
    for (; start < place; start++)
        line += *start == '\n';
    return cs_fail(CS_DAMAGED, "invalid JSON at line %zu: %s", line, cause);
}

const char *cs_json_string_end(const char *quote) {
    const char *at = quote + 1;
    while (*at && *at != '"')
        at += *at == '\\' && at[1] ? 2 : 1;
    return at + (*at == '"');
}

const char *cs_json_member_end(const char *member) {
    for (size_t depth = 0; *member && (depth > 0 || !strchr(",]}", *member));) {
        depth += *member == '{' || *member == '[';
        depth -= *member == '}' || *member == ']';
        member = *member == '"' ? cs_json_string_end(member) : member + 1;
    }
    return member;
}

/* The code unit of a \uXXXX at `text`, or -1. */
static long escaped_unit(const char *text) {
    if (!cs_starts_with(text, "\\u") || strspn(text + 2, "0123456789abcdefABCDEF") < 4)
        return -1;
    return strtol((char[]){text[2], text[3], text[4], text[5], '\0'}, NULL, 16);
}

/* Returns what is wrong with the escape at `text`, or else "" and its length. cJSON would cut a
 * string short at a malformed \u, as in "C:\users". */
static cs_label check_escape(size_t *length, const char *text) {
    enum { SURROGATE_MASK = ~0x3ff, HIGH = 0xd800, LOW = 0xdc00 };
    long unit = escaped_unit(text), half = unit & SURROGATE_MASK;
    *length = unit < 0 ? 2 : half == HIGH ? 12 : 6;
    if (unit < 0 && text[1] == 'u')
        return (cs_label){"\\u needs four hexadecimal digits"};
    if (!text[1] || !strchr("\"\\/bfnrtu", text[1]))
        return (cs_label){"a backslash that starts no escape"};
    if (half == LOW || (half == HIGH && (escaped_unit(text + 6) & SURROGATE_MASK) != LOW))
        return cs_label_printf("%.6s is half of a surrogate pair, not a character", text);
    return (cs_label){""};
}

static size_t non_finite_length(const char *text) {
    static const char *const words[] = {"NaN", "Infinity", "-Infinity"};
    for (size_t i = 0; i < CS_LENGTH(words); i++)
        if (cs_starts_with(text, words[i]))
            return strlen(words[i]);
    return 0;
}

/* One pass over the text before cJSON sees it. It checks the escapes, and the limits: cJSON
 * recurses, and takes some 80 bytes for each value. It also replaces what cJSON cannot hold:
 * NaN and Infinity with null, and \u0000 with CS_JSON_NUL. `patched` stays empty if there is
 * nothing to replace. */
static cs_status prepare(cs_text *patched, const char *start, bool allow_nuls) {
    const char *at = start, *copied = start;
    long depth = 0, values = 0;
    bool in_string = false;
    for (size_t length; *(at += strcspn(at, in_string ? "\"\\" : "\",[]{}NI-")); at += length) {
        const char *replacement = NULL;
        length = 1;
        if (*at == '"') {
            in_string = !in_string;
        } else if (*at == '\\') {
            cs_label fault = check_escape(&length, at);
            replacement = cs_starts_with(at, "\\u0000") ? CS_JSON_NUL : NULL;
            if (*fault.text || (replacement && !allow_nuls))
                return fail_at(start, at, replacement ? "a NUL character" : fault.text);
        } else if (*at == ']' || *at == '}') {
            depth--;
        } else if (*at == ',' || *at == '[' || *at == '{') {
            if (*at != ',' && ++depth > CS_MAX_NESTING)
                return cs_fail(CS_DAMAGED, CS_PAST_LIMIT("levels of nesting", CS_MAX_NESTING));
            if (++values > CS_MAX_VALUES)
                return cs_fail(CS_UNSUPPORTED, CS_PAST_LIMIT("values", CS_MAX_VALUES));
        } else if (non_finite_length(at) > 0) {
            length = non_finite_length(at);
            replacement = "null";
        }
        if (replacement) {
            cs_text_append(patched, copied, (size_t)(at - copied));
            cs_text_add(patched, replacement);
            copied = at + length;
        }
    }
    if (copied != start)
        cs_text_add(patched, copied);
    return cs_text_status(patched);
}

static int compare_keys(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static cs_status check_keys(const cJSON *item) {
    size_t count = 0;
    for (const cJSON *child = item->child; child; child = child->next, count++)
        CS_TRY(check_keys(child));
    if (count < 2 || !cJSON_IsObject(item))
        return CS_OK;
    const char **keys;
    CS_TRY(CS_NEW(keys, count));
    count = 0;
    for (const cJSON *member = item->child; member; member = member->next)
        keys[count++] = member->string;
    qsort(keys, count, sizeof *keys, compare_keys);
    cs_status status = CS_OK;
    for (size_t i = 1; i < count && status == CS_OK; i++)
        if (strcmp(keys[i - 1], keys[i]) == 0)
            status = cs_fail(CS_DAMAGED, "invalid JSON: the key \"%s\" is given twice", keys[i]);
    free(keys);
    return status;
}

/* cJSON stops one character past a brace that follows a comma, which may be the end of the text. */
static bool ends_in_trailing_comma(const char *text) {
    const char *comma = strrchr(text, ',');
    return comma && strcmp(comma + 1 + strspn(comma + 1, " \t\r\n"), "}") == 0;
}

static cs_status parse(cJSON **object, const char *text, bool allow_list) {
    const char *end = text;
    if (!(*object = cJSON_ParseWithOpts(text, &end, false)))
        return fail_at(text, end,
                       *end || ends_in_trailing_comma(text)
                           ? "unexpected text (comments and trailing commas are not JSON)"
                           : "the text ends too soon");
    end += strspn(end, " \t\r\n");
    if (*end != '\0')
        return fail_at(text, end, "more text after the end");
    if (!cJSON_IsObject(*object) && !(allow_list && cJSON_IsArray(*object)))
        return cs_fail(CS_DAMAGED, "expected a JSON object");
    return check_keys(*object);
}

cs_status cs_json_parse(cJSON **object, const cs_text *text, unsigned allowed) {
    *object = NULL;
    const char *start = text->data;
    size_t valid = cs_utf8_valid_length((cs_str){start, strlen(start)});
    if (valid < text->length)
        return fail_at(start, start + valid,
                       start[valid] ? "the text is not UTF-8" : "a NUL character");
    CS_SCOPED(cs_text) patched = {0};
    CS_TRY(prepare(&patched, start, allowed & CS_ALLOW_NULS));
    cs_status status = parse(object, patched.data ? patched.data : start, allowed & CS_ALLOW_LIST);
    if (status != CS_OK) {
        cJSON_Delete(*object);
        *object = NULL;
    }
    return status;
}

cs_status cs_json_parse_object(cJSON **object, const cs_text *text) {
    return cs_json_parse(object, text, 0);
}

cs_str cs_json_restore_nuls(char *string) {
    char *out = string;
    for (const char *in = string; *in; out++) {
        bool is_nul = in[0] == CS_JSON_NUL[0] && in[1] == CS_JSON_NUL[1];
        *out = (char)(is_nul ? '\0' : *in);
        in += is_nul ? 2 : 1;
    }
    *out = '\0';
    return (cs_str){string, (size_t)(out - string)};
}

const cJSON *cs_json_get(const cJSON *object, const char *key) {
    return cJSON_IsObject(object) ? cJSON_GetObjectItemCaseSensitive(object, key) : NULL;
}

const char *cs_json_string(const cJSON *item) {
    return cJSON_IsString(item) ? item->valuestring : NULL;
}

bool cs_json_count(const cJSON *item, int64_t *count) {
    if (!cJSON_IsNumber(item))
        return false;
    double value = item->valuedouble;
    if (!(value >= 0 && value <= (double)MAX_COUNT) || (double)(int64_t)value != value)
        return false;
    *count = (int64_t)value;
    return true;
}

bool cs_parse_hex(const char *digits, uint32_t *value) {
    static const char alphabet[] = "0123456789abcdef";
    *value = 0;
    for (int i = 0; i < 8; i++) {
        const char *digit = digits[i] ? strchr(alphabet, digits[i]) : NULL;
        if (!digit)
            return false;
        *value = *value << 4 | (uint32_t)(digit - alphabet);
    }
    return true;
}

bool cs_json_hex(const cJSON *item, uint32_t *value) {
    const char *digits = cs_json_string(item);
    return digits && cs_parse_hex(digits, value) && digits[8] == '\0';
}

cs_status cs_json_shape(const cJSON *item, cs_shape *shape) {
    *shape = (cs_shape){0};
    if (!cJSON_IsArray(item))
        return cs_fail(CS_DAMAGED, "its shape is not a list");
    int64_t bound = 1; /* counts 0 as 1, so that the strides of an empty tensor fit as well */
    for (const cJSON *entry = item->child; entry; entry = entry->next) {
        int64_t size;
        if (!cs_json_count(entry, &size))
            return cs_fail(CS_DAMAGED, "its shape holds something that is not a size");
        if (shape->ndim == CS_MAX_DIMS)
            return cs_fail(CS_UNSUPPORTED, CS_PAST_LIMIT("dimensions", CS_MAX_DIMS));
        if (size > CS_MAX_ELEMENTS / bound)
            return cs_fail(CS_DAMAGED, "its shape is too large to be real: " CS_PAST_LIMIT(
                                           "elements", CS_MAX_ELEMENTS));
        bound *= CS_MAX(size, 1);
        shape->dims[shape->ndim++] = size;
    }
    return CS_OK;
}
