/* From the source's files into the ranks' memory, in one of two ways. Both are a pipeline whose
 * stages work on different tiles at once:
 *
 *     workers read, cast and pack -> upload -> exchange between ranks -> receive check
 */
#ifndef CS_SHARD_FILL_H
#define CS_SHARD_FILL_H

#include "ranks/shard/fingerprints.h"
#include "ranks/shard/receiver.h"
#include "ranks/shard/upload.h"
#include "stream/reader.h"

/* What one rank gets: a range of the send buffer that is contiguous in its local tensor too. */
typedef struct {
    size_t offset, size;
    uint32_t remainder; /* what it adds to the CRC remainder of that local tensor */
} cs_send_segment;

/* A tile, arranged as for MPI_Scatterv. */
typedef struct {
    const char *data;
    size_t size;
    cs_send_segment *segments; /* one for each rank */
} cs_send_buffer;

typedef struct {
    cs_shard *shard;
    cs_group *group;
    const cs_plan *plan;
    cs_report *report;
    cs_load_buffers buffers;
    cs_tiling tiling;
    cs_reader reader;
    cs_fingerprints fingerprints; /* of the source, by flow, when each rank reads its own files */

    cs_send_buffer *send_buffers; /* one for each slot of the uploader's ring */
    cs_send_segment *segments;
    cs_uploader uploader;
    cs_receiver receiver;
    uint32_t *sent; /* by rank: what it should find in its memory; see cs_fold */
} cs_filling;

/* What each of a tile's buffers holds. */
enum { CS_READ_BUFFER, CS_PACK_BUFFER, CS_CAST_BUFFER };

/* Buffer 0 is the tile's pinned slot. This swaps it with the buffer that the last step writes, so
 * that the result can be uploaded without a copy. */
static inline void cs_use_slot_for(cs_tile *tile, int buffer) {
    void *slot = tile->buffers[0];
    tile->buffers[0] = tile->buffers[buffer];
    tile->buffers[buffer] = slot;
}

/* Collective. Adds what it delivers to `sent`. When it returns, the device's later work finds every
 * piece in its place. */
cs_status cs_fill_by_exchange(cs_filling *filling);

#endif
