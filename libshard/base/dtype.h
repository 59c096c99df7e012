/* Element types and roles. */
#ifndef CS_BASE_DTYPE_H
#define CS_BASE_DTYPE_H

#include "coloshard.h"

int cs_dtype_bits(cs_dtype dtype);
/* False where that many 4- or 6-bit values end inside a byte. */
bool cs_dtype_fills_bytes(cs_dtype dtype, int64_t elements);
/* The floats that casts apply to. Narrower ones mean nothing without their scales. */
bool cs_dtype_is_castable(cs_dtype dtype);
bool cs_dtype_is_quantized_float(cs_dtype dtype);
/* The spelling in a config.json, such as "bfloat16"; NULL unless the dtype is castable. */
const char *cs_dtype_torch_name(cs_dtype dtype);
cs_dtype cs_dtype_parse_torch(const char *name);

/* Whether a tensor whose working copy has the dtype `working` can have `role` in `dtype`. */
bool cs_role_allows(cs_role role, cs_dtype working, cs_dtype dtype);
/* Whether values in host memory, in F32, BF16 or F16, are free of NaNs and infinities. */
bool cs_all_finite(const void *values, cs_dtype dtype, int64_t count);

#endif
