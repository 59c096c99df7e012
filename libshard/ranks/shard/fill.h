/* From the source's files into the ranks' memory, in one of two ways. Both are a pipeline whose
 * stages work on different tiles at once:
 *
 *     workers read, cast and pack -> upload -> exchange between ranks -> landing check
 */
#ifndef CS_SHARD_FILL_H
#define CS_SHARD_FILL_H

#include "ranks/shard/census.h"
#include "ranks/shard/landing.h"
#include "ranks/shard/parcel.h"
#include "ranks/shard/uploader.h"
#include "stream/reader.h"

typedef struct {
    cs_shard *shard;
    cs_group *group;
    const cs_plan *plan;
    cs_report *report;
    cs_load_buffers buffers;
    cs_tiling tiling;
    cs_reader reader;
    cs_census census; /* of the source, by flow, when each rank reads its own files */

    cs_parcel *parcels; /* one for each slot of the uploader's ring */
    cs_portion *portions;
    cs_uploader uploader;
    cs_landing landing;
    uint32_t *sent; /* by rank: what it should find in its memory; see cs_fold */
} cs_filling;

/* What a tile's buffers hold, in the way that cs_transformer_fill uses them. */
enum { CS_READ_BUFFER, CS_PACK_BUFFER, CS_CAST_BUFFER };

/* Makes the tile's slot the buffer of its last step, so that no copy is needed to get it there. */
static inline void cs_use_slot_for(cs_tile *tile, int buffer) {
    void *slot = tile->buffers[0];
    tile->buffers[0] = tile->buffers[buffer];
    tile->buffers[buffer] = slot;
}

/* Both are collective, and add what they deliver to `sent`. When they return, the device's later
 * work finds every piece in its place. */
cs_status cs_fill_from_own_files(cs_filling *self);
cs_status cs_fill_by_exchange(cs_filling *filling);

#endif
