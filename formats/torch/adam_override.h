/* Adam's settings as the user gives them, for a trainer that takes them from the checkpoint. */
#ifndef CS_FORMATS_TORCH_ADAM_OVERRIDE_H
#define CS_FORMATS_TORCH_ADAM_OVERRIDE_H

#include "tensor/catalog.h"

/* Makes the train state of an export record these settings, which are as in cs_write_options, over
 * its own. cs_adam_of then gives them. */
cs_status cs_adam_override(cs_train_state *train, cs_strings settings);
/* The rate at which the schedule ends, which is 0 unless it was given. */
double cs_adam_min_lr(const cs_train_state *train);

#endif
