/* MXFP4, as gpt-oss stores its experts. A weight X of [experts, inputs, outputs] is two tensors:
 *
 *     X_blocks  [experts, outputs, groups, bytes]  two 4-bit values in each byte, the low one first
 *     X_scales  [experts, outputs, groups]         a power of two for each group of inputs
 *
 * Messages name the tensor, and the caller adds the file. */
#ifndef CS_MODELS_MXFP4_H
#define CS_MODELS_MXFP4_H

#include "tensor/catalog.h"

#define CS_MXFP4_BLOCKS "_blocks"
#define CS_MXFP4_SCALES "_scales"

bool cs_is_mxfp4(const cs_tensor *tensor);
/* Whether tensor `blocks` is in MXFP4 and has its scales. */
bool cs_mxfp4_find_scales(size_t *scales, const cs_catalog *catalog, size_t blocks);
/* Whether the tensor `name` is the scales of such blocks. */
bool cs_mxfp4_find_blocks(size_t *blocks, const cs_catalog *catalog, const char *name);
/* The shape of the weight. Fails if the scales do not fit the blocks. */
cs_status cs_mxfp4_shape(cs_shape *shape, const cs_tensor *blocks, const cs_tensor *scales);

#endif
