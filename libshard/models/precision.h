/* The tensors that a model keeps in fp32 when the rest is in 16 bits. Rounding a router's bias, for
 * one, sends most tokens to other experts. */
#ifndef CS_MODELS_PRECISION_H
#define CS_MODELS_PRECISION_H

#include "base/json_read.h"

/* A set of rows in our table of model types. It is 0 for a model without a config. */
typedef uint64_t cs_fp32_rules;

/* Those for the config's model_type, and for those of its parts. */
cs_fp32_rules cs_fp32_rules_of(const cJSON *config);
/* Whether the tensor is in fp32 in a model whose dtype is `dtype`, which has 16 bits. */
bool cs_stays_in_fp32(cs_fp32_rules rules, const char *name, cs_dtype dtype);

#endif
