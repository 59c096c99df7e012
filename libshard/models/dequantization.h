/* The schemes that can be dequantized, which are scaled FP8 and MXFP4, taken together.
 *
 * A model is dequantized whole or not at all, because no loader would read the remains of a scheme
 * whose declaration is gone. Messages name the tensor, and the caller adds the file. */
#ifndef CS_MODELS_DEQUANTIZATION_H
#define CS_MODELS_DEQUANTIZATION_H

#include "models/fp8.h"
#include "models/mxfp4.h"

/* "FP8" or "MXFP4" for a tensor of such values, and otherwise NULL. */
const char *cs_scheme_of(const cs_tensor *tensor);
/* Whether tensor `weight` is of such values, and has a scale. */
bool cs_find_scale(size_t *scale, const cs_catalog *catalog, size_t weight);
/* Whether the tensor `name` is a scale of such a weight. */
bool cs_find_scaled_weight(size_t *weight, const cs_catalog *catalog, const char *name);

/* True for a model with any other kind of quantization, even beside these. */
bool cs_has_other_scheme(const cs_catalog *catalog, const cs_quantization *declared);
/* Fails for a tensor that dequantizing would leave behind: unknown state of an FP8 weight, or with
 * `expects_scales` a weight that has none. */
cs_status cs_dequantization_check_tensor(const cs_catalog *catalog, size_t index,
                                         bool expects_scales);
/* Fails if the model would compute something else without its declaration of quantization. */
cs_status cs_dequantization_check_declaration(const cs_quantization *declared);

#endif
