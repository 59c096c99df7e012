/* The host memory that the CPU's `math` takes beyond its arguments. */
#ifndef CS_CPU_FOOTPRINT_H
#define CS_CPU_FOOTPRINT_H

#include "base/memory.h"

#define CS_CPU_MOST_THREADS 64  /* as many callers as common builds of OpenBLAS provide for */
#define CS_CPU_LARGEST_HEAD 512 /* whose tiles of attention fit in the scratch */

#define CS_CPU_SCRATCH (3 * CS_MIB)      /* a thread's tiles */
#define CS_CPU_BLAS_CODE (3584 * CS_KIB) /* the pages of OpenBLAS that become resident */

/* What `start_math` and the operations add to resident memory, for passes over `tokens`. A thread
 * touches more of its scratch, and of what OpenBLAS packs into, until the tokens fill a tile. */
static inline uint64_t cs_cpu_math_bytes(int threads, int64_t tokens) {
    const uint64_t least = 1536 * CS_KIB, a_token = 6 * CS_KIB, tile_tokens = 512;
    uint64_t started = (uint64_t)CS_MIN(CS_MAX(threads, 1), CS_CPU_MOST_THREADS);
    return CS_CPU_BLAS_CODE + started * (least + a_token * CS_MIN((uint64_t)tokens, tile_tokens));
}

#endif
