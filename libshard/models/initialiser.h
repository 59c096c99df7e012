/* A new model's values, distributed as transformers' are. Matrices are normal, biases are zero and
 * norms' weights are one; a family's table has the exceptions. */
#ifndef CS_MODELS_INITIALISER_H
#define CS_MODELS_INITIALISER_H

#include "models/model.h"

/* Of one tensor. A value depends on the seed, the tensor's name and its place in the tensor. */
typedef struct {
    uint64_t key;
    cs_start start;
    cs_range padding; /* elements that are zero */
} cs_initialiser;

/* Makes one for each tensor of a catalog that cs_inventory_fill has filled. */
cs_status cs_initialisers_make(cs_initialiser *initialisers, const cs_catalog *catalog,
                               const cs_model *model, uint64_t seed);
/* `range` counts over the whole tensor. */
void cs_initialiser_fill(float *values, const cs_initialiser *initialiser, cs_range range);

#endif
