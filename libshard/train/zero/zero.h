/* ZeRO over the dp axis: gives each unit its whole weights and a place for its whole gradients, and
 * reduces those to this rank's shards. A unit's gather runs during the unit before it, and its
 * reduction during the unit after. */
#ifndef CS_TRAIN_ZERO_ZERO_H
#define CS_TRAIN_ZERO_ZERO_H

#include "train/model/modules.h"
#include "train/zero/state.h"

typedef struct {
    int unit;
    cs_comm_event event;
} cs_unit_transfer;

typedef struct {
    cs_state *state;
    const cs_process_groups *groups;
    void *weight_buffer, *gradient_buffer;
    double *squares; /* in device memory: of each parameter's shard of the step's gradient */

    bool is_first_pass, is_last_pass; /* of the step */
    cs_unit_transfer gathers[2];      /* the latest even unit, and the latest odd one */
    int fresh_units;                  /* of weights held whole, how many are up to date */
    cs_unit_transfer reduction;       /* under way */
} cs_zero;

/* A zeroed cs_zero may be freed. */
cs_status cs_zero_create(cs_zero *zero, cs_state *state, const cs_process_groups *groups);
void cs_zero_free(cs_zero *zero);
/* Once each rank has loaded its shards. */
cs_status cs_zero_start(cs_zero *zero);

/* Before pass `number`, from 0, of a step of `count`. */
cs_status cs_zero_begin_pass(cs_zero *zero, int64_t number, int64_t count);
/* Forward, and in training backward too. Leaves each token's loss in `pass->memory->losses`. */
cs_status cs_zero_run_pass(cs_zero *zero, const cs_pass *pass);
/* After the last pass: the device's later work sees the complete gradients, and `squares`. */
cs_status cs_zero_end_passes(cs_zero *zero);
/* The shards of the weights have changed. */
void cs_zero_invalidate(cs_zero *zero);

#endif
