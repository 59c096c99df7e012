/* The memory that a rank's shard passes through while it loads. The loader allocates by these
 * figures, and the trainer's memory plan counts them. */
#ifndef CS_SHARD_BUFFERS_H
#define CS_SHARD_BUFFERS_H

#include "stream/engine.h"

/* Each reader's tiles go to another part of a paged shard, and its cache is small. */
#define CS_MAX_PAGED_READERS 4

typedef struct {
    cs_budget budget;
    cs_ring ring;     /* in pinned memory */
    int round_tiles;  /* that each reader sends in one exchange */
    size_t host_size; /* the ring and the workers' own buffers */
    /* Device memory. The outbox has two halves, so that one fills while the other is sent. Only a
     * paged shard has an inbox. */
    size_t outbox_size, inbox_size;
} cs_load_buffers;

/* The host memory, and a CPU rank's outbox, are within what cs_budget_make(context, 1) gave to
 * `budget`. Ranks that pass the same values cut the same tiles. */
cs_load_buffers cs_load_buffers_of(cs_budget budget, cs_device_kind kind, int ranks, bool is_paged);

#endif
