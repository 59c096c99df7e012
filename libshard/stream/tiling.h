/* A job's work, cut into tiles: flat ranges of tensors, each small enough for one buffer. */
#ifndef CS_STREAM_TILING_H
#define CS_STREAM_TILING_H

#include "base/context.h"
#include "tensor/catalog.h"

/* Each thread has CS_TILE_BUFFERS buffers of `tile_size` bytes. */
#define CS_TILE_BUFFERS 3

typedef struct {
    int threads;
    size_t tile_size;
} cs_budget;

/* Divides the context's memory, keeping `spare_buffers` more tiles' worth for the job itself. */
cs_budget cs_budget_make(const cs_context *context, int spare_buffers);
/* Likewise for a job that has another number of buffers for each thread. */
cs_budget cs_budget_divide(uint64_t memory, int threads, int buffers_a_thread, int spare_buffers);

typedef struct {
    size_t item;
    cs_range range;
    cs_dtype dtype;
    int64_t tile_length, first_tile;
    uint64_t bytes_before;
} cs_tiled_item;

/* Starts zeroed, apart from its budget. */
typedef struct {
    cs_budget budget;
    cs_tiled_item *items;
    size_t count;
    int64_t tiles;
    uint64_t bytes;
} cs_tiling;

/* Adds a range of a tensor that the job knows as `item`. Progress counts it in `dtype`. `room` is
 * the most buffer space that one of its elements takes, in bytes. */
cs_status cs_tiling_add(cs_tiling *tiling, size_t item, cs_range range, cs_dtype dtype,
                        size_t room);
void cs_tiling_free(cs_tiling *tiling);
/* The `room` for elements that are held in either of two dtypes. */
size_t cs_room_for(cs_dtype a, cs_dtype b);

/* For jobs whose items are the roles of a catalog's tensors. */
static inline size_t cs_item_of(size_t index, cs_role role) {
    return index * CS_ROLE_COUNT + role;
}

static inline size_t cs_item_index(size_t item) {
    return item / CS_ROLE_COUNT;
}

static inline cs_role cs_item_role(size_t item) {
    return (cs_role)(item % CS_ROLE_COUNT);
}

#define CS_WHOLE_TENSORS (-1)
/* Adds every such item: the local tensors of `rank`, or CS_WHOLE_TENSORS. */
cs_status cs_tiling_add_catalog(cs_tiling *tiling, const cs_catalog *catalog, int rank);

typedef size_t cs_item_key(const void *state, size_t item);
/* Puts the items in the order of their keys, and those with equal keys in their own. */
void cs_tiling_sort(cs_tiling *tiling, cs_item_key *key, const void *state);

cs_range cs_tiling_find(size_t *item, const cs_tiling *tiling, int64_t tile);
uint64_t cs_tiling_bytes_before(const cs_tiling *tiling, int64_t tile);

#endif
