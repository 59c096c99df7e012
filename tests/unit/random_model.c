#include "random_model.h"

#include "support.h"

cs_shape random_shape(uint64_t *state, int64_t longest) {
    cs_shape shape = {.ndim = (int)random_below(state, 5)};
    for (int d = 0; d < shape.ndim; d++)
        shape.dims[d] = random_below(state, 30) == 0 ? 0 : 1 + random_below(state, longest);
    return shape;
}

cs_box random_box(uint64_t *state, const cs_shape *shape) {
    cs_box box = cs_box_whole(shape);
    for (int d = 0; d < shape->ndim; d++) {
        if (shape->dims[d] == 0 || random_below(state, 2) == 0)
            continue;
        box.offset[d] = random_below(state, shape->dims[d]);
        box.size[d] = 1 + random_below(state, shape->dims[d] - box.offset[d]);
    }
    return box;
}

cs_mesh random_mesh(uint64_t *state) {
    int dp = 1 + (int)random_below(state, 3);
    return (cs_mesh){.dp = dp, .tp = 1 + (int)random_below(state, 4)};
}

static void add_sections(uint64_t *state, cs_split *split, cs_shape *shape, int tp) {
    int dim = cs_split_dim(split, CS_TP);
    split->section_axis = CS_TP;
    split->section_count = (uint8_t)(1 + random_below(state, 3));
    split->head_size = random_below(state, 3);
    shape->dims[dim] = 0;
    for (int s = 0; s < split->section_count; s++) {
        split->repeat[s] = split->head_size > 0 && random_below(state, 2) == 0;
        int64_t heads = !split->repeat[s] ? tp : tp % 2 == 0 ? tp / 2 : 1;
        split->sections[s] =
            split->head_size > 0 ? heads * split->head_size : 1 + random_below(state, 7);
        shape->dims[dim] += split->sections[s];
    }
}

cs_split random_split(uint64_t *state, cs_shape *shape, int tp) {
    int dp_dim = (int)random_below(state, shape->ndim + 1) - 1;
    int tp_dim = (int)random_below(state, shape->ndim + 1) - 1;
    bool has_sections = tp_dim != CS_NO_DIM && random_below(state, 2) == 0;
    bool dp_outer =
        tp_dim != CS_NO_DIM && !has_sections && dp_dim == tp_dim && random_below(state, 2) == 0;
    cs_split split = {0};
    if (dp_outer)
        cs_split_add(&split, CS_DP, dp_dim);
    if (tp_dim != CS_NO_DIM)
        cs_split_add(&split, CS_TP, tp_dim);
    if (dp_dim != CS_NO_DIM && !dp_outer)
        cs_split_add(&split, CS_DP, dp_dim);
    if (has_sections)
        add_sections(state, &split, shape, tp);
    return split;
}

bool box_holds(const cs_box *box, const cs_shape *shape, int64_t position) {
    for (int d = shape->ndim - 1; d >= 0; d--) {
        int64_t index = position % shape->dims[d] - box->offset[d];
        if (index < 0 || index >= box->size[d])
            return false;
        position /= shape->dims[d];
    }
    return true;
}
