/* The memory that a rank's shard passes through while it loads, and the uploads from there. The
 * loader allocates by these figures, and the trainer's memory plan counts them. */
#ifndef CS_SHARD_UPLOAD_H
#define CS_SHARD_UPLOAD_H

#include "stream/engine.h"

/* Each reader fills a different part of a paged shard, whose cache holds only a few parts. */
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

/* The host waits for an upload only when this many later ones are queued, to keep the link busy. */
#define CS_UPLOADS_AHEAD 4

/* Tiles on their way from the engine's workers to device memory. They wait in a ring of pinned
 * slots, and go up on a queue of their own, beside the device's other work. */
typedef struct {
    cs_device *device, *queue;
    cs_ring ring;
    cs_event *uploaded[CS_UPLOADS_AHEAD + 1]; /* by the tile's count, in rotation */
    int64_t tiles;                            /* that have been ended */
} cs_uploader;

/* The uploads start after the device's work so far. `ring` lacks only its memory. A zeroed
 * uploader may be freed, which waits for its uploads. */
cs_status cs_uploader_begin(cs_uploader *uploader, cs_device *device, cs_ring ring,
                            size_t tile_size);
void cs_uploader_free(cs_uploader *uploader);

/* `from` is in the slot of the tile whose turn it is. */
cs_status cs_uploader_add(cs_uploader *uploader, void *to, const void *from, size_t size);
/* Ends a tile's turn. Waits for an earlier tile's uploads, whose slot the engine will now reuse. */
cs_status cs_uploader_end_tile(cs_uploader *uploader);
/* The device's later work starts after the uploads of all the tiles that have been ended. */
cs_status cs_uploader_wait(cs_uploader *uploader);

#endif
