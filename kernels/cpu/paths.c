#include "cpu/paths.h"

#include "cpu/cast.h"
#include "operations.h"

/* Each is math/table.c, compiled with the flags that CMakeLists.txt gives the path. */
extern const cs_math cs_math_portable, cs_math_avx2, cs_math_avx512;

static const cs_math *const tables[CS_MATH_PATHS] = {
    [CS_MATH_PORTABLE] = &cs_math_portable,
#ifdef __x86_64__
    [CS_MATH_AVX2] = &cs_math_avx2,
    [CS_MATH_AVX512] = &cs_math_avx512,
#endif
};

bool cs_math_path_available(cs_math_path path) {
#ifdef __x86_64__
    bool avx2 = cs_avx2_available() && __builtin_cpu_supports("fma");
    if (path == CS_MATH_AVX2)
        return avx2;
    if (path == CS_MATH_AVX512)
        return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
#endif
    return path == CS_MATH_PORTABLE;
}

cs_math_path cs_best_math_path(void) {
    if (cs_math_path_available(CS_MATH_AVX512))
        return CS_MATH_AVX512;
    return cs_math_path_available(CS_MATH_AVX2) ? CS_MATH_AVX2 : CS_MATH_PORTABLE;
}

const cs_math *cs_math_on(cs_math_path path) {
    return tables[path];
}
