/* Whether a set of tensors is the model that a config describes. Writers and `verify` both ask. */
#ifndef CS_MODELS_CHECK_H
#define CS_MODELS_CHECK_H

#include "models/model.h"

/* Checks all that is known of the model: each tensor for a family with rules, the outline for any
 * other, and without a config only that the weights have values. Any prefix is allowed. */
cs_status cs_model_check(const cs_catalog *catalog, const cs_model *model, const char *path,
                         cs_problems *problems);
/* Fails if transformers would not find the tensors under their prefix. */
cs_status cs_model_check_prefix(const cs_catalog *catalog, const cs_model *model, const char *path);

#endif
