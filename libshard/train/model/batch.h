/* A global batch. Rank 0 reads it and sends it to all, which is little beside a step's traffic. */
#ifndef CS_TRAIN_MODEL_BATCH_H
#define CS_TRAIN_MODEL_BATCH_H

#include "ranks/comm/group.h"
#include "train/data/dataset.h"
#include "train/model/activations.h"

/* Pass p takes micro-batch p * dp + dp index. The arrays are in pinned host memory. */
typedef struct {
    cs_group *group;
    const cs_strategy *strategy;
    int32_t *inputs, *targets; /* [global batch, length] */
    int32_t *positions; /* likewise: 0 where a record starts, and else one more than the last */
    float *losses;      /* of this rank's tokens, pass after pass */
    int64_t counted;    /* the targets that count towards the loss */
    int64_t real;       /* the inputs that are not padding */
} cs_batch;

size_t cs_batch_bytes(const cs_strategy *strategy);
/* A zeroed batch may be freed. */
cs_status cs_batch_create(cs_batch *batch, cs_group *group, const cs_strategy *strategy);
void cs_batch_free(cs_batch *batch);

/* Collective. Takes `count` samples from `position` on; none of the rest of the batch counts. */
cs_status cs_batch_fill(cs_batch *batch, cs_dataset *dataset, int64_t position, int64_t count);
/* The place in the batch of this rank's first token of a pass. */
int64_t cs_batch_offset(const cs_batch *batch, int64_t pass);
cs_status cs_batch_upload(const cs_batch *batch, const cs_activations *memory, int64_t pass);
cs_status cs_batch_download_losses(cs_batch *batch, const cs_activations *memory, int64_t pass);
/* Once the device has finished: this rank's part of the sum of all tokens' losses. */
double cs_batch_loss(const cs_batch *batch, int64_t passes);

#endif
