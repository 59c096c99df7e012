/* Casts in host memory: eight values at a time with AVX2 and F16C, and the rest one by one. */
#include "cpu/cast.h"

#include "base/memory.h"
#include "convert.h"

#ifdef __x86_64__

#include <cpuid.h>
#include <immintrin.h>

/* Only these functions are compiled for AVX2, so the program still runs without it. */
#define AVX2 __attribute__((target("avx2,f16c")))
#define AVX2_INLINE AVX2 __attribute__((always_inline)) static inline

#define LANES 8
#define RUN ((size_t)1 << 16) /* values between two readings of the lanes' 32-bit counters */

static bool available;

/* Asked once, because a virtual machine traps CPUID. */
static void detect(void) {
    unsigned eax, ebx, ecx, edx;
    available =
        __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
}

bool cs_avx2_available(void) {
    static pthread_once_t detected = PTHREAD_ONCE_INIT;
    pthread_once(&detected, detect);
    return available;
}

AVX2_INLINE __m256i splat(uint64_t value) {
    return _mm256_set1_epi32((int)value);
}

AVX2_INLINE __m256i magnitude(__m256i bits, cs_dtype dtype) {
    return _mm256_and_si256(bits, splat(dtype == CS_F32 ? 0x7fffffff : 0x7fff));
}

AVX2_INLINE uint64_t sum_lanes(__m256i counters) {
    uint32_t lanes[LANES];
    _mm256_storeu_si256((void *)lanes, counters);
    uint64_t sum = 0;
    for (int lane = 0; lane < LANES; lane++)
        sum += lanes[lane];
    return sum;
}

AVX2_INLINE __m256i load_as_f32(const void *from, cs_dtype dtype) {
    if (dtype == CS_F32)
        return _mm256_loadu_si256(from);
    __m128i halves = _mm_loadu_si128(from);
    if (dtype == CS_F16)
        return _mm256_castps_si256(_mm256_cvtph_ps(halves));
    return _mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16);
}

/* Leaves each result in the low half of its lane. */
AVX2_INLINE __m256i narrow(__m256i singles, cs_dtype dtype) {
    if (dtype == CS_F16)
        return _mm256_cvtepu16_epi32(
            _mm256_cvtps_ph(_mm256_castsi256_ps(singles), _MM_FROUND_TO_NEAREST_INT));
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(singles, 16), splat(1));
    __m256i bias = _mm256_add_epi32(odd, splat(0x7fff));
    __m256i rounded = _mm256_srli_epi32(_mm256_add_epi32(singles, bias), 16);
    __m256i is_nan = _mm256_cmpgt_epi32(magnitude(singles, CS_F32), splat(cs_infinity(CS_F32)));
    return _mm256_blendv_epi8(rounded, splat(CS_BF16_NAN), is_nan);
}

AVX2_INLINE void store_halves(void *to, __m256i halves) {
    __m128i low = _mm256_castsi256_si128(halves), high = _mm256_extracti128_si256(halves, 1);
    _mm_storeu_si128(to, _mm_packus_epi32(low, high));
}

/* -1 in the lanes where `after` is `now` although `before` was not `already`, and 0 elsewhere. */
AVX2_INLINE __m256i became(__m256i after, uint64_t now, __m256i before, uint64_t already) {
    return _mm256_andnot_si256(_mm256_cmpeq_epi32(before, splat(already)),
                               _mm256_cmpeq_epi32(after, splat(now)));
}

