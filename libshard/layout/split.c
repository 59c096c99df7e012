#include "layout/split.h"

#include "base/memory.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>

const cs_axis_placement *cs_split_placement(const cs_split *split, cs_axis axis) {
    for (int p = 0; p < split->count; p++)
        if (split->placements[p].axis == axis)
            return &split->placements[p];
    return NULL;
}

/* Keeps the list in the one order that lets equal splits be compared as bytes. */
static void insert(cs_split *split, cs_axis_placement added, bool is_outermost) {
    assert(!cs_split_placement(split, added.axis) && added.dim < CS_MAX_DIMS);
    cs_axis_placement *place = &split->placements[split->count++];
    for (; place > split->placements; place--) {
        bool follows_peer = added.dim == CS_NO_DIM ? place[-1].axis < added.axis : !is_outermost;
        if (place[-1].dim == added.dim ? follows_peer : place[-1].dim < added.dim)
            break;
        *place = place[-1];
    }
    *place = added;
}

void cs_split_add(cs_split *split, cs_axis axis, int dim) {
    assert(dim >= 0);
    insert(split, (cs_axis_placement){.axis = (uint8_t)axis, .dim = (int8_t)dim}, false);
}

void cs_split_add_outermost(cs_split *split, cs_axis axis, int dim) {
    assert(dim >= 0);
    insert(split, (cs_axis_placement){.axis = (uint8_t)axis, .dim = (int8_t)dim}, true);
}

void cs_split_confine(cs_split *split, cs_axis axis, int first, int last) {
    assert(first >= 0 && first <= last && last < CS_MAX_RANKS);
    insert(split, (cs_axis_placement){(uint8_t)axis, CS_NO_DIM, (uint16_t)first, (uint16_t)last},
           false);
}

void cs_split_remove(cs_split *split, cs_axis axis) {
    cs_split rest = *split;
    if (split->section_axis == axis)
        rest = (cs_split){0};
    rest.count = 0;
    memset(rest.placements, 0, sizeof rest.placements);
    for (int p = 0; p < split->count; p++)
        if (split->placements[p].axis != axis)
            rest.placements[rest.count++] = split->placements[p];
    *split = rest;
}

cs_split cs_split_storage(const cs_shape *shape, cs_mesh mesh) {
    cs_split split = {0};
    if (shape->ndim > 0) {
        if (cs_axis_size(mesh, CS_PP) > 1)
            cs_split_add(&split, CS_PP, 0);
        cs_split_add(&split, CS_DP, 0);
        cs_split_add(&split, CS_TP, 0);
    }
    return split;
}

int cs_split_dim(const cs_split *split, cs_axis axis) {
    const cs_axis_placement *placement = cs_split_placement(split, axis);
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

cs_mesh cs_split_mesh(const cs_split *split, cs_mesh mesh) {
    if (mesh.ep > 1 && !cs_split_placement(split, CS_EP)) {
        mesh.dp *= mesh.ep;
        mesh.ep = 1;
    }
    return mesh;
}

cs_status cs_split_fit_mesh(cs_split *split, cs_mesh mesh) {
    CS_FOR_EACH_AXIS (axis) {
        const cs_axis_placement *on = cs_split_placement(split, axis);
        if (on && on->last >= cs_axis_size(mesh, axis))
            return cs_fail(CS_INVALID, "it is on index %d of %s, but the mesh has %s=%d", on->last,
                           cs_axis_name(axis), cs_axis_name(axis), cs_axis_size(mesh, axis));
        if (on && (axis == CS_PP || axis == CS_EP) && cs_axis_size(mesh, axis) == 1)
            cs_split_remove(split, axis);
    }
    return CS_OK;
}

cs_status cs_split_check_shape(const cs_split *split, const cs_shape *shape) {
    if (split->section_count == 0)
        return CS_OK;
    const cs_axis_placement *on = cs_split_placement(split, split->section_axis);
    if (!on || on->dim == CS_NO_DIM || (on > split->placements && on[-1].dim == on->dim))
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
    if (total != shape->dims[on->dim])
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

static int section_axis_size(const cs_split *split, cs_mesh mesh) {
    return cs_axis_size(cs_split_mesh(split, mesh), split->section_axis);
}

cs_status cs_split_check_heads(const cs_split *split, cs_mesh mesh) {
    int size = section_axis_size(split, mesh);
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
    int most = 1, size = section_axis_size(split, mesh);
    for (int s = 0; s < split->section_count; s++)
        most = CS_MAX(most, cs_section_repeats(split, s, size));
    return most;
}

int cs_split_max_boxes(const cs_split *split, cs_mesh mesh) {
    bool is_divided = split->section_count > 0 && section_axis_size(split, mesh) > 1;
    return is_divided ? split->section_count : 1;
}
