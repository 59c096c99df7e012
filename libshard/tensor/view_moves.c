/* The usual links of a view, by name. */
#include "tensor/view.h"

static const cs_shape *old_shape(const cs_view *view, size_t old) {
    return &cs_view_source(view)->tensors[old].shape;
}

/* Swaps the last two dimensions of the link's new side, which then lies across the old. */
static void turn(cs_link *link) {
    cs_region *side = &link->to;
    int last = side->shape.ndim - 1;
    cs_region was = *side;
    for (int d = last - 1; d <= last; d++) {
        int other = 2 * last - 1 - d;
        side->shape.dims[d] = was.shape.dims[other];
        side->box.size[d] = was.box.size[other];
        side->box.offset[d] = was.box.offset[other];
        link->order[d] = other;
    }
}

cs_status cs_view_rename(cs_view *view, size_t old, const char *name) {
    cs_region all = cs_region_of(old, old_shape(view, old));
    cs_link link = cs_link_of(all, all);
    CS_TRY(cs_view_add(&link.to.tensor, view, name, &all.shape));
    return cs_view_link(view, &link);
}

cs_status cs_view_keep(cs_view *view, size_t old) {
    return cs_view_rename(view, old, cs_view_source(view)->tensors[old].name);
}

cs_status cs_view_transpose(cs_view *view, size_t old, const char *name) {
    cs_region all = cs_region_of(old, old_shape(view, old));
    if (all.shape.ndim < 2)
        return cs_fail(CS_DAMAGED, "%s is not a matrix", cs_view_source(view)->tensors[old].name);
    cs_link link = cs_link_of(all, all);
    turn(&link);
    CS_TRY(cs_view_add(&link.to.tensor, view, name, &link.to.shape));
    return cs_view_link(view, &link);
}

/* From the part to its place in the whole. A part of a stack is seen as a stack of one. */
static cs_link link_into(cs_region whole, cs_region part, cs_part_place place) {
    int extra = whole.shape.ndim > part.shape.ndim;
    cs_shape shape = {part.shape.ndim + extra, {1}};
    for (int d = 0; d < part.shape.ndim; d++)
        shape.dims[d + extra] = part.shape.dims[d];
    cs_link link =
        cs_link_of(cs_region_of(whole.tensor, &shape), cs_region_of(part.tensor, &shape));
    link.to.box.offset[0] = place.index;
    link.to.box.offset[extra] = place.row;
    if (place.is_transposed)
        turn(&link);
    link.to.shape = whole.shape;
    return link;
}

cs_status cs_view_join(cs_view *view, cs_region whole, size_t old, cs_part_place place) {
    cs_link link = link_into(whole, cs_region_of(old, old_shape(view, old)), place);
    return cs_view_link(view, &link);
}

cs_status cs_view_split(cs_view *view, size_t old, const char *name, const cs_shape *shape,
                        cs_part_place place) {
    cs_region part = cs_region_of(0, shape);
    CS_TRY(cs_view_add(&part.tensor, view, name, shape));
    cs_link link = link_into(cs_region_of(old, old_shape(view, old)), part, place);
    cs_region whole = link.to;
    link.to = link.from; /* a swap of two dimensions is its own inverse, so the order stays */
    link.from = whole;
    return cs_view_link(view, &link);
}
