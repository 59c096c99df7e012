/* Casts in host memory. */
#ifndef CS_CPU_CAST_H
#define CS_CPU_CAST_H

#include "kernels.h"

/* Converts host values between any two of F16, BF16, F32 and F64, rounding to nearest even as
 * PyTorch does, and adds to `counts`. With `clamp`, overflow gives the largest finite value.
 * The buffers are aligned to their element size and do not overlap. */
void cs_cast(void *to, cs_dtype to_dtype, const void *from, cs_dtype from_dtype, int64_t count,
             bool clamp, cs_cast_counts *counts);

/* Tests must reach each of the paths behind it. */
typedef enum { CS_CAST_PORTABLE, CS_CAST_VECTOR } cs_cast_path;

/* Whether the processor has AVX2 and F16C, which the vector path needs. Defined on x86-64 only. */
bool cs_avx2_available(void);
bool cs_cast_path_available(cs_cast_path path);
/* cs_cast on a path that is available. */
void cs_cast_on(cs_cast_path path, void *to, cs_dtype to_dtype, const void *from,
                cs_dtype from_dtype, int64_t count, bool clamp, cs_cast_counts *counts);

#endif
