/* Copying a strided box out of an array that can only be read by ranges, such as a file. */
#ifndef CS_STREAM_GATHER_H
#define CS_STREAM_GATHER_H

#include "stream/slab.h"

/* `count` ranges of an array, of one length and `stride` elements apart. In memory they are `pitch`
 * elements apart. */
typedef struct {
    cs_range first;
    int64_t count, stride, pitch;
} cs_rows;

static inline cs_rows cs_one_row(cs_range range) {
    return (cs_rows){range, 1, cs_range_length(range), cs_range_length(range)};
}

typedef struct {
    /* `scratch` is at least as large as one row. */
    cs_status (*read)(void *user, void *to, cs_rows rows, cs_scratch scratch);
    void *user;
    /* Reading this many bytes that are not wanted costs less than another read. With 0, exactly the
     * piece's elements are read, each of them once. */
    int64_t max_gap;
} cs_array;

/* Puts the elements `part` of a strided piece in their places in the slab. Its strides count in
 * `array`, from the element `piece->first`. `scratch` is at least as large as those elements. */
cs_status cs_gather(const cs_slab *slab, const cs_piece *piece, cs_range part,
                    const cs_array *array, cs_scratch scratch);

#endif
