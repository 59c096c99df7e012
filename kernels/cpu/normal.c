/* The Box-Muller transform, in loops that the compiler vectorises. It uses only operations that
 * IEEE 754 defines exactly, so no libm function but sqrtf, and is compiled without contraction. */
#include "cpu/normal.h"

#include "base/memory.h"
#include "cpu/cast.h"
#include "random.h"

#include <float.h>
#include <math.h>
#include <string.h>

#if FLT_EVAL_METHOD != 0 || defined(__FAST_MATH__)
#error "seeded values would differ from other machines': floats must be computed as IEEE floats"
#endif

#define INLINE __attribute__((always_inline)) static inline

enum { PAIRS = 32, BLOCK = 2 * PAIRS }; /* each block of a stream has a key of its own */

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* x = m 2^e with m around 1, and ln m = 2 artanh((m - 1) / (m + 1)). */
INLINE float logarithm(float x) {
    const uint32_t root_half = 0x3f3504f3, one = 0x3f800000;
    uint32_t bits = bits_of(x) + (one - root_half);
    float e = (float)((int32_t)(bits >> 23) - 127), m = float_of((bits & 0x7fffff) + root_half);
    float s = (m - 1) / (m + 1), q = s * s;
    return e * 0.69314718f +
           s * (2 + q * (2.0f / 3 + q * (2.0f / 5 + q * (2.0f / 7 + q * (2.0f / 9)))));
}

/* These two take 0 to pi / 4. */
INLINE float sine(float x) {
    float q = x * x;
    return x * (1 - q * (1.0f / 6 - q * (1.0f / 120 - q * (1.0f / 5040 - q * (1.0f / 362880)))));
}

INLINE float cosine(float x) {
    float q = x * x;
    return 1 - q * (1.0f / 2 - q * (1.0f / 24 - q * (1.0f / 720 - q * (1.0f / 40320))));
}

/* The radius reaches 6.66 deviations, which one normal value in 37 billion exceeds. The angle is
 * in the first octant, and three more bits reflect it into any of the eight. */
INLINE void fill_block(float *values, uint64_t key, float deviation) {
    for (int i = 0; i < PAIRS; i++) {
        uint32_t far = cs_random32(key, (uint32_t)i), turn = cs_random32(key, (uint32_t)i + PAIRS);
        float uniform = ((float)(int32_t)(far >> 1) + 0.5f) * 0x1p-31f;
        float radius = deviation * sqrtf(-2 * logarithm(uniform));
        float angle = ((float)(int32_t)(turn >> 3) + 0.5f) * (0.78539816f * 0x1p-29f);
        uint32_t x = bits_of(radius * cosine(angle)), y = bits_of(radius * sine(angle));
        uint32_t swap = (x ^ y) & (0 - (turn & 1));
        values[i] = float_of(x ^ swap ^ (turn & 2) << 30);
        values[i + PAIRS] = float_of(y ^ swap ^ (turn & 4) << 29);
    }
}

INLINE void fill(float *values, uint64_t key, int64_t first, int64_t count, float deviation) {
    for (int64_t done = 0, length; done < count; done += length) {
        int64_t block = (first + done) / BLOCK, skipped = (first + done) % BLOCK;
        length = CS_MIN(BLOCK - skipped, count - done);
        float spare[BLOCK];
        fill_block(length == BLOCK ? values + done : spare, cs_random(key, (uint64_t)block),
                   deviation);
        if (length < BLOCK)
            memcpy(values + done, spare + skipped, (size_t)length * sizeof *values);
    }
}

void cs_normal_portable(float *values, uint64_t key, int64_t first, int64_t count,
                        float deviation) {
    fill(values, key, first, count, deviation);
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void fill_avx2(float *values, uint64_t key, int64_t first,
                                                      int64_t count, float deviation) {
    fill(values, key, first, count, deviation);
}
#endif

void cs_normal(float *values, uint64_t key, int64_t first, int64_t count, float deviation) {
#ifdef __x86_64__
    if (cs_avx2_available()) {
        fill_avx2(values, key, first, count, deviation);
        return;
    }
#endif
    cs_normal_portable(values, key, first, count, deviation);
}
