/* A range of a box is a few whole boxes, and each of those is a block: some axes, each with one
 * step in the array and another in the slab. A block with long runs, which are contiguous on both
 * sides, is read run by run straight into place.
 *
 * Any other block, such as a transposed one, goes through a window. The axes with the shortest
 * steps in the array make up a row, which one read covers, small gaps included. The block is halved
 * until all its rows fit in the window, and is then rearranged from there. */
#include "stream/gather.h"

#include "base/memory.h"

#include <assert.h>
#include <string.h>

#define STRIP 256 /* columns that are transposed together, while their lines are in the cache */

/* Steps count elements. */
typedef struct {
    int64_t size, in_array, in_slab, in_window;
} axis;

typedef struct {
    const cs_array *array;
    cs_dtype dtype;
    int64_t width;      /* of an element, in bytes; 0 if it is less than one */
    cs_scratch scratch; /* for the array's reads */
    char *window;
    int64_t capacity; /* of the window, in elements */
    int count;
    axis axes[CS_MAX_DIMS + 1];   /* in the slab's order; the last has a step of 1 there */
    int by_step[CS_MAX_DIMS + 1]; /* their indices, from the shortest step in the array */
} block;

static cs_status read_runs(const block *self, char *to, int64_t first, int level) {
    axis along = self->axes[level];
    if (level + 1 == self->count)
        return self->array->read(self->array->user, to,
                                 cs_one_row((cs_range){first, first + along.size}), self->scratch);
    for (int64_t i = 0; i < along.size; i++)
        CS_TRY(read_runs(self, to + cs_dtype_bytes(self->dtype, i * along.in_slab),
                         first + i * along.in_array, level + 1));
    return CS_OK;
}

/* Reads one row for each index of the axes from `inner` up to, but without, `level`. */
static cs_status fill_window(const block *self, char *to, cs_range row, int inner, int level) {
    if (level == inner)
        return self->array->read(self->array->user, to, cs_one_row(row), self->scratch);
    axis outer = self->axes[self->by_step[level - 1]];
    if (level == inner + 1)
        return self->array->read(self->array->user, to,
                                 (cs_rows){row, outer.size, outer.in_array, outer.in_window},
                                 self->scratch);
    for (int64_t i = 0; i < outer.size; i++)
        CS_TRY(fill_window(self, to + i * outer.in_window * self->width,
                           cs_range_shift(row, i * outer.in_array), inner, level - 1));
    return CS_OK;
}

/* Transposes a square whose rows are one 16-byte vector each. Interleaving the two halves of an
 * array rotates the bits of each index by one, so as many rounds as a row's index has bits swap the
 * row with the column. Compilers make one instruction of each vector of a round. */
#define TRANSPOSE_SQUARE(type, to, to_pitch, from, from_pitch)                                     \
    do {                                                                                           \
        enum { SIDE = 16 / sizeof(type), HALF = SIDE * SIDE / 2 };                                 \
        type square[2 * HALF], mixed[2 * HALF];                                                    \
        for (int64_t r = 0; r < SIDE; r++)                                                         \
            memcpy(square + r * SIDE, (from) + r * (from_pitch), 16);                              \
        for (int round = 1; round < SIDE; round *= 2) {                                            \
            for (int64_t k = 0; k < HALF; k++) {                                                   \
                mixed[2 * k] = square[k];                                                          \
                mixed[2 * k + 1] = square[HALF + k];                                               \
            }                                                                                      \
            memcpy(square, mixed, sizeof square);                                                  \
        }                                                                                          \
        for (int64_t r = 0; r < SIDE; r++)                                                         \
            memcpy((to) + r * (to_pitch), square + r * SIDE, 16);                                  \
    } while (0)

/* Copies the two innermost axes. It is inlined for each width, so that a copy is one instruction.
 */
static inline __attribute__((always_inline)) void copy_plane(char *to, const char *from, axis down,
                                                             axis across, int64_t width) {
    int64_t side = 16 / width, to_pitch = down.in_slab * width, pitch = across.in_window * width;
    int64_t rows = down.in_window == 1 ? down.size / side * side : 0;
    int64_t columns = across.size / side * side;
    for (int64_t at = 0; at < rows * CS_CEIL_DIV(columns, STRIP); at += side) {
        int64_t i = at % rows, strip = at / rows * STRIP;
        for (int64_t j = strip; j < CS_MIN(columns, strip + STRIP); j += side) {
            char *target = to + i * to_pitch + j * width;
            const char *source = from + i * width + j * pitch;
            switch (width) {
            case 1: TRANSPOSE_SQUARE(uint8_t, target, to_pitch, source, pitch); break;
            case 2: TRANSPOSE_SQUARE(uint16_t, target, to_pitch, source, pitch); break;
            case 4: TRANSPOSE_SQUARE(uint32_t, target, to_pitch, source, pitch); break;
            default: TRANSPOSE_SQUARE(uint64_t, target, to_pitch, source, pitch);
            }
        }
    }
    for (int64_t i = 0; i < down.size; i++) /* what the squares have left */
        for (int64_t j = i < rows ? columns : 0; j < across.size; j++)
            memcpy(to + i * to_pitch + j * width, from + i * down.in_window * width + j * pitch,
                   (size_t)width);
}

