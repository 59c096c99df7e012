/* A tile, divided among the ranks that hold parts of it. */
#ifndef CS_SHARD_PARCEL_H
#define CS_SHARD_PARCEL_H

#include "stream/slab.h"
#include "tensor/catalog.h"

/* What one rank gets: a stretch of the parcel that is also a stretch of its local tensor. */
typedef struct {
    size_t offset, size;
    uint32_t remainder; /* what it adds to the CRC remainder of that local tensor */
} cs_portion;

typedef struct {
    const char *data;
    size_t size;
    cs_portion *portions; /* one for each rank */
} cs_parcel;

/* False if every rank's portion is one stretch of the slab. It reads none of the slab's values. */
bool cs_parcel_needs_packing(const cs_slab *slab, const cs_tensor *tensor, cs_mesh mesh);
/* Packs the portions into `packed`, which has room for the slab times cs_split_repeats. Where none
 * needs that, `packed` may be NULL, and the parcel is the slab itself. Replicas share a portion. */
void cs_parcel_make(cs_parcel *parcel, const cs_slab *slab, const cs_tensor *tensor, cs_mesh mesh,
                    char *packed);

#endif
