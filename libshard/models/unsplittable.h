/* The blocks of a checkpoint that tp cannot divide, although the family's rules would. */
#ifndef CS_MODELS_UNSPLITTABLE_H
#define CS_MODELS_UNSPLITTABLE_H

#include "models/model.h"

/* A block, such as a layer's attention or its MLP, is divided as a whole or not at all: a rank can
 * do nothing with all of a weight and a part of its bias. The rules cannot divide a weight that a
 * quantizer has packed into another shape, or one of a prediction layer that is unlike the model's.
 * Nor can they divide MXFP4 experts unless each rank gets as many whole groups of 32 values. This
 * sets `is_whole[i]` for each tensor in the block of such a weight. The catalog is sorted, and has
 * its mesh. */
void cs_mark_unsplittable(bool *is_whole, const cs_catalog *catalog, const cs_model *model);

#endif