static void empty_window(const block *self, char *to, const char *from, int level) {
    axis along = self->axes[level], last = self->axes[self->count - 1];
    axis down = level + 1 == self->count ? (axis){.size = 1} : along;
    if (level + (last.in_window == 1 ? 1 : 2) < self->count)
        for (int64_t i = 0; i < along.size; i++)
            empty_window(self, to + i * along.in_slab * self->width,
                         from + i * along.in_window * self->width, level + 1);
    else if (last.in_window == 1)
        memcpy(to, from, (size_t)(last.size * self->width));
    else if (self->width == 1)
        copy_plane(to, from, down, last, 1);
    else if (self->width == 2)
        copy_plane(to, from, down, last, 2);
    else if (self->width == 4)
        copy_plane(to, from, down, last, 4);
    else
        copy_plane(to, from, down, last, 8);
}

static cs_status read_through_window(block self, char *to, int64_t first) {
    int inner = 0;
    int64_t row = 1, total = 1;
    axis *widest = NULL;
    for (int level = 0; level < self.count; level++) {
        axis *along = &self.axes[self.by_step[level]];
        if (along->size > 1 && along->in_array > 0)
            widest = along;
        if (inner == level &&
            (along->size == 1 || along->in_array - row <= self.array->max_gap / self.width)) {
            along->in_window = along->in_array;
            total = row += (along->size - 1) * along->in_array;
            inner++;
        } else {
            along->in_window = total;
            total = CS_MIN(total, self.capacity + 1) * along->size;
        }
    }
    if (total <= self.capacity) {
        CS_TRY(fill_window(&self, self.window, (cs_range){first, first + row}, inner, self.count));
        empty_window(&self, to, self.window, 0);
        return CS_OK;
    }
    assert(widest);
    int64_t size = widest->size, half = size / 2;
    widest->size = half;
    CS_TRY(read_through_window(self, to, first));
    widest->size = size - half;
    return read_through_window(self, to + half * widest->in_slab * self.width,
                               first + half * widest->in_array);
}

/* Adds an axis inside the others, or joins it to the last if that only continues it. */
static void add_axis(block *self, axis inner) {
    axis *last = &self->axes[CS_MAX(self->count, 1) - 1];
    if (self->count > 0 && last->in_array == inner.size * inner.in_array &&
        last->in_slab == inner.size * inner.in_slab)
        *last = (axis){last->size * inner.size, inner.in_array, .in_slab = inner.in_slab};
    else
        self->axes[self->count++] = inner;
}

static cs_status read_block(block self, char *to, int64_t first) {
    /* An axis of one element makes the last one a run. A window needs that only for the slab. */
    axis *last = &self.axes[CS_MAX(self.count, 1) - 1];
    bool has_runs = self.count > 0 && last->in_slab == 1 && last->in_array == 1;
    int64_t run = has_runs ? last->size : 1;
    bool goes_by_runs =
        self.count == has_runs || self.width == 0 || run * self.width >= self.array->max_gap;
    if (goes_by_runs ? !has_runs : last->in_slab != 1)
        self.axes[self.count++] = (axis){1, 1, .in_slab = 1};
    if (goes_by_runs)
        return read_runs(&self, to, first, 0);

    for (int d = 0; d < self.count; d++) {
        int at = d;
        for (; at > 0 && self.axes[self.by_step[at - 1]].in_array > self.axes[d].in_array; at--)
            self.by_step[at] = self.by_step[at - 1];
        self.by_step[at] = d;
    }
    size_t size = self.scratch.size / 2 / (size_t)self.width * (size_t)self.width;
    assert(size > 0); /* the block has two elements at least, and the scratch has room for it */
    self.window = self.scratch.memory;
    self.capacity = (int64_t)size / self.width;
    self.scratch = (cs_scratch){self.window + size, self.scratch.size - size};
    return read_through_window(self, to, first);
}

cs_status cs_gather(const cs_slab *slab, const cs_piece *piece, cs_range part,
                    const cs_array *array, cs_scratch scratch) {
    cs_shape own = cs_box_shape(&piece->box, piece->shape->ndim);
    int64_t in_slab[CS_MAX_DIMS], row_major[CS_MAX_DIMS];
    cs_shape_strides(in_slab, piece->shape);
    cs_shape_strides(row_major, &own);
    const int64_t *in_array = piece->strides ? piece->strides : row_major;
    while (part.begin < part.end) {
        cs_box box = cs_leading_box(&own, part);
        block self = {array, slab->dtype, cs_dtype_bits(slab->dtype) / 8, .scratch = scratch};
        int64_t at = -slab->range.begin, first = piece->first;
        for (int d = 0; d < own.ndim; d++) {
            at += (piece->box.offset[d] + box.offset[d]) * in_slab[d];
            first += box.offset[d] * in_array[d];
            if (box.size[d] > 1)
                add_axis(&self, (axis){box.size[d], in_array[d], .in_slab = in_slab[d]});
        }
        CS_TRY(read_block(self, (char *)slab->data + cs_dtype_bytes(slab->dtype, at), first));
        part.begin += cs_box_count(&box, own.ndim);
    }
    return CS_OK;
}
