/* Comparing values. */
#ifndef CS_STREAM_COMPARE_H
#define CS_STREAM_COMPARE_H

#include "coloshard.h"

typedef struct {
    double atol, rtol;
} cs_tolerance;

typedef struct {
    uint64_t elements;
    double largest; /* NaN once a difference has no size */
} cs_mismatch;

/* Adds the values of `a` and `b` that differ to `mismatch`. Complex and sub-byte values are equal
 * only bit for bit, as are values of one dtype without a tolerance. */
void cs_compare(cs_mismatch *mismatch, const void *a, cs_dtype a_dtype, const void *b,
                cs_dtype b_dtype, int64_t count, cs_tolerance tolerance);
void cs_mismatch_add(cs_mismatch *total, cs_mismatch more);
/* The value of a code of any 8-bit float. U8 stands for F8_E8M0, as it does in scales. */
float cs_fp8_value(int code, cs_dtype dtype);

#endif
