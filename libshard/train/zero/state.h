/* A rank's weights, gradients and optimizer state. A part's shards are packed end to end, in one
 * array on the device, or with offload in chunks on any tier. They are reached by acquiring and
 * releasing spans, so that nothing else has to know which. */
#ifndef CS_TRAIN_ZERO_STATE_H
#define CS_TRAIN_ZERO_STATE_H

#include "train/offload/chunks.h"
#include "train/zero/strategy.h"

typedef struct {
    cs_device *device;
    const cs_network *network;
    cs_policy policy;
    void *whole[CS_PART_COUNT], *shards[CS_PART_COUNT];

    cs_paging paging;
    cs_chunks *chunks; /* in place of `shards`, or NULL */
    int first_chunk[CS_PART_COUNT];
    bool has_grown;
} cs_state;

/* Elements of a parameter that are contiguous in memory. */
typedef struct {
    void *data;
    int64_t count;
    int chunk;
    cs_tier tier;
} cs_span;

typedef struct {
    cs_part part;
    cs_tier tier; /* the host only with offload */
    bool modifies;
} cs_access;

/* Everything starts at zero. A zeroed state may be freed. */
cs_status cs_state_allocate(cs_state *state, cs_device *device, const cs_network *network,
                            const cs_strategy *strategy, const cs_paging *paging, double timeout);
void cs_state_free(cs_state *state);

/* The padded whole of a parameter, in a part that is held whole. */
void *cs_state_whole(const cs_state *state, cs_part part, const cs_parameter *parameter);
/* Gives as much of the start of `range` as is contiguous. If the part has shards, the range must be
 * within the parameter's `own`. */
cs_status cs_state_acquire(cs_span *span, cs_state *state, cs_access access,
                           const cs_parameter *parameter, cs_range range);
cs_status cs_state_release(cs_state *state, const cs_span *span);

/* Where the optimizer's state for an element lives, and so where it is updated. */
cs_tier cs_state_update_tier(const cs_state *state, const cs_parameter *parameter, int64_t element);
/* Says that the part's values will not be read again, from the start up to an element of a
 * parameter, or with NULL to the end. `*discarded` counts its chunks so far, from 0. */
void cs_state_discard(cs_state *state, int *discarded, cs_part part, const cs_parameter *parameter,
                      int64_t element);

/* Around each step. With automatic offload, the device's cache grows after the first that
 * `updated`, into the memory that that step was measured to leave. */
cs_status cs_state_begin_step(cs_state *state);
cs_status cs_state_end_step(cs_state *state, bool updated);

#endif
