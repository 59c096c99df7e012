/* Finding NaNs and infinities in host memory. */
#ifndef CS_BASE_FINITE_H
#define CS_BASE_FINITE_H

#include "coloshard.h"

/* `dtype` is F32, BF16 or F16. */
bool cs_all_finite(const void *values, cs_dtype dtype, int64_t count);

#endif
