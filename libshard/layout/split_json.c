#include "layout/split_json.h"

#include <string.h>

static cs_status read_tokens(cs_split *split, const cJSON *tokens, const cs_shape *shape) {
    if (!cJSON_IsArray(tokens) || cJSON_GetArraySize(tokens) != shape->ndim)
        return cs_fail(CS_INVALID, "its shape %s needs a list of %d tokens, one for each dimension",
                       cs_shape_label(shape).text, shape->ndim);
    int dim = 0;
    for (const cJSON *token = tokens->child; token; token = token->next)
        CS_TRY(
            cs_split_add_token(split, cJSON_IsString(token) ? cs_json_string(token) : "?", dim++));
    return CS_OK;
}

static cs_status read_sections(cs_split *split, const cJSON *sections) {
    if (!cJSON_IsArray(sections) || cJSON_GetArraySize(sections) > CS_MAX_SECTIONS)
        return cs_fail(CS_INVALID, "\"sections\" is a list of at most %d sizes", CS_MAX_SECTIONS);
    for (const cJSON *section = sections->child; section; section = section->next)
        if (!cs_json_count(section, &split->sections[split->section_count++]))
            return cs_fail(CS_INVALID, "\"sections\" holds something that is not a size");
    return CS_OK;
}

static cs_status read_repeat(cs_split *split, const cJSON *repeat) {
    bool valid = cJSON_IsArray(repeat) && cJSON_GetArraySize(repeat) == split->section_count;
    int section = 0;
    for (const cJSON *flag = repeat->child; valid && flag; flag = flag->next) {
        valid = cJSON_IsBool(flag);
        split->repeat[section++] = cJSON_IsTrue(flag);
    }
    return valid ? CS_OK : cs_fail(CS_INVALID, "\"repeat\" needs true or false for each section");
}

static cs_status read_long_form(cs_split *split, const cJSON *object, const cs_shape *shape) {
    const cJSON *sections = cs_json_get(object, "sections");
    const cJSON *head_size = cs_json_get(object, "head_size");
    const cJSON *repeat = cs_json_get(object, "repeat");
    for (const cJSON *member = object->child; member; member = member->next)
        if (member != sections && member != head_size && member != repeat &&
            strcmp(member->string, "split") != 0)
            return cs_fail(CS_INVALID, "\"%s\" is not one of split, sections, head_size, repeat",
                           member->string);

    CS_TRY(read_tokens(split, cs_json_get(object, "split"), shape));
    if (sections)
        CS_TRY(read_sections(split, sections));
    if (head_size && !cs_json_count(head_size, &split->head_size))
        return cs_fail(CS_INVALID, "\"head_size\" is not a size");
    if (split->head_size > 0 && split->section_count == 0) {
        int dim = cs_split_dim(split, split->section_axis);
        split->sections[split->section_count++] = dim == CS_NO_DIM ? 0 : shape->dims[dim];
    }
    if (repeat)
        CS_TRY(read_repeat(split, repeat));
    return cs_split_check_shape(split, shape);
}

cs_status cs_split_from_json(cs_split *split, const cJSON *item, const cs_shape *shape) {
    *split = (cs_split){.section_axis = CS_TP};
    return cJSON_IsObject(item) ? read_long_form(split, item, shape)
                                : read_tokens(split, item, shape);
}

static void write_tokens(cs_json_writer *json, const char *key, const cs_split *split, int ndim) {
    cs_json_begin_array(json, key);
    for (int d = 0; d < ndim; d++)
        cs_json_put_string(json, NULL, cs_split_token(split, d));
    cs_json_end_array(json);
}

void cs_split_to_json(cs_json_writer *json, const char *key, const cs_split *split, int ndim) {
    if (split->section_count == 0) {
        write_tokens(json, key, split, ndim);
        return;
    }
    cs_json_begin_object(json, key);
    write_tokens(json, "split", split, ndim);
    cs_json_put_counts(json, "sections", split->sections, split->section_count);
    if (split->head_size > 0)
        cs_json_put_count(json, "head_size", (uint64_t)split->head_size);
    if (memchr(split->repeat, true, sizeof split->repeat)) {
        cs_json_begin_array(json, "repeat");
        for (int s = 0; s < split->section_count; s++)
            cs_json_put_bool(json, NULL, split->repeat[s]);
        cs_json_end_array(json);
    }
    cs_json_end_object(json);
}
