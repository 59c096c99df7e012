/* A flat range of an array, held in memory, and the parts that boxes have in it. */
#ifndef CS_STREAM_SLAB_H
#define CS_STREAM_SLAB_H

#include "base/dtype.h"
#include "layout/box.h"
#include "tensor/store.h"

typedef struct {
    const cs_shape *shape;
    cs_range range;
    cs_dtype dtype;
    void *data;
} cs_slab;

/* The elements that one box has in a slab. */
typedef struct {
    cs_range part;         /* among the box's own elements */
    uint64_t offset, size; /* the same in bytes */
    cs_runs runs;          /* where they are in the slab */
    void *in_place;        /* their address if they lie side by side there, else NULL */
} cs_slice;

/* The address of the array's element `index`. */
static inline void *cs_slab_at(const cs_slab *slab, int64_t index) {
    return (char *)slab->data + cs_dtype_bytes(slab->dtype, index - slab->range.begin);
}

size_t cs_slab_size(const cs_slab *slab);
/* What the slab adds to the CRC remainder of its whole array. */
uint32_t cs_slab_remainder(const cs_slab *slab);

/* False if the box has nothing in the slab. */
bool cs_slab_slice(cs_slice *slice, const cs_slab *slab, const cs_box *box);
/* The slice's elements side by side: in place if they can be, else copied to `scratch`. */
const void *cs_slice_pack(const cs_slice *slice, const cs_slab *slab, void *scratch);
void cs_slice_unpack(const cs_slice *slice, const cs_slab *slab, const void *packed);
/* Writes what a piece has of the slab to the piece's file. `box` is the piece's place in the slab's
 * array: its own box, or its local one. */
cs_status cs_slab_write(const cs_slab *slab, const cs_piece *piece, const cs_box *box,
                        void *scratch);

/* What the elements `part` of a box, packed at `data`, add to the remainder of the array. */
uint32_t cs_box_remainder(const cs_box *box, const cs_shape *shape, cs_range part, cs_dtype dtype,
                          const void *data);

#endif
