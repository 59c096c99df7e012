/* Equal chunks of memory over three tiers, as in Gemini. Each has a home where it always has room:
 * the device, host memory or disk. Device and host also have a cache of slots that chunks visit.
 *
 * After a warm-up step, chunks are fetched ahead and written back beside the device's work, and a
 * cache gives up the chunk that is needed furthest ahead. */
#ifndef CS_OFFLOAD_CHUNKS_H
#define CS_OFFLOAD_CHUNKS_H

#include "colotrain.h"
#include "kernels.h"

typedef struct cs_chunks cs_chunks;

typedef struct {
    size_t size; /* a multiple of CS_SWAP_ALIGNMENT */
    int count;
    const cs_tier *homes;
    /* By tier, device and host. A cache needs a slot more than are ever held at once. */
    int cache[CS_DISK_TIER];
    int prefetch[CS_DISK_TIER]; /* how many chunks to fetch ahead */
    const char *folder;         /* for those whose home is the disk */
    double timeout;
} cs_chunk_layout;

/* Every chunk starts as zeros. */
cs_status cs_chunks_create(cs_chunks **chunks, cs_device *device, const cs_chunk_layout *layout);
void cs_chunks_free(cs_chunks *chunks);
/* Once: adds to the device's cache. */
cs_status cs_chunks_grow(cs_chunks *chunks, int slots);

/* Holds a chunk on the device, for the device's later work, or in host memory, at once. A chunk is
 * held on one tier at a time, any number of times. */
cs_status cs_chunks_acquire(void **data, cs_chunks *chunks, int chunk, cs_tier tier, bool modifies);
cs_status cs_chunks_release(cs_chunks *chunks, int chunk, cs_tier tier);
/* Resets a chunk, which must not be held, to zeros. That spares moving its old values. */
void cs_chunks_discard(cs_chunks *chunks, int chunk);

/* Call these around each step. The first `typical` step is the warm-up. */
cs_status cs_chunks_begin_step(cs_chunks *chunks);
cs_status cs_chunks_end_step(cs_chunks *chunks, bool typical);
/* Whether the last step used the chunks as the warm-up did, so that they were fetched ahead. */
bool cs_chunks_kept_to_trace(const cs_chunks *chunks);
/* The seconds spent so far in waiting for the disk. */
double cs_chunks_disk_wait(const cs_chunks *chunks);

#endif
