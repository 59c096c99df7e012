#include "layout/mesh.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>

const char *cs_axis_name(cs_axis axis) {
    static const char *const names[] = {
        [CS_PP] = "pp", [CS_DP] = "dp", [CS_EP] = "ep", [CS_TP] = "tp"};
    return names[axis];
}

bool cs_mesh_equal(cs_mesh a, cs_mesh b) {
    CS_FOR_EACH_AXIS (axis)
        if (cs_axis_size(a, axis) != cs_axis_size(b, axis))
            return false;
    return true;
}

bool cs_mesh_has_pp_or_ep(cs_mesh mesh) {
    return cs_axis_size(mesh, CS_PP) != 1 || cs_axis_size(mesh, CS_EP) != 1;
}

cs_status cs_mesh_check_axes(cs_mesh mesh) {
    CS_FOR_EACH_AXIS (axis)
        if (axis != CS_DP && axis != CS_TP && cs_axis_size(mesh, axis) != 1)
            return cs_fail(CS_INVALID,
                           "the mesh has %s=%d, but training runs only on dp and tp; leave that "
                           "axis out. Shards load from any mesh",
                           cs_axis_name(axis), cs_axis_size(mesh, axis));
    return CS_OK;
}

cs_status cs_mesh_from_sizes(cs_mesh *mesh, const int64_t sizes[CS_AXIS_COUNT]) {
    int64_t room = CS_MAX_RANKS;
    CS_FOR_EACH_AXIS (axis) {
        if (sizes[axis] < 1)
            return cs_fail(CS_INVALID,
                           "a mesh has from 1 to %d ranks, and so cannot have %s=%" PRId64,
                           CS_MAX_RANKS, cs_axis_name(axis), sizes[axis]);
        if (sizes[axis] > room)
            return cs_fail(CS_INVALID, "a mesh has from 1 to %d ranks", CS_MAX_RANKS);
        room /= sizes[axis];
    }
    *mesh = (cs_mesh){.pp = (int)sizes[CS_PP],
                      .dp = (int)sizes[CS_DP],
                      .ep = (int)sizes[CS_EP],
                      .tp = (int)sizes[CS_TP]};
    return CS_OK;
}

cs_status cs_mesh_make(cs_mesh *mesh, int64_t dp, int64_t tp) {
    return cs_mesh_from_sizes(mesh, (int64_t[]){1, dp, 1, tp});
}

cs_status cs_mesh_check(cs_mesh mesh) {
    int64_t sizes[] = {cs_axis_size(mesh, CS_PP), mesh.dp, cs_axis_size(mesh, CS_EP), mesh.tp};
    return cs_mesh_from_sizes(&mesh, sizes);
}

/* If the text starts with `prefix` and a number, moves past them. */
static bool take_size(const char **text, const char *prefix, int64_t *size) {
    const char *digits = *text;
    while (*prefix)
        if (tolower((unsigned char)*digits++) != *prefix++)
            return false;
    if (!isdigit((unsigned char)*digits))
        return false;
    char *end;
    *size = strtoll(digits, &end, 10);
    *text = end;
    return true;
}

/* Moves past the size of an axis that has not been named yet, if that comes next. */
static bool take_axis(const char **text, const char *separator, int64_t *sizes, bool *is_named) {
    CS_FOR_EACH_AXIS (axis) {
        cs_label prefix = cs_label_printf("%s%s=", separator, cs_axis_name(axis));
        if (!is_named[axis] && take_size(text, prefix.text, &sizes[axis])) {
            is_named[axis] = true;
            return true;
        }
    }
    return false;
}

cs_status cs_mesh_parse(cs_mesh *mesh, bool *tp_named, const char *text) {
    const char *rest = text;
    int64_t sizes[CS_AXIS_COUNT] = {1, 1, 1, 1};
    bool is_named[CS_AXIS_COUNT] = {0};
    if (take_size(&rest, "", &sizes[CS_DP]))
        take_size(&rest, "x", &sizes[CS_TP]);
    else
        for (const char *separator = ""; take_axis(&rest, separator, sizes, is_named);)
            separator = ",";
    *tp_named = is_named[CS_TP];
    if (rest == text || *rest != '\0')
        return cs_fail(CS_INVALID,
                       "\"%s\" is not a mesh; write 8, 2x4, dp=2,tp=4 or pp=2,dp=2,ep=4,tp=2",
                       text);
    return cs_blame(cs_mesh_from_sizes(mesh, sizes), "mesh %s", text);
}

cs_status cs_mesh_check_ranks(cs_mesh mesh, cs_ranks ranks) {
    if (ranks.first < 0 || ranks.count < 0 || ranks.count > cs_mesh_size(mesh) - ranks.first)
        return cs_fail(CS_INVALID, "{ranks}: the mesh %s has ranks 0-%d", cs_mesh_label(mesh).text,
                       cs_mesh_size(mesh) - 1);
    return CS_OK;
}

cs_status cs_mesh_check_job(cs_mesh mesh, int processes) {
    CS_TRY(cs_mesh_check(mesh));
    if (cs_mesh_size(mesh) == processes)
        return CS_OK;
    return cs_fail(
        CS_INVALID,
        "the mesh %s has %d ranks, but %d were started; start one for each, or one process alone",
        cs_mesh_label(mesh).text, cs_mesh_size(mesh), processes);
}

int cs_mesh_size(cs_mesh mesh) {
    int size = 1;
    CS_FOR_EACH_AXIS (axis)
        size *= cs_axis_size(mesh, axis);
    return size;
}

cs_label cs_mesh_label(cs_mesh mesh) {
    cs_label label = {""};
    CS_FOR_EACH_AXIS (axis)
        if (axis == CS_DP || axis == CS_TP || cs_axis_size(mesh, axis) != 1)
            label = cs_label_printf("%s%s%s=%d", label.text, *label.text ? "," : "",
                                    cs_axis_name(axis), cs_axis_size(mesh, axis));
    return label;
}
