/* A mesh is a row-major array of ranks, whose dimensions are called axes. */
#ifndef CS_LAYOUT_MESH_H
#define CS_LAYOUT_MESH_H

#include "base/text.h"

/* Outermost first: neighbouring ranks differ along tp. */
typedef enum { CS_PP, CS_DP, CS_EP, CS_TP, CS_AXIS_COUNT } cs_axis;

#define CS_FOR_EACH_AXIS(axis) for (cs_axis axis = 0; (axis) < CS_AXIS_COUNT; (axis)++)

/* A rank's index along each axis. */
typedef struct {
    int index[CS_AXIS_COUNT];
} cs_coordinate;

static inline int cs_axis_size(cs_mesh mesh, cs_axis axis) {
    const int sizes[] = {
        [CS_PP] = mesh.pp, [CS_DP] = mesh.dp, [CS_EP] = mesh.ep, [CS_TP] = mesh.tp};
    return sizes[axis] == 0 ? 1 : sizes[axis];
}

static inline cs_coordinate cs_mesh_coordinate(cs_mesh mesh, int rank) {
    cs_coordinate at = {0};
    for (int axis = CS_AXIS_COUNT - 1; axis >= 0; axis--) {
        int size = cs_axis_size(mesh, (cs_axis)axis);
        if (size > 1) {
            at.index[axis] = rank % size;
            rank /= size;
        }
    }
    return at;
}

static inline int cs_mesh_rank(cs_mesh mesh, cs_coordinate at) {
    int rank = 0;
    CS_FOR_EACH_AXIS (axis)
        rank = rank * cs_axis_size(mesh, axis) + at.index[axis];
    return rank;
}

static inline bool cs_ranks_contain(cs_ranks ranks, int rank) {
    return rank >= ranks.first && rank - ranks.first < ranks.count;
}

/* Spells out a count of 0. */
static inline cs_ranks cs_mesh_resolve_ranks(cs_mesh mesh, cs_ranks ranks) {
    return ranks.count > 0 ? ranks : (cs_ranks){0, cs_mesh_size(mesh)};
}

const char *cs_axis_name(cs_axis axis);
bool cs_mesh_equal(cs_mesh a, cs_mesh b);
bool cs_mesh_has_pp_or_ep(cs_mesh mesh);

/* These three check the number of ranks. */
cs_status cs_mesh_from_sizes(cs_mesh *mesh, const int64_t sizes[CS_AXIS_COUNT]);
cs_status cs_mesh_make(cs_mesh *mesh, int64_t dp, int64_t tp);
cs_status cs_mesh_check(cs_mesh mesh);
/* Refuses, by name, an axis that the trainer does not run on. */
cs_status cs_mesh_check_axes(cs_mesh mesh);
cs_status cs_mesh_check_ranks(cs_mesh mesh, cs_ranks ranks);

#endif
