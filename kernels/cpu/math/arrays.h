/* Reading and writing arrays of any training dtype as vectors of floats. An array's last few values
 * go through the same vector code as the rest, so no result depends on its place. */
#ifndef CS_CPU_MATH_ARRAYS_H
#define CS_CPU_MATH_ARRAYS_H

#include "base/memory.h"
#include "cpu/math/vector.h"
#include "operations.h"

#define FOR_EACH_VECTOR(i, start, end) for (int64_t i = (start); (i) < (end); (i) += LANES)

INLINE size_t bytes_of(cs_dtype dtype, int64_t count) {
    return (size_t)count * (dtype == CS_F32 ? 4 : 2);
}

/* &array[index]. Like strchr, it serves constant arrays and others alike. */
INLINE void *element(const void *array, cs_dtype dtype, int64_t index) {
    return (char *)array + bytes_of(dtype, index);
}

INLINE floats load_whole(const void *from, cs_dtype dtype) {
    if (dtype == CS_F32) {
        floats wide;
        memcpy(&wide, from, sizeof wide);
        return wide;
    }
    halves narrow;
    memcpy(&narrow, from, sizeof narrow);
    return dtype == CS_BF16 ? from_bf16(narrow) : from_f16(narrow);
}

INLINE void store_whole(void *to, cs_dtype dtype, floats x) {
    if (dtype == CS_F32) {
        memcpy(to, &x, sizeof x);
        return;
    }
    halves narrow = dtype == CS_BF16 ? to_bf16(x) : to_f16(x);
    memcpy(to, &narrow, sizeof narrow);
}

__attribute__((cold, noinline, unused)) static floats load_part(const void *from, cs_dtype dtype,
                                                                int64_t count) {
    floats padded = {0};
    memcpy(&padded, from, bytes_of(dtype, count));
    return load_whole(&padded, dtype);
}

__attribute__((cold, noinline, unused)) static void store_part(void *to, cs_dtype dtype,
                                                               int64_t count, floats x) {
    floats padded;
    store_whole(&padded, dtype, x);
    memcpy(to, &padded, bytes_of(dtype, count));
}

/* The values from array[index] on, with zeros for those from array[end] on. */
INLINE floats load(const void *array, cs_dtype dtype, int64_t index, int64_t end) {
    const void *from = element(array, dtype, index);
    return end - index >= LANES ? load_whole(from, dtype) : load_part(from, dtype, end - index);
}

/* Rounds as cs_cast does, and leaves array[end] and beyond alone. */
INLINE void store(void *array, cs_dtype dtype, int64_t index, int64_t end, floats x) {
    if (end - index >= LANES)
        store_whole(element(array, dtype, index), dtype, x);
    else
        store_part(element(array, dtype, index), dtype, end - index, x);
}

INLINE void add_to(void *array, cs_dtype dtype, int64_t index, int64_t end, floats x) {
    store(array, dtype, index, end, load(array, dtype, index, end) + x);
}

/* Starts to fetch columns `start` up to `end` of a row a little below `row`. The processor does
 * not see that coming when a strip of columns is read. */
INLINE void fetch_ahead(const void *array, cs_dtype dtype, int64_t rows, int64_t width, int64_t row,
                        int64_t start, int64_t end) {
    const char *first = element(array, dtype, CS_MIN(row + 4, rows - 1) * width + start);
    for (size_t offset = 0; offset < bytes_of(dtype, end - start); offset += 64)
        __builtin_prefetch(first + offset);
}

/* Copies [rows, width] values between any two dtypes. A `from_stride` of 0 repeats one row. */
static inline void convert_rows(void *to, cs_dtype to_dtype, int64_t to_stride, const void *from,
                                cs_dtype from_dtype, int64_t from_stride, int64_t rows,
                                int64_t width) {
    for (int64_t row = 0; row < rows; row++) {
        void *target = element(to, to_dtype, row * to_stride);
        const void *source = element(from, from_dtype, row * from_stride);
        FOR_EACH_VECTOR (i, 0, width) {
            store(target, to_dtype, i, width, load(source, from_dtype, i, width));
        }
    }
}

/* A [rows, columns] operand in fp32: itself if it is already, or else a copy in `space`. */
static inline cs_operand widened(float *space, cs_operand operand, cs_dtype dtype, int64_t rows,
                                 int64_t columns) {
    if (dtype == CS_F32)
        return operand;
    int64_t height = operand.transposed ? columns : rows;
    int64_t width = operand.transposed ? rows : columns;
    convert_rows(space, CS_F32, width, operand.data, dtype, operand.stride, height, width);
    return (cs_operand){space, width, operand.transposed};
}

