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
/* Likewise, but the view has a catalog of its own, and the old store and its ties stay as they are.
 */
cs_status cs_view_wrap(cs_view **view, cs_store **store);
const cs_catalog *cs_view_source(const cs_view *view);
/* Adds a tensor, and gives the number by which links know it. Its dtypes are its sources'. */
cs_status cs_view_add(size_t *tensor, cs_view *view, const char *name, const cs_shape *shape);
cs_status cs_view_link(cs_view *view, const cs_link *link);
/* Gives a new tensor a second name. */
cs_status cs_view_tie(cs_view *view, const char *alias, const char *name);
/* Says that an old tensor, or what the links leave of it, is not needed. */
void cs_view_drop(cs_view *view, size_t tensor);
/* Fails unless the links cover each new tensor exactly once, and all of each old one that is not
 * dropped. Its messages name the tensor, and the caller adds the file. */
cs_status cs_view_end(cs_view *view);

/* Begins and ends the view that undoes `view`, over tensors of the names and shapes that `view`
 * has. It fails if `view` leaves out any element, or repeats one. */
cs_status cs_view_invert(const cs_view *view, cs_store **store, cs_catalog *catalog);

/* For a tensor of a view, sets `*source` to the first that it is made of. False for any other. */
bool cs_view_find_source(cs_ref *source, cs_ref tensor);

/* ---- The usual links (view_moves.c). All but the last add the new tensor too. ---- */

/* Where a part lies in a whole: from `row` on, and at `index` if the whole has one more dimension,
 * and so is a stack. A transposed whole has the part's rows as its columns. */
typedef struct {
    int64_t index, row;
    bool is_transposed;
} cs_part_place;

cs_status cs_view_keep(cs_view *view, size_t old);
cs_status cs_view_rename(cs_view *view, size_t old, const char *name);
/* Swaps the last two dimensions. */
cs_status cs_view_transpose(cs_view *view, size_t old, const char *name);
/* Makes a tensor of the part of `old` that is at `place`. */
cs_status cs_view_split(cs_view *view, size_t old, const char *name, const cs_shape *shape,
                        cs_part_place place);
/* Puts `old` at its place in a new tensor, which joins or stacks several. */
cs_status cs_view_join(cs_view *view, cs_region whole, size_t old, cs_part_place place);

#endif
