/* The inside of cs_chunks: chunks.c has its memory and its interface, and pager.c moves chunks.
 *
 * A chunk may have a valid copy on several tiers, and a write leaves only one. Data between the
 * device and the disk passes through the host. A full cache evicts by Belady's rule: the victim is
 * the slot whose chunk the trace uses furthest ahead, or without a trace the least recently used.
 * It is written back first if it is the only copy. After each release, the pager prefetches the
 * coming uses, nearest first. A prefetch evicts only what is needed later than its own chunk, and
 * gives way where it would have to wait for the disk. The host's next victims are written to disk
 * early, so that they are clean when their turn comes. */
#ifndef CS_OFFLOAD_PAGER_H
#define CS_OFFLOAD_PAGER_H

#include "train/offload/chunks.h"
#include "train/offload/swap.h"
#include "train/offload/trace.h"

#define CS_NO_CHUNK (-1)
#define CS_MEMORY_TIERS CS_DISK_TIER

/* Whatever uses a slot first waits for its last use: `event` on a queue, `request` on the disk. */
typedef struct {
    char *data;
    int chunk;
    cs_event *event;
    cs_swap_request request, last_read;
} cs_chunk_slot;

typedef struct {
    cs_tier home;
    int place; /* in the swap file */
    cs_chunk_slot *slots[CS_MEMORY_TIERS];
    bool is_valid[CS_TIER_COUNT]; /* none: the chunk is zeros */
    int references;
    uint64_t last_use;
} cs_chunk;

/* Slots from one allocation: the homes, and then the cache. */
typedef struct {
    void *memory;
    cs_chunk_slot *slots;
    int homes, count;
} cs_slot_pool;

struct cs_chunks {
    cs_device *device;
    cs_device *queues[CS_MEMORY_TIERS]; /* that copy to each tier */
    size_t size;
    cs_chunk *chunks;
    int count;
    cs_slot_pool pools[CS_MEMORY_TIERS][2]; /* the second is what cs_chunks_grow adds */
    int prefetch[CS_MEMORY_TIERS];
    cs_swap *swap;
    cs_trace trace;
    uint64_t clock;
    double disk_wait;
};

/* Makes the chunk's copy on `tier` valid, for work that starts after this call. */
cs_status cs_pager_fetch(cs_chunks *self, int chunk, cs_tier tier);
/* Starts what transfers it can for the coming uses, without waiting for the disk. */
cs_status cs_pager_prefetch(cs_chunks *self);
/* Marks a copy out of date, and frees its slot unless that is its home. */
void cs_pager_drop(cs_chunk *chunk, cs_tier tier);

#endif
