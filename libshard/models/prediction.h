/* Tensors for multi-token prediction, which published models have and transformers ignores. */
#ifndef CS_MODELS_PREDICTION_H
#define CS_MODELS_PREDICTION_H

#include "models/outline.h"

/* Whether the config counts such layers, or is of a kind that is published with them. */
bool cs_may_predict(const cs_outline *outline);
/* Whether the tensor is one of them, under any prefix. */
bool cs_is_prediction(const cs_outline *outline, const char *name);

#endif
