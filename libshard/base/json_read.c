#include "base/json_read.h"

#include "base/encoding.h"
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

/* Whether `screen` has nothing to do at this byte. */
static bool is_plain(char byte) {
    return byte > '\0' && byte < 0x7f && byte != '"' && byte != '\\' && byte != 'N' &&
           byte != 'I' && byte != '-';
}

static size_t non_finite_length(const char *text) {
    static const char *const words[] = {"NaN", "Infinity", "-Infinity"};
    for (size_t i = 0; i < CS_LENGTH(words); i++)
        if (*text == *words[i] && cs_starts_with(text, words[i]))
            return strlen(words[i]);
    return 0;
}

/* Checks what cJSON does not. If there is a NaN, an Infinity or an allowed NUL, `patched` gets
 * the text with its stand-in. */
static cs_status screen(cs_text *patched, const cs_text *text, bool allow_nuls) {
    const char *start = text->data, *end = start + text->length, *copied = start;
    bool in_string = false;
    for (const char *at = start; at < end;) {
        if (is_plain(*at)) {
            at++;
            continue;
        }
        size_t length = cs_utf8_length(at);
        if (length == 0)
            return fail_at(start, at, "the text is not UTF-8");
        bool escaped_nul = in_string && *at == '\\' && cs_starts_with(at, "\\u0000");
        if (*at == '\0' || (escaped_nul && !allow_nuls))
            return fail_at(start, at, "a NUL character");
        if (*at == '"') {
            in_string = !in_string;
        } else if (in_string && !escaped_nul) {
            length += *at == '\\' && (at[1] == '"' || at[1] == '\\');
        } else if (escaped_nul || non_finite_length(at) > 0) {
            length = escaped_nul ? strlen("\\u0000") : non_finite_length(at);
            cs_text_append(patched, copied, (size_t)(at - copied));
            cs_text_add(patched, escaped_nul ? CS_JSON_NUL : "null");
            copied = at + length;
        }
        at += length;
    }
    if (copied != start)
        cs_text_append(patched, copied, (size_t)(end - copied));
    return cs_text_status(patched);
}

/* cJSON recurses, and takes some 80 bytes for each value. */
static cs_status check_extent(const cs_text *text) {
    long depth = 0, values = 0;
    for (const char *at = text->data; *at; at++) {
        if (*at == '"') {
            for (at++; *at != '"'; at += *at == '\\' && at[1] ? 2 : 1)
                if (*at == '\0')
                    return CS_OK;
        } else if (*at == ']' || *at == '}') {
            depth--;
        } else if (*at == ',' || *at == '[' || *at == '{') {
            if (*at != ',' && ++depth > CS_MAX_NESTING)
                return cs_fail(CS_DAMAGED, CS_PAST_LIMIT("levels of nesting", CS_MAX_NESTING));
            if (++values > CS_MAX_VALUES)
                return cs_fail(CS_UNSUPPORTED, CS_PAST_LIMIT("values", CS_MAX_VALUES));
        }
    }
    return CS_OK;
}

static int compare_keys(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static cs_status check_own_keys(const cJSON *object) {
    const char *few[8], **keys = few;
    size_t count = 0, size = (size_t)cJSON_GetArraySize(object);
    if (size > CS_LENGTH(few))
        CS_TRY(CS_NEW(keys, size));
    for (const cJSON *member = object->child; member; member = member->next)
        keys[count++] = member->string;
    qsort(keys, count, sizeof *keys, compare_keys);
    cs_status status = CS_OK;
    for (size_t i = 1; i < count && status == CS_OK; i++)
        if (strcmp(keys[i - 1], keys[i]) == 0)
            status = cs_fail(CS_DAMAGED, "invalid JSON: the key \"%s\" is given twice", keys[i]);
    if (keys != few)
        free(keys);
    return status;
}

static cs_status check_keys(const cJSON *item) {
    if (cJSON_IsObject(item))
        CS_TRY(check_own_keys(item));
    for (const cJSON *child = item->child; child; child = child->next)
        CS_TRY(check_keys(child));
    return CS_OK;
}

/* cJSON stops one character past a brace that follows a comma, which may be the end of the text. */
static bool ends_in_trailing_comma(const cs_text *text) {
    const char *comma = strrchr(text->data, ',');
    return comma && strcmp(comma + 1 + strspn(comma + 1, " \t\r\n"), "}") == 0;
}

static cs_status parse(cJSON **object, const cs_text *text) {
    CS_TRY(check_extent(text));
    const char *end = text->data;
    *object = cJSON_ParseWithLengthOpts(text->data, text->length + 1, &end, false);
    if (!*object)
        return fail_at(text->data, end,
                       *end || ends_in_trailing_comma(text)
                           ? "unexpected text (comments and trailing commas are not JSON)"
                           : "the text ends too soon");
    end += strspn(end, " \t\r\n");
    if (*end != '\0')
        return fail_at(text->data, end, "more text after the end");
    if (!cJSON_IsObject(*object))
        return cs_fail(CS_DAMAGED, "expected a JSON object");
    return check_keys(*object);
}

cs_status cs_json_parse(cJSON **object, const cs_text *text, bool allow_nuls) {
    *object = NULL;
    cs_text patched = {0};
    cs_status status = screen(&patched, text, allow_nuls);
    if (status == CS_OK)
        status = parse(object, patched.data ? &patched : text);
    cs_text_free(&patched);
    if (status != CS_OK) {
        cJSON_Delete(*object);
        *object = NULL;
    }
    return status;
}

cs_status cs_json_parse_object(cJSON **object, const cs_text *text) {
    return cs_json_parse(object, text, false);
}

const char *cs_json_member_end(const char *member) {
    size_t depth = 0;
    bool in_string = false;
    for (; *member; member++) {
        if (in_string && *member == '\\' && member[1])
            member++;
        else if (*member == '"')
            in_string = !in_string;
        else if (!in_string && (*member == '{' || *member == '['))
            depth++;
        else if (!in_string && depth == 0 && strchr(",]}", *member))
            break;
        else if (!in_string && (*member == '}' || *member == ']'))
            depth--;
    }
    return member;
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
