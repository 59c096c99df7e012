/* Dequantizing scaled FP8: a store in which each chosen weight is in fp32, and has no scales. */
#ifndef CS_TRANSFORM_FP8_H
#define CS_TRANSFORM_FP8_H

#include "models/fp8.h"
#include "transform/stash.h"

typedef struct {
    cs_names weights; /* in the order of the catalog */
    cs_quantization declared;
    bool is_whole; /* no FP8 stays, so the scales that belong to no one weight go too */
} cs_dequantization;

/* Wraps `*store`, and puts the wrapper in its place. The scales go to `stash`. */
cs_status cs_fp8_wrap(cs_store **store, const cs_dequantization *wanted, cs_stash *stash);
/* Converts floats of 8 to 64 bits to fp32. U8 stands for F8_E8M0, as it does in scales. */
void cs_widen(float *to, const void *from, cs_dtype dtype, int64_t count);

#endif
