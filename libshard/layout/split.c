#include "layout/split.h"

#include "base/memory.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>

static const struct {
    const char *text;
    size_t count;
    cs_axis axes[CS_AXIS_COUNT]; /* outermost first */
} tokens[] = {
    {"R", 0, {0}},
    {"S0", 1, {CS_DP}},
    {"S1", 1, {CS_TP}},
    {"S01", 2, {CS_DP, CS_TP}},
    {"S10", 2, {CS_TP, CS_DP}},
};

/* NULL if the tensor is repeated along the axis. */
static const cs_axis_placement *placement_on(const cs_split *split, cs_axis axis) {
    for (int p = 0; p < split->count; p++)
        if (split->placements[p].axis == axis)
            return &split->placements[p];
    return NULL;
}

/* Lists the axes that split `dim`, outermost first, and returns their number. */
static size_t axes_of(cs_axis *axes, const cs_split *split, int dim) {
    size_t count = 0;
    for (int p = 0; p < split->count; p++)
        if (split->placements[p].dim == dim)
            axes[count++] = split->placements[p].axis;
    return count;
}

/* Keeps the list in the one order that lets equal splits be compared as bytes. */
static void insert(cs_split *split, cs_axis_placement added) {
    assert(!placement_on(split, added.axis));
    cs_axis_placement *place = &split->placements[split->count++];
    for (; place > split->placements; place--) {
        bool both_confined = added.dim == CS_NO_DIM && place[-1].dim == CS_NO_DIM;
        if (both_confined ? place[-1].axis < added.axis : place[-1].dim <= added.dim)
            break;
        *place = place[-1];
    }
    *place = added;
}

void cs_split_add(cs_split *split, cs_axis axis, int dim) {
    assert(dim >= 0 && dim < CS_MAX_DIMS);
    insert(split, (cs_axis_placement){(uint8_t)axis, (int8_t)dim, 0});
}

void cs_split_confine(cs_split *split, cs_axis axis, int index) {
    assert(index >= 0 && index < CS_MAX_RANKS);
    insert(split, (cs_axis_placement){(uint8_t)axis, CS_NO_DIM, (uint16_t)index});
}

cs_split cs_split_storage(const cs_shape *shape) {
    cs_split split = {0};
    if (shape->ndim > 0) {
        cs_split_add(&split, CS_DP, 0);
        cs_split_add(&split, CS_TP, 0);
    }
    return split;
}

int cs_split_dim(const cs_split *split, cs_axis axis) {
    const cs_axis_placement *placement = placement_on(split, axis);
    return placement ? placement->dim : CS_NO_DIM;
}

bool cs_split_equal(const cs_split *a, const cs_split *b) {
    bool equal = memcmp(a->placements, b->placements, sizeof a->placements) == 0 &&
                 a->count == b->count && a->section_count == b->section_count &&
                 a->head_size == b->head_size &&
                 (a->section_count == 0 || a->section_axis == b->section_axis);
    for (int s = 0; equal && s < a->section_count; s++)
        equal = a->sections[s] == b->sections[s] && a->repeat[s] == b->repeat[s];
    return equal;
}

const char *cs_split_token(const cs_split *split, int dim) {
    cs_axis axes[CS_AXIS_COUNT];
    size_t count = axes_of(axes, split, dim), t = 0;
    while (tokens[t].count != count || memcmp(tokens[t].axes, axes, count * sizeof *axes) != 0) {
        t++;
        assert(t < CS_LENGTH(tokens));
    }
    return tokens[t].text;
}

cs_status cs_split_add_token(cs_split *split, const char *token, int dim) {
    size_t t = 0;
    while (strcmp(token, tokens[t].text) != 0)
        if (++t == CS_LENGTH(tokens))
            return cs_fail(CS_INVALID, "\"%s\" is not one of R, S0, S1, S01, S10", token);
    for (size_t a = 0; a < tokens[t].count; a++) {
        if (placement_on(split, tokens[t].axes[a]))
            return cs_fail(CS_INVALID, "a mesh axis can divide only one dimension");
        cs_split_add(split, tokens[t].axes[a], dim);
    }
    return CS_OK;
}

cs_status cs_split_check_shape(const cs_split *split, const cs_shape *shape) {
    if (split->section_count == 0)
        return CS_OK;
    int dim = cs_split_dim(split, split->section_axis);
    cs_axis axes[CS_AXIS_COUNT];
    if (dim == CS_NO_DIM || axes_of(axes, split, dim) == 0 || axes[0] != split->section_axis)
        return cs_fail(CS_INVALID, "sections and heads need a dimension marked S1 or S10");
    int64_t total = 0;
    for (int s = 0; s < split->section_count; s++) {
        if (split->sections[s] < 1)
            return cs_fail(CS_INVALID, "a section is empty");
        if (split->head_size > 0 && split->sections[s] % split->head_size != 0)
            return cs_fail(CS_INVALID, "%" PRId64 " is not a whole number of heads of %" PRId64,
                           split->sections[s], split->head_size);
        if (split->repeat[s] && split->head_size == 0)
            return cs_fail(CS_INVALID, "only heads can be repeated; give head_size");
        total += split->sections[s];
    }
    if (total != shape->dims[dim])
        return cs_fail(CS_INVALID, "its sections add up to %" PRId64 ", but its shape is %s", total,
                       cs_shape_label(shape).text);
    return CS_OK;
}

int cs_section_repeats(const cs_split *split, int section, int size) {
    if (!split->repeat[section])
        return 1;
    int64_t heads = split->sections[section] / split->head_size;
    return heads < size && size % heads == 0 ? (int)(size / heads) : 1;
}

cs_status cs_split_check_heads(const cs_split *split, cs_mesh mesh) {
    int size = cs_axis_size(mesh, split->section_axis);
    for (int s = 0; split->head_size > 0 && s < split->section_count; s++) {
        int64_t heads = split->sections[s] / split->head_size;
        if (heads * cs_section_repeats(split, s, size) % size != 0)
            return cs_fail(CS_INVALID, "its %" PRId64 " %s cannot be split over %s=%d", heads,
                           split->repeat[s] ? "KV heads" : "heads",
                           cs_axis_name(split->section_axis), size);
    }
    return CS_OK;
}

int cs_split_repeats(const cs_split *split, cs_mesh mesh) {
    int most = 1, size = cs_axis_size(mesh, split->section_axis);
    for (int s = 0; s < split->section_count; s++)
        most = CS_MAX(most, cs_section_repeats(split, s, size));
    return most;
}

int cs_split_max_boxes(const cs_split *split, cs_mesh mesh) {
    bool is_divided = split->section_count > 0 && cs_axis_size(mesh, split->section_axis) > 1;
    return is_divided ? split->section_count : 1;
}

/* ---- As JSON ---- */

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
