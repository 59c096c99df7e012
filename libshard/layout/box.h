/* Boxes within row-major arrays.
 *
 * The engine rests on one fact: a box keeps the order of the array around it, so the elements that
 * it has within any flat range of the array are contiguous in the box's own storage. */
#ifndef CS_LAYOUT_BOX_H
#define CS_LAYOUT_BOX_H

#include "coloshard.h"

/* Elements begin .. end - 1 in row-major order. */
typedef struct {
    int64_t begin, end;
} cs_range;

static inline int64_t cs_range_length(cs_range range) {
    return range.end - range.begin;
}

static inline cs_range cs_range_shift(cs_range range, int64_t by) {
    return (cs_range){range.begin + by, range.end + by};
}

/* The shortest range that covers both. An empty range needs no covering. */
cs_range cs_range_hull(cs_range a, cs_range b);

bool cs_shape_equal(const cs_shape *a, const cs_shape *b);
/* How many elements apart the indices of each dimension are, in row-major order. */
void cs_shape_strides(int64_t strides[CS_MAX_DIMS], const cs_shape *shape);

cs_box cs_box_whole(const cs_shape *shape);
cs_shape cs_box_shape(const cs_box *box, int ndim);
int64_t cs_box_count(const cs_box *box, int ndim);
bool cs_box_fits(const cs_box *box, const cs_shape *shape);
bool cs_boxes_intersect(const cs_box *a, const cs_box *b, int ndim);
/* Whether the box never starts or stops inside a byte, which 4- and 6-bit values can. */
bool cs_box_on_bytes(const cs_box *box, const cs_shape *shape, cs_dtype dtype);

/* Which of the box's own elements lie in the array's flat `range`. */
cs_range cs_box_overlap(const cs_box *box, const cs_shape *shape, cs_range range);
/* The shortest flat range of the array that covers a box that is not empty. */
cs_range cs_box_span(const cs_box *box, const cs_shape *shape);
/* The largest box that a flat range of the array, which is not empty, starts with. */
cs_box cs_leading_box(const cs_shape *shape, cs_range range);

/* A walk over the contiguous stretches that some of a box's elements take up in its array. */
typedef struct {
    int outer; /* dimensions that step from one run to the next */
    int64_t size[CS_MAX_DIMS], stride[CS_MAX_DIMS], index[CS_MAX_DIMS];
    int64_t start, length, used; /* the current run */
    int64_t left;
} cs_runs;

/* Over the box's own elements `part`. Positions count from the array's element `origin`. */
cs_runs cs_runs_of(const cs_box *box, const cs_shape *shape, cs_range part, int64_t origin);
/* Over `count` elements side by side. */
cs_runs cs_runs_packed(int64_t count);
/* The next stretch; empty at the end. */
cs_range cs_runs_peek(const cs_runs *runs);
/* Moves on by at most the length of that stretch. */
void cs_runs_advance(cs_runs *runs, int64_t count);
bool cs_runs_contiguous(const cs_runs *runs);

/* Both walks have the same number of elements. */
void cs_runs_copy(void *to, cs_runs to_runs, const void *from, cs_runs from_runs, cs_dtype dtype);

#endif
