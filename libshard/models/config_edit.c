#include "models/config_edit.h"

#include "base/dtype.h"
#include "base/encoding.h"
#include "models/quantization.h"
#include "storage/file.h"
#include "storage/path.h"

#include <string.h>

/* The value, if `text` starts with a member such as `"torch_dtype": "float16"`; else NULL. */
static const char *dtype_value(const char *text) {
    if (!cs_starts_with(text, "\"dtype\"") && !cs_starts_with(text, "\"torch_dtype\""))
        return NULL;
    const char *colon = strchr(text + 1, '"') + 1;
    colon += strspn(colon, " \t\n");
    const char *quote = *colon == ':' ? colon + 1 + strspn(colon + 1, " \t\n") : "";
    if (*quote != '"')
        return NULL;
    cs_label value = cs_label_printf("%.*s", (int)strcspn(quote + 1, "\""), quote + 1);
    return cs_dtype_parse_torch(value.text) == CS_NO_DTYPE ? NULL : quote + 1;
}

/* Whether `member` is the start of one that declares quantization. */
static bool declares_quantization(const char *member) {
    if (!cs_starts_with(member, "\"quantization") && !cs_starts_with(member, "\"compression"))
        return false;
    cs_text alone = {0};
    cs_text_printf(&alone, "{%.*s}", (int)(cs_json_member_end(member) - member), member);
    cJSON *object = NULL;
    bool declares = !alone.failed && cs_json_parse_object(&object, &alone) == CS_OK &&
                    cs_declares_quantization(object->child->string, object->child);
    cJSON_Delete(object);
    cs_text_free(&alone);
    return declares;
}

/* Edits the text, because parsing and printing it again would change its numbers. */
static void update_dtype(cs_text *edited, const char *config, cs_dtype dtype) {
    for (const char *at = config; dtype != CS_NO_DTYPE && *at; at++) {
        if (declares_quantization(at)) /* its dtypes are not the weights' */
            at = cs_json_member_end(at) - 1;
        const char *value = dtype_value(at);
        if (value) {
            cs_text_append(edited, config, (size_t)(value - config));
            cs_text_add(edited, cs_dtype_torch_name(dtype));
            config = at = strchr(value, '"');
        }
    }
    cs_text_add(edited, config);
}

/* The brace that opens the member's value, or NULL if that is no object. */
static const char *object_in(const char *member, const char *end) {
    const char *value = member + 1;
    while (value < end && *value != '"')
        value += *value == '\\' ? 2 : 1;
    if (value < end)
        value += 1 + strspn(value + 1, ": \t\n");
    return value < end && *value == '{' ? value : NULL;
}

/* Copies the object at `brace` with the edits, up to its closing brace, which it returns. */
static const char *edit_object(cs_text *edited, const char *brace, cs_config_edits edits) {
    const char *member = brace, *separator = edits.unties ? "," : "";
    cs_text_add(edited, edits.unties ? "{\n  \"tie_word_embeddings\": false" : "{");
    for (const char *end; *member == '{' || *member == ','; member = end) {
        const char *rest = member + 1, *key = rest + strspn(rest, " \t\n");
        end = cs_json_member_end(key);
        if (key == end || (edits.unties && cs_starts_with(key, "\"tie_word_embeddings\"")) ||
            (edits.drops_quantization && declares_quantization(key)))
            continue;
        cs_text_add(edited, separator);
        separator = ",";
        const char *part = edits.drops_quantization ? object_in(key, end) : NULL;
        if (part) {
            cs_text_append(edited, rest, (size_t)(part - rest));
            rest = edit_object(edited, part, (cs_config_edits){.drops_quantization = true});
        }
        cs_text_append(edited, rest, (size_t)(end - rest));
    }
    return member;
}

static void edit_members(cs_text *edited, const char *config, cs_config_edits edits) {
    const char *brace = strchr(config, '{');
    if (brace && (edits.drops_quantization || edits.unties)) {
        cs_text_append(edited, config, (size_t)(brace - config));
        config = edit_object(edited, brace, edits);
    }
    cs_text_add(edited, config);
}

cs_status cs_config_copy(const char *to, const char *from, cs_dtype dtype, cs_config_edits edits) {
    cs_text config, recast = {0}, edited = {0};
    CS_TRY(cs_file_load(&config, from, CS_MAX_JSON_FILE));
    cs_status status = cs_text_normalize(&config);
    if (status == CS_OK) {
        update_dtype(&recast, config.data, dtype);
        status = cs_text_status(&recast);
    }
    if (status == CS_OK) {
        edit_members(&edited, recast.data, edits);
        status = cs_file_save(to, &edited);
    }
    if (status == CS_OK)
        status = cs_path_restrict(to, cs_path_mode(from));
    cs_text_free(&config);
    cs_text_free(&recast);
    cs_text_free(&edited);
    return status;
}
