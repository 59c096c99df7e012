#include "layout/box.h"

#include "base/dtype.h"
#include "base/memory.h"

#include <assert.h>
#include <string.h>

cs_range cs_range_hull(cs_range a, cs_range b) {
    if (a.begin == a.end || b.begin == b.end)
        return a.begin == a.end ? b : a;
    return (cs_range){CS_MIN(a.begin, b.begin), CS_MAX(a.end, b.end)};
}

int64_t cs_shape_count(const cs_shape *shape) {
    int64_t count = 1;
    for (int d = 0; d < shape->ndim; d++)
        count *= shape->dims[d];
    return count;
}

bool cs_shape_equal(const cs_shape *a, const cs_shape *b) {
    return a->ndim == b->ndim && memcmp(a->dims, b->dims, (size_t)a->ndim * sizeof *a->dims) == 0;
}

void cs_shape_strides(int64_t strides[CS_MAX_DIMS], const cs_shape *shape) {
    int64_t stride = 1;
    for (int d = shape->ndim; d-- > 0; stride *= shape->dims[d])
        strides[d] = stride;
}

cs_box cs_box_whole(const cs_shape *shape) {
    cs_box box = {0};
    memcpy(box.size, shape->dims, sizeof box.size);
    return box;
}

cs_shape cs_box_shape(const cs_box *box, int ndim) {
    cs_shape shape = {.ndim = ndim};
    memcpy(shape.dims, box->size, sizeof shape.dims);
    return shape;
}

int64_t cs_box_count(const cs_box *box, int ndim) {
    cs_shape shape = cs_box_shape(box, ndim);
    return cs_shape_count(&shape);
}

bool cs_box_fits(const cs_box *box, const cs_shape *shape) {
    for (int d = 0; d < shape->ndim; d++)
        if (box->offset[d] < 0 || box->size[d] < 0 ||
            box->size[d] > shape->dims[d] - box->offset[d])
            return false;
    return true;
}

bool cs_boxes_intersect(const cs_box *a, const cs_box *b, int ndim) {
    for (int d = 0; d < ndim; d++)
        if (a->offset[d] >= b->offset[d] + b->size[d] || b->offset[d] >= a->offset[d] + a->size[d])
            return false;
    return true;
}

bool cs_box_on_bytes(const cs_box *box, const cs_shape *shape, cs_dtype dtype) {
    cs_runs runs = cs_runs_of(box, shape, (cs_range){0, cs_box_count(box, shape->ndim)}, 0);
    for (int d = 0; d < runs.outer; d++)
        if (runs.size[d] > 1 && !cs_dtype_fills_bytes(dtype, runs.stride[d]))
            return false;
    return cs_dtype_fills_bytes(dtype, runs.start) && cs_dtype_fills_bytes(dtype, runs.length);
}

static int64_t count_before(const cs_box *box, const cs_shape *shape, int64_t position) {
    int64_t array_step = cs_shape_count(shape), box_step = cs_box_count(box, shape->ndim);
    if (position >= array_step || box_step == 0)
        return box_step;
    int64_t count = 0;
    for (int d = 0; d < shape->ndim; d++) {
        array_step /= shape->dims[d];
        box_step /= box->size[d];
        int64_t index = position / array_step - box->offset[d];
        if (index < 0)
            return count;
        if (index >= box->size[d])
            return count + box->size[d] * box_step;
        count += index * box_step;
        position %= array_step;
    }
    return count;
}

cs_range cs_box_overlap(const cs_box *box, const cs_shape *shape, cs_range range) {
    return (cs_range){count_before(box, shape, range.begin), count_before(box, shape, range.end)};
}

cs_range cs_box_span(const cs_box *box, const cs_shape *shape) {
    int64_t first = 0, last = 0;
    for (int d = 0; d < shape->ndim; d++) {
        first = first * shape->dims[d] + box->offset[d];
        last = last * shape->dims[d] + box->offset[d] + box->size[d] - 1;
    }
    return (cs_range){first, last + 1};
}

cs_box cs_leading_box(const cs_shape *shape, cs_range range) {
    cs_box box = {0};
    int64_t stride = 1;
    bool is_full = true; /* the box has all of each dimension so far */
    for (int d = shape->ndim; d-- > 0; stride *= shape->dims[d]) {
        box.offset[d] = range.begin / stride % shape->dims[d];
        int64_t room = CS_MIN(shape->dims[d] - box.offset[d], cs_range_length(range) / stride);
        box.size[d] = is_full ? room : 1;
        is_full &= box.size[d] == shape->dims[d];
    }
    return box;
}

cs_runs cs_runs_of(const cs_box *box, const cs_shape *shape, cs_range part, int64_t origin) {
    cs_runs runs = {.outer = shape->ndim, .length = 1, .left = cs_range_length(part)};
    if (runs.left == 0)
        return cs_runs_packed(0);
    /* A run takes in the trailing dimensions that the box fills, and one more. */
    for (bool filled = true; filled && runs.outer > 0;) {
        int d = --runs.outer;
        runs.length *= box->size[d];
        filled = box->size[d] == shape->dims[d];
    }
    runs.used = part.begin % runs.length;
    runs.start = -origin;
    int64_t number = part.begin / runs.length, stride = 1;
    for (int d = shape->ndim - 1; d >= 0; d--) {
        if (d < runs.outer) {
            runs.size[d] = box->size[d];
            runs.stride[d] = stride;
            runs.index[d] = number % box->size[d];
            number /= box->size[d];
        }
        runs.start += (box->offset[d] + runs.index[d]) * stride;
        stride *= shape->dims[d];
    }
    return runs;
}

cs_runs cs_runs_packed(int64_t count) {
    return (cs_runs){.length = count, .left = count};
}

cs_range cs_runs_peek(const cs_runs *runs) {
    int64_t begin = runs->start + runs->used;
    return (cs_range){begin, begin + CS_MIN(runs->left, runs->length - runs->used)};
}

void cs_runs_advance(cs_runs *runs, int64_t count) {
    runs->left -= count;
    runs->used += count;
    if (runs->used < runs->length)
        return;
    runs->used = 0;
    for (int d = runs->outer - 1; d >= 0; d--) {
        runs->start += runs->stride[d];
        if (++runs->index[d] < runs->size[d])
            return;
        runs->start -= runs->size[d] * runs->stride[d];
        runs->index[d] = 0;
    }
}

bool cs_runs_contiguous(const cs_runs *runs) {
    return cs_range_length(cs_runs_peek(runs)) == runs->left;
}

void cs_runs_copy(void *to, cs_runs to_runs, const void *from, cs_runs from_runs, cs_dtype dtype) {
    assert(to_runs.left == from_runs.left);
    size_t bits = (size_t)cs_dtype_bits(dtype);
    while (from_runs.left > 0) {
        cs_range target = cs_runs_peek(&to_runs), source = cs_runs_peek(&from_runs);
        int64_t count = CS_MIN(cs_range_length(target), cs_range_length(source));
        memcpy((char *)to + (size_t)target.begin * bits / 8,
               (const char *)from + (size_t)source.begin * bits / 8, (size_t)count * bits / 8);
        cs_runs_advance(&to_runs, count);
        cs_runs_advance(&from_runs, count);
    }
}
