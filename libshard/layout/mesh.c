#include "layout/mesh.h"

#include <ctype.h>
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

cs_status cs_mesh_check_axes(cs_mesh mesh) {
    CS_FOR_EACH_AXIS (axis)
        if (axis != CS_DP && axis != CS_TP && cs_axis_size(mesh, axis) != 1)
            return cs_fail(CS_INVALID,
                           "the mesh has %s=%d, but tensors are placed only along dp and tp; "
                           "leave that axis out",
                           cs_axis_name(axis), cs_axis_size(mesh, axis));
    return CS_OK;
}

cs_status cs_mesh_check(cs_mesh mesh) {
    CS_TRY(cs_mesh_check_axes(mesh));
    return cs_mesh_make(&mesh, mesh.dp, mesh.tp);
}

cs_status cs_mesh_make(cs_mesh *mesh, int64_t dp, int64_t tp) {
    if (dp < 1 || tp < 1 || dp > CS_MAX_RANKS / tp)
        return cs_fail(CS_INVALID, "a mesh has from 1 to %d ranks", CS_MAX_RANKS);
    *mesh = (cs_mesh){.dp = (int)dp, .tp = (int)tp};
    return CS_OK;
}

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

cs_status cs_mesh_parse(cs_mesh *mesh, bool *tp_named, const char *text) {
    const char *rest = text;
    int64_t dp = 1, tp = 1;
    *tp_named = false;
    if (take_size(&rest, "", &dp))
        take_size(&rest, "x", &tp);
    else if (take_size(&rest, "dp=", &dp))
        *tp_named = take_size(&rest, ",tp=", &tp);
    else if ((*tp_named = take_size(&rest, "tp=", &tp)))
        take_size(&rest, ",dp=", &dp);
    if (rest == text || *rest != '\0')
        return cs_fail(CS_INVALID, "\"%s\" is not a mesh; write 8, 2x4 or dp=2,tp=4", text);
    return cs_blame(cs_mesh_make(mesh, dp, tp), "mesh %s", text);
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
    return cs_label_printf("dp=%d,tp=%d", mesh.dp, mesh.tp);
}
