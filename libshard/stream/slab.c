#include "stream/slab.h"

#include "base/crc32c.h"

#include <assert.h>

size_t cs_slab_size(const cs_slab *slab) {
    return cs_dtype_bytes(slab->dtype, cs_range_length(slab->range));
}

uint32_t cs_slab_remainder(const cs_slab *slab) {
    int64_t after = cs_shape_count(slab->shape) - slab->range.end;
    return cs_crc_part(slab->data, cs_slab_size(slab), cs_dtype_bytes(slab->dtype, after));
}

bool cs_slab_slice(cs_slice *slice, const cs_slab *slab, const cs_box *box) {
    slice->part = cs_box_overlap(box, slab->shape, slab->range);
    if (cs_range_length(slice->part) == 0)
        return false;
    slice->offset = cs_dtype_bytes(slab->dtype, slice->part.begin);
    slice->size = cs_dtype_bytes(slab->dtype, cs_range_length(slice->part));
    slice->runs = cs_runs_of(box, slab->shape, slice->part, slab->range.begin);
    char *first =
        (char *)slab->data + cs_dtype_bytes(slab->dtype, cs_runs_peek(&slice->runs).begin);
    slice->in_place = cs_runs_contiguous(&slice->runs) ? first : NULL;
    return true;
}

const void *cs_slice_pack(const cs_slice *slice, const cs_slab *slab, void *scratch) {
    if (slice->in_place)
        return slice->in_place;
    cs_runs_copy(scratch, cs_runs_packed(slice->runs.left), slab->data, slice->runs, slab->dtype);
    return scratch;
}

void cs_slice_unpack(const cs_slice *slice, const cs_slab *slab, const void *packed) {
    if (packed != slice->in_place)
        cs_runs_copy(slab->data, slice->runs, packed, cs_runs_packed(slice->runs.left),
                     slab->dtype);
}

cs_status cs_slab_write(const cs_slab *slab, const cs_piece *piece, const cs_box *box,
                        void *scratch) {
    cs_slice slice;
    if (!cs_slab_slice(&slice, slab, box))
        return CS_OK;
    cs_data_file *file = piece->file;
    assert(file && !piece->strides);
    uint64_t offset = piece->offset + slice.offset;
    const void *data = cs_slice_pack(&slice, slab, scratch);
    if (!file->container)
        return cs_data_file_write(file, offset, data, slice.size);
    return cs_container_append(file->container, &file->file, offset,
                               &(cs_striping){&piece->box, piece->shape, slab->dtype}, slice.part,
                               data, scratch);
}

/* Horner's rule, with zeros for the other boxes' elements. */
uint32_t cs_box_remainder(const cs_box *box, const cs_shape *shape, cs_range part, cs_dtype dtype,
                          const void *data) {
    const char *next = data;
    uint32_t remainder = 0;
    int64_t position = 0;
    for (cs_runs runs = cs_runs_of(box, shape, part, 0); runs.left > 0;) {
        cs_range run = cs_runs_peek(&runs);
        size_t size = cs_dtype_bytes(dtype, cs_range_length(run));
        remainder = cs_crc_shift(remainder, cs_dtype_bytes(dtype, run.begin - position));
        remainder = cs_crc_extend(remainder, next, size);
        next += size;
        position = run.end;
        cs_runs_advance(&runs, cs_range_length(run));
    }
    return cs_crc_shift(remainder, cs_dtype_bytes(dtype, cs_shape_count(shape) - position));
}