/* ---- Functions of each lane, good to a few units in the last place. A NaN gives a NaN. ---- */

/* The coefficients start with that of the highest power. */
INLINE floats polynomial(floats x, const float *coefficients, size_t count) {
    floats sum = splat(coefficients[0]);
#pragma GCC unroll 16
    for (size_t i = 1; i < count; i++)
        sum = multiply_add(sum, x, splat(coefficients[i]));
    return sum;
}

/* 2^n e^r, where x = n ln 2 + r. It is 0 below -87.7, and infinite above 88.4. */
INLINE floats exponential(floats x) {
    static const float taylor[] = {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
    const float ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
    /* Adding this rounds to a whole number, and leaves 2^n's exponent field in the low bits. */
    const float rounder = 0x1.8p23f + 127;
    x = smaller(splat(89), larger(splat(-88), x));
    floats rounded = multiply_add(x, splat((float)M_LOG2E), splat(rounder)), n = rounded - rounder;
    floats r = multiply_add(n, splat(-ln2_low), multiply_add(n, splat(-ln2_high), x));
    return polynomial(r, taylor, CS_LENGTH(taylor)) * (floats)((words)rounded << 23);
}

/* What to subtract from a softmax's scores, so that scores of -infinity alone sum to 0. */
INLINE float finite_shift(float largest) {
    return largest == -INFINITY ? 0 : largest;
}

typedef struct {
    floats value, slope;
} curve;

/* 1 / (1 + e^-x), from the side on which nothing overflows or cancels. */
INLINE curve logistic(floats x) {
    floats odds = exponential(-absolute(x)), upper = 1 / (1 + odds), lower = odds * upper;
    return (curve){choose(x < 0, lower, upper), lower * upper};
}

/* cap * tanh(x / cap), and a NaN for an infinity. Near 0, where the quotient of exponentials would
 * cancel, the series serves. */
INLINE floats soft_capped(floats x, float cap) {
    static const float taylor[] = {
        21844.f / 6081075, -1382.f / 155925, 62.f / 2835, -17.f / 315, 2.f / 15, -1.f / 3, 1};
    floats u = absolute(x) * (1 / cap), decay = exponential(-2 * u);
    floats far = choose(x < 0, splat(-cap), splat(cap)) * (1 - decay) / (1 + decay);
    return choose(u < 0.4f, x * polynomial(u * u, taylor, CS_LENGTH(taylor)), far) + 0 * x;
}

/* The slope of that, from its result. A cap of 0 is none. */
INLINE floats cap_slope(floats capped, float cap) {
    if (cap == 0)
        return splat(1);
    floats tangent = capped * (1 / cap);
    return 1 - tangent * tangent;
}

/* The standard normal distribution function. Its tail beyond a is e^(-a^2 / 2) t P(t), where
 * t = 1 / (1 + a / 4), and P is fitted for the least relative error up to a = 13.5. */
INLINE curve normal_distribution(floats x) {
    static const float fit[] = {0.0262973234f, -0.155645505f, 0.302094966f,
                                -0.212769836f, 0.206711903f,  0.0307523757f,
                                0.104323536f,  0.0984325483f, 0.0998026729f};
    floats bell = exponential(-0.5f * x * x);
    floats t = 1 / multiply_add(absolute(x), splat(0.25f), splat(1));
    floats tail = bell * t * polynomial(t, fit, CS_LENGTH(fit));
    return (curve){choose(x < 0, tail, 1 - tail), bell * (float)(M_2_SQRTPI * M_SQRT1_2 / 2)};
}

typedef struct {
    uint64_t key;
    uint32_t threshold;
    float gain;
} dropout_row;

INLINE dropout_row dropout_row_of(const cs_dropout *dropout, int64_t row, int64_t head) {
    return (dropout_row){cs_dropout_row(dropout, row, head), cs_dropout_threshold(dropout),
                         1 / (1 - dropout->rate)};
}

/* What dropout multiplies the values from `column` on by. */
INLINE floats dropout_factors(dropout_row row, int64_t column) {
    if (row.threshold == 0)
        return splat(row.gain);
    mask kept;
    /* Kept as a loop, it becomes one pass of vector code. */
#pragma GCC unroll 1
    for (uint32_t lane = 0; lane < LANES; lane++)
        kept[lane] = -cs_dropout_keeps(row.key, (uint32_t)column + lane, row.threshold);
    return choose(kept, splat(row.gain), splat(0));
}

#endif
