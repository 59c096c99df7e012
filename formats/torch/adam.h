/* Adam's settings, for the formats that store them beside its state. */
#ifndef CS_FORMATS_TORCH_ADAM_H
#define CS_FORMATS_TORCH_ADAM_H

#include "interface/format.h"

typedef struct {
    int64_t step; /* as Adam counts */
    double lr;    /* before any schedule */
    double betas[2], eps, weight_decay;
    bool decays_only_matrices; /* tensors of two or more dimensions */
    bool knows_lr, knows_rest; /* otherwise they are defaults */
} cs_adam;

/* Those that the train state records, and for the rest the defaults of torch.optim.AdamW. */
cs_adam cs_adam_of(const cs_train_state *train);
/* For a writer's `check`, where the trainer's loader takes the settings from the checkpoint: if the
 * output has moments, a note says which settings are only defaults. */
cs_status cs_adam_note_defaults(const cs_output *output);

#endif
