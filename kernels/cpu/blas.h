/* OpenBLAS, loaded only by programs that compute, and kept to the thread that calls it. */
#ifndef CS_CPU_BLAS_H
#define CS_CPU_BLAS_H

#include "operations.h"

/* It stays loaded, and a second call does nothing. */
cs_status cs_blas_load(void);
/* Once it is loaded: its name, its version and how it was built. */
const char *cs_blas_configuration(void);

/* Fails unless OpenBLAS can count that far. */
cs_status cs_blas_check_size(int64_t size);

/* out [rows, columns] = scale * a [rows, depth] x b [depth, columns], in fp32. */
typedef struct {
    int64_t rows, columns, depth; /* none is 0 */
    float *out;
    int64_t out_stride;
    cs_operand a, b;
    float scale;
    bool accumulate;
} cs_gemm;

/* Any thread may call it. Unless OpenBLAS is loaded, it multiplies in plain loops, many times more
 * slowly. That lets a GPU be checked on a host without OpenBLAS. */
void cs_blas_multiply(const cs_gemm *product);

#endif
