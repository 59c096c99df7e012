/* The streaming engine. Worker threads take a job's tiles in order, each in its own buffers, so
 * one's write overlaps another's read. The caller reports progress and drives the device. */
#ifndef CS_STREAM_ENGINE_H
#define CS_STREAM_ENGINE_H

#include "kernels.h"
#include "stream/tiling.h"
#include "tensor/store.h"

typedef struct {
    size_t item;
    cs_range range;
    int slot; /* in the job's ring, if it has one */
    void *buffers[CS_TILE_BUFFERS];
    size_t buffer_size;
} cs_tile;

static inline cs_scratch cs_tile_scratch(const cs_tile *tile, int buffer) {
    return (cs_scratch){tile->buffers[buffer], tile->buffer_size};
}

typedef cs_status cs_tile_fn(void *state, cs_tile *tile);

/* Buffers of a tile each, in which the workers leave their results for `in_turn`. A worker then
 * goes on to its next tile and does not wait for the turn. The tiles take the slots in rotation. */
typedef struct {
    char *memory;
    int slots;
    /* A turn may leave its slot in use, by an upload for instance, until so many more turns have
     * ended. The workers read ahead into the other slots. */
    int held;
} cs_ring;

typedef struct {
    const char *activity;
    const cs_tiling *tiling;
    const cs_range *share; /* the numbers of the tiles to do; NULL for all */
    cs_device *device;     /* pins the buffers; may be NULL */
    /* May be NULL. With one, a tile's first buffer is its slot, `in_turn` may use no other, and
     * there is no `after_turn`. */
    const cs_ring *ring;
    void *state;

    /* Each tile goes through those of these steps that are set. `in_turn` runs on the calling
     * thread, strictly in the order of the tiles; the others run on a worker. */
    cs_tile_fn *work, *in_turn, *after_turn;
    /* Optional, for steps that wait for each other: called at the first failure, to wake them. */
    void (*abandon)(void *state);
    /* Optional: called on a worker, at a moment when all the tiles before `next` are done and no
     * other has begun. That is after at most so many bytes, or after each tile if it is larger. */
    cs_status (*pause)(void *state, int64_t next);
    uint64_t bytes_between_pauses;
} cs_job;

/* Stops at the first failure, and returns it. */
cs_status cs_stream(const cs_job *job, const cs_context *context);

#endif
