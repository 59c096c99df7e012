/* ZeRO over the dp axis, pipelined as in FSDP. Stage 1 shards the optimizer's state, stage 2 the
 * gradients too, and stage 3 the weights too.
 *
 * A pass goes through the units and back. While unit u computes, the weights of the next unit are
 * all-gathered, and in backward the gradients of the previous one are reduce-scattered:
 *
 *     collectives:  gather u-1, reduce u+1 | gather u-2, reduce u   | ...
 *     compute:      backward u             | backward u-1           | ...
 *
 * So only two neighbouring units are whole at a time. Even units take the start of a buffer and odd
 * units its end, and the buffer is as large as the largest pair. Weights that are held whole
 * (stages 1 and 2) are gathered once after each update. Gradients that are held whole (stages 0 and
 * 1) add up over the passes, and are reduced in the last. Under LoRA only the factors have
 * gradients, and a base that is held whole is gathered just once. */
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
    double *squares; /* [parameters], on the device: the squared norm of each gradient's shard */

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

/* Runs pass `number`, from 0, of a step of `count`: forward, and in training backward too. Leaves
 * each token's loss in `pass->memory->losses`. After the last, the device's later work sees the
 * complete gradients, and `squares`. */
cs_status cs_zero_run_pass(cs_zero *zero, const cs_pass *pass, int64_t number, int64_t count);
/* Says that the shards of the weights have changed, so that they must be gathered again. */
void cs_zero_invalidate(cs_zero *zero);

#endif