/* cs_convert in each lane, for values `start` up to `end`. */
AVX2_INLINE void cast_run(char *to, cs_dtype to_dtype, const char *from, cs_dtype from_dtype,
                          size_t start, size_t end, bool clamp, cs_cast_counts *counts) {
    __m256i overflowed = splat(0), flushed = splat(0), clamping = splat(clamp);
    for (size_t i = start; i < end; i += LANES) {
        __m256i singles = load_as_f32(from + i * cs_float_size(from_dtype), from_dtype);
        void *target = to + i * cs_float_size(to_dtype);
        if (to_dtype == CS_F32) {
            _mm256_storeu_si256(target, singles);
            continue;
        }
        __m256i halves = narrow(singles, to_dtype);
        __m256i before = magnitude(singles, CS_F32), after = magnitude(halves, to_dtype);
        __m256i overflow = became(after, cs_infinity(to_dtype), before, cs_infinity(CS_F32));
        overflowed = _mm256_sub_epi32(overflowed, overflow);
        flushed = _mm256_sub_epi32(flushed, became(after, 0, before, 0));
        store_halves(target, _mm256_sub_epi32(halves, _mm256_and_si256(overflow, clamping)));
    }
    counts->overflowed += sum_lanes(overflowed);
    counts->flushed += sum_lanes(flushed);
}

/* Does the start of a cast between different dtypes, and returns how many values that was. It
 * leaves the last few, and all of a cast from or to F64. */
AVX2 static size_t cast_avx2(void *to, cs_dtype to_dtype, const void *from, cs_dtype from_dtype,
                             size_t count, bool clamp, cs_cast_counts *counts) {
    if (to_dtype == CS_F64 || from_dtype == CS_F64)
        return 0;
    size_t whole = count - count % LANES;
    for (size_t start = 0; start < whole; start += RUN) {
        size_t end = CS_MIN(start + RUN, whole);
#define CAST_IF(TO, FROM)                                                                          \
    if (to_dtype == (TO) && from_dtype == (FROM))                                                  \
        cast_run(to, TO, from, FROM, start, end, clamp, counts);
        CS_CASTS_WITHIN_32_BITS(CAST_IF)
#undef CAST_IF
    }
    return whole;
}

#endif

bool cs_cast_path_available(cs_cast_path path) {
#ifdef __x86_64__
    if (path == CS_CAST_VECTOR)
        return cs_avx2_available();
#endif
    return path == CS_CAST_PORTABLE;
}

/* Inlined with constant dtypes, which leaves no choice between them inside the loop. */
__attribute__((always_inline)) static inline void cast_each(char *to, cs_dtype to_dtype,
                                                            const char *from, cs_dtype from_dtype,
                                                            size_t start, size_t end, bool clamp,
                                                            cs_cast_counts *counts) {
    size_t to_size = cs_float_size(to_dtype), from_size = cs_float_size(from_dtype);
    cs_cast_counts total = *counts;
    for (size_t i = start; i < end; i++) {
        uint64_t bits = 0;
        memcpy(&bits, from + i * from_size, from_size);
        bits = cs_convert(bits, to_dtype, from_dtype, clamp, &total);
        memcpy(to + i * to_size, &bits, to_size);
    }
    *counts = total;
}

void cs_cast_on(cs_cast_path path, void *to, cs_dtype to_dtype, const void *from,
                cs_dtype from_dtype, int64_t count, bool clamp, cs_cast_counts *counts) {
    size_t start = 0, end = (size_t)count;
    if (count == 0)
        return;
    if (to_dtype == from_dtype) {
        memcpy(to, from, cs_dtype_bytes(to_dtype, count));
        return;
    }
#ifdef __x86_64__
    if (path == CS_CAST_VECTOR)
        start = cast_avx2(to, to_dtype, from, from_dtype, end, clamp, counts);
#else
    (void)path;
#endif
#define CAST_IF(TO, FROM)                                                                          \
    if (to_dtype == (TO) && from_dtype == (FROM))                                                  \
        cast_each(to, TO, from, FROM, start, end, clamp, counts);
    CS_CASTS(CAST_IF)
}

void cs_cast(void *to, cs_dtype to_dtype, const void *from, cs_dtype from_dtype, int64_t count,
             bool clamp, cs_cast_counts *counts) {
    cs_cast_path best = cs_cast_path_available(CS_CAST_VECTOR) ? CS_CAST_VECTOR : CS_CAST_PORTABLE;
    cs_cast_on(best, to, to_dtype, from, from_dtype, count, clamp, counts);
}
