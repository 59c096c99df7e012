/* What a forward pass saves for backward, told from the shapes of the weights, so that it needs no
 * table for each family. It follows transformers' models in PyTorch, with attention in a fused
 * kernel, which keeps no scores. */
#ifndef CS_TRAIN_PLANNER_SAVED_H
#define CS_TRAIN_PLANNER_SAVED_H

#include "models/model.h"

/* For one token, on one rank of tp. It starts zeroed. */
typedef struct {
    double narrow, wide; /* values in the job's precision, and in fp32 */
    double routed;       /* narrow values, for each expert that the token visits */
    double logits;       /* in fp32 */
    double heads;        /* of attention */
    bool projects_keys;  /* straight from the layer's input */
} cs_saved;

/* Adds what one tensor of a layer accounts for, given the shape that a rank of tp has of it. Of a
 * layer's experts, add only one, or their stack. */
void cs_saved_add(cs_saved *saved, const cs_model *model, const cs_rule *rule, cs_slot slot,
                  const cs_shape *local, int tp);
/* `visits` are those that the rank's experts get, for each token of its own. */
double cs_saved_bytes(const cs_saved *saved, const cs_model *model, cs_dtype precision,
                      double visits);

#endif
