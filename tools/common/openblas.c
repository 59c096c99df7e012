#include "common/openblas.h"

#include <stdbool.h>
#include <stdlib.h>

/* OpenBLAS has no calls for these. Left alone, it starts an idle thread for each core in every
 * rank, and since it goes by model numbers, gives a processor newer than itself its slowest
 * kernels. */
void set_openblas_environment(void) {
    setenv("OPENBLAS_NUM_THREADS", "1", true);
    setenv("OMP_NUM_THREADS", "1", true);
#ifdef __x86_64__
    bool has_avx512 = __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512bw");
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        setenv("OPENBLAS_CORETYPE", has_avx512 ? "SkylakeX" : "Haswell", false);
#endif
}
