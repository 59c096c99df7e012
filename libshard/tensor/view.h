/* Views: tensors that are made of boxes of other tensors, and copy nothing until they are read.
 *
 * A link equates a box of a new tensor with a box of an old one. Either may be a box of any
 * reshaping of its tensor, and their dimensions may be in different orders. That is enough to
 *
 *     rename      link the whole to the whole
 *     transpose   likewise, with the dimensions in another order
 *     join        link each part to its rows of the whole; to split or trim, swap the sides
 *     stack       join the parts, each reshaped to [1, ...]
 *     interleave  see [heads, size, columns] as [heads, size / 2, 2, columns], and transpose
 *
 * and a view is inverted by swapping the sides of its links. Every role goes the same way. For
 * instance, to make k of the columns from `q_size` on of a fused and transposed weight:
 *
 *     cs_link link = {cs_region_of(k, &k_shape), cs_region_of(fused, &fused_shape), {1, 0}};
 *     link.from.box.offset[1] = q_size;
 *     link.from.box.size[1] = k_shape.dims[0]; */
#ifndef CS_TENSOR_VIEW_H
#define CS_TENSOR_VIEW_H

#include "tensor/store.h"

typedef struct {
    size_t tensor;
    cs_shape shape; /* any that has as many elements as the tensor */
    cs_box box;
} cs_region;

typedef struct {
    cs_region to, from;
    int order[CS_MAX_DIMS]; /* dimension d of `to` is dimension order[d] of `from` */
} cs_link;

/* All of a tensor, seen as `shape`. */
cs_region cs_region_of(size_t tensor, const cs_shape *shape);
/* A link that keeps the order of the dimensions. */
cs_link cs_link_of(cs_region to, cs_region from);

typedef struct cs_view cs_view;

/* Wraps `*store`, whose catalog is `catalog`, and puts the view in its place, even if this fails.
 * The old tensors move to cs_view_source, and `catalog` is left to get the new ones. */
cs_status cs_view_begin(cs_view **view, cs_store **store, cs_catalog *catalog);
const cs_catalog *cs_view_source(const cs_view *view);
/* Adds a tensor, and gives the number by which links know it. Its dtypes are its sources'. */
cs_status cs_view_add(size_t *tensor, cs_view *view, const char *name, const cs_shape *shape);
cs_status cs_view_link(cs_view *view, const cs_link *link);
/* Says that an old tensor, or what the links leave of it, is not needed. */
void cs_view_drop(cs_view *view, size_t tensor);
/* Fails unless the links cover each new tensor exactly once, and all of each old one that is not
 * dropped. Its messages name the tensor, and the caller adds the file. */
cs_status cs_view_end(cs_view *view);

/* Begins and ends the view that undoes `view`, over tensors of the names and shapes that `view`
 * has. It fails if `view` leaves out any element, or repeats one. */
cs_status cs_view_invert(const cs_view *view, cs_store **store, cs_catalog *catalog);

#endif
