/* A split as layout files and manifests spell it. */
#include "layout/split.h"

#include "base/memory.h"

#include <assert.h>
#include <string.h>

/* Each character after the S names an axis, outermost first. Only storage sharding splits over pp.
 */
static const char *const tokens[] = {"R",   "S0",  "S1",   "S01",  "S10", "Se",
                                     "Se0", "Se1", "Se01", "Se10", "Sp01"};
static const char marks[] = {[CS_PP] = 'p', [CS_DP] = '0', [CS_EP] = 'e', [CS_TP] = '1'};

/* The table's own copy of the text, or NULL. */
static const char *find_token(const char *text) {
    for (size_t t = 0; t < CS_LENGTH(tokens); t++)
        if (strcmp(tokens[t], text) == 0)
            return tokens[t];
    return NULL;
}

const char *cs_split_token(const cs_split *split, int dim) {
    char text[CS_AXIS_COUNT + 2] = "S";
    size_t length = 1;
    for (int p = 0; p < split->count; p++)
        if (split->placements[p].dim == dim)
            text[length++] = marks[split->placements[p].axis];
    const char *token = find_token(length == 1 ? "R" : text);
    assert(token);
    return token;
}

cs_status cs_split_add_token(cs_split *split, const char *token, int dim) {
    if (!find_token(token)) {
        cs_label known = {""};
        for (size_t t = 0; t < CS_LENGTH(tokens); t++)
            known = cs_label_printf("%s%s%s", known.text, t > 0 ? ", " : "", tokens[t]);
        return cs_fail(CS_INVALID, "\"%s\" is not one of %s", token, known.text);
    }
    for (const char *mark = token + 1; *mark; mark++) {
        cs_axis axis = (cs_axis)((const char *)memchr(marks, *mark, sizeof marks) - marks);
        if (cs_split_placement(split, axis))
            return cs_fail(CS_INVALID, "a mesh axis can divide only one dimension");
        cs_split_add(split, axis, dim);
    }
    return CS_OK;
}

/* ---- Reading ---- */

static cs_status read_tokens(cs_split *split, const cJSON *list, const cs_shape *shape) {
    if (!cJSON_IsArray(list) || cJSON_GetArraySize(list) != shape->ndim)
        return cs_fail(CS_INVALID, "its shape %s needs a list of %d tokens, one for each dimension",
                       cs_shape_label(shape).text, shape->ndim);
    int dim = 0;
    for (const cJSON *token = list->child; token; token = token->next)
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

static cs_status read_indices(cs_split *split, const cJSON *list) {
    cs_axis axis = strcmp(list->string, cs_axis_name(CS_PP)) == 0 ? CS_PP : CS_EP;
    if (strcmp(list->string, cs_axis_name(axis)) != 0)
        return cs_fail(CS_INVALID, "\"on\" has \"%s\", which is neither pp nor ep", list->string);
    int count = cJSON_IsArray(list) ? cJSON_GetArraySize(list) : 0;
    int64_t first, last;
    if (count < 1 || count > 2 || !cs_json_count(list->child, &first) ||
        !cs_json_count(cJSON_GetArrayItem(list, count - 1), &last) || last < first ||
        last >= CS_MAX_RANKS)
        return cs_fail(CS_INVALID, "\"on\" needs one or two indices of %s, as in [1] or [0, 3]",
                       list->string);
    if (cs_split_placement(split, axis))
        return cs_fail(CS_INVALID, "\"on\" names %s, which also splits it", list->string);
    cs_split_confine(split, axis, (int)first, (int)last);
    return CS_OK;
}

static cs_status read_on(cs_split *split, const cJSON *on) {
    if (!cJSON_IsObject(on))
        return cs_fail(CS_INVALID, "\"on\" is an object, as in {\"pp\": [1], \"ep\": [0]}");
    for (const cJSON *list = on->child; list; list = list->next)
        CS_TRY(read_indices(split, list));
    return CS_OK;
}

static cs_status read_long_form(cs_split *split, const cJSON *object, const cs_shape *shape) {
    const cJSON *sections = cs_json_get(object, "sections");
    const cJSON *head_size = cs_json_get(object, "head_size");
    const cJSON *repeat = cs_json_get(object, "repeat");
    const cJSON *on = cs_json_get(object, "on");
    for (const cJSON *member = object->child; member; member = member->next)
        if (member != sections && member != head_size && member != repeat && member != on &&
            strcmp(member->string, "split") != 0)
            return cs_fail(CS_INVALID,
                           "\"%s\" is not one of split, on, sections, head_size, repeat",
                           member->string);

    CS_TRY(read_tokens(split, cs_json_get(object, "split"), shape));
    if (on)
        CS_TRY(read_on(split, on));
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

/* ---- Writing ---- */

static void write_tokens(cs_json_writer *json, const char *key, const cs_split *split, int ndim) {
    cs_json_begin_array(json, key);
    for (int d = 0; d < ndim; d++)
        cs_json_put_string(json, NULL, cs_split_token(split, d));
    cs_json_end_array(json);
}

static void write_on(cs_json_writer *json, const cs_split *split) {
    cs_json_begin_object(json, "on");
    for (int p = 0; p < split->count; p++) {
        cs_axis_placement on = split->placements[p];
        if (on.dim == CS_NO_DIM)
            cs_json_put_counts(json, cs_axis_name(on.axis), (int64_t[]){on.first, on.last},
                               on.first == on.last ? 1 : 2);
    }
    cs_json_end_object(json);
}

static void write_long_form(cs_json_writer *json, const char *key, const cs_split *split, int ndim,
                            bool has_on) {
    cs_json_begin_object(json, key);
    write_tokens(json, "split", split, ndim);
    if (has_on)
        write_on(json, split);
    if (split->section_count > 0)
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

void cs_split_to_json(cs_json_writer *json, const char *key, const cs_split *split, int ndim) {
    bool is_confined = split->count > 0 && split->placements[0].dim == CS_NO_DIM;
    if (is_confined || split->section_count > 0)
        write_long_form(json, key, split, ndim, is_confined);
    else
        write_tokens(json, key, split, ndim);
}

void cs_split_to_json_with_on(cs_json_writer *json, const char *key, const cs_split *split,
                              int ndim) {
    write_long_form(json, key, split, ndim, true);
}
