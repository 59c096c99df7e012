/* Tiles on their way from the engine's workers to device memory. They wait in a ring of pinned
 * slots, and go up on a queue of their own, beside the device's other work. */
#ifndef CS_SHARD_UPLOADER_H
#define CS_SHARD_UPLOADER_H

#include "stream/engine.h"

/* Uploads that are queued when the host waits for the one before them. They keep the link busy
 * while the host does something else. */
#define CS_UPLOADS_AHEAD 4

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
cs_status cs_uploader_follow(cs_uploader *uploader);

#endif
