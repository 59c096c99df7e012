/* AdamW with clipping, its schedule, and fp16's loss scale, as PyTorch defines them. */
#ifndef CS_TRAIN_ZERO_OPTIMIZER_H
#define CS_TRAIN_ZERO_OPTIMIZER_H

#include "train/zero/state.h"

int64_t cs_warmup_steps(const cs_optimizer_options *options, int64_t steps);
/* For the update that follows `updates` others, in a run of `steps`. */
double cs_learning_rate(const cs_optimizer_options *options, int64_t updates, int64_t steps);

typedef struct {
    double lr;
    int64_t number;    /* from 1 */
    double norm;       /* of the gradient, without the loss scale */
    double loss_scale; /* that the stored gradient still has */
} cs_update;

/* Updates the masters and moments that this rank holds, and casts the weights from them. */
cs_status cs_optimizer_update(cs_state *state, const cs_optimizer_options *options,
                              const cs_update *update);
/* In place of an update: brings back any weights that gradients have replaced. */
cs_status cs_optimizer_skip(cs_state *state);

/* Halves the scale after an overflow, and doubles it after a long run without one. False if it can
 * go no lower. */
bool cs_rescale_loss(cs_train_state *progress, bool overflowed);

#endif
