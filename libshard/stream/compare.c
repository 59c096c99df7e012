#include "stream/compare.h"

#include "base/dtype.h"
#include "base/memory.h"
#include "cpu/cast.h"

#include <math.h>
#include <string.h>

#define BATCH 512

void cs_mismatch_add(cs_mismatch *total, cs_mismatch more) {
    total->elements += more.elements;
    if (isnan(more.largest) || more.largest > total->largest)
        total->largest = more.largest;
}

float cs_fp8_value(int code, cs_dtype dtype) {
    if (dtype == CS_F8_E8M0 || dtype == CS_U8)
        return code == 0xff ? NAN : ldexpf(1, code - 127);
    bool has_one_zero = dtype == CS_F8_E4M3FNUZ || dtype == CS_F8_E5M2FNUZ;
    int fraction_bits = dtype == CS_F8_E4M3 || dtype == CS_F8_E4M3FNUZ ? 3 : 2;
    int bias = (1 << (6 - fraction_bits)) - 1 + has_one_zero;
    int magnitude = code & 0x7f, one = 1 << fraction_bits;
    int exponent = magnitude / one, fraction = magnitude % one;
    float value = ldexpf((float)(exponent > 0 ? one + fraction : fraction),
                         CS_MAX(exponent, 1) - bias - fraction_bits);
    if (has_one_zero ? code == 0x80 : magnitude == 0x7f)
        value = NAN;
    else if (dtype == CS_F8_E5M2 && exponent == 31)
        value = fraction == 0 ? INFINITY : NAN;
    return code & 0x80 ? -value : value;
}

/* A long double holds any 64-bit integer exactly. */
static long double value_at(const void *data, cs_dtype dtype, int64_t i) {
    switch (dtype) {
    case CS_BOOL:
    case CS_U8: return ((const uint8_t *)data)[i];
    case CS_I8: return ((const int8_t *)data)[i];
    case CS_U16: return ((const uint16_t *)data)[i];
    case CS_I16: return ((const int16_t *)data)[i];
    case CS_U32: return ((const uint32_t *)data)[i];
    case CS_I32: return ((const int32_t *)data)[i];
    case CS_U64: return ((const uint64_t *)data)[i];
    case CS_I64: return ((const int64_t *)data)[i];
    case CS_F64: return ((const double *)data)[i];
    default: return cs_fp8_value(((const uint8_t *)data)[i], dtype);
    }
}

static bool is_real(cs_dtype dtype) {
    return dtype != CS_C64 && cs_dtype_fills_bytes(dtype, 1);
}

static bool same_bits(const unsigned char *a, const unsigned char *b, int bits, int64_t i) {
    if (bits % 8 == 0)
        return memcmp(a + i * bits / 8, b + i * bits / 8, (size_t)bits / 8) == 0;
    for (int64_t bit = i * bits; bit < (i + 1) * bits; bit++)
        if ((a[bit / 8] ^ b[bit / 8]) >> (bit % 8) & 1)
            return false;
    return true;
}

static bool is_close(long double a, long double b, cs_tolerance tolerance) {
    if (!isfinite(a) || !isfinite(b))
        return a == b || (isnan(a) && isnan(b));
    return fabsl(a - b) <= tolerance.atol + tolerance.rtol * fabsl(b);
}

typedef struct {
    const void *data;
    cs_dtype dtype;
} values;

static values widen(double wide[BATCH], values narrow, int64_t count) {
    if (!cs_dtype_is_castable(narrow.dtype))
        return narrow;
    cs_cast(wide, CS_F64, narrow.data, narrow.dtype, count, false, &(cs_cast_counts){0});
    return (values){wide, CS_F64};
}

static void compare_batch(cs_mismatch *mismatch, values a, values b, int64_t count,
                          cs_tolerance tolerance) {
    bool same_dtype = a.dtype == b.dtype, real = is_real(a.dtype) && is_real(b.dtype);
    if (same_dtype && memcmp(a.data, b.data, cs_dtype_bytes(a.dtype, count)) == 0)
        return;
    double a_buffer[BATCH], b_buffer[BATCH];
    values a_wide = widen(a_buffer, a, count), b_wide = widen(b_buffer, b, count);
    if (!same_dtype && a_wide.dtype == b_wide.dtype &&
        memcmp(a_wide.data, b_wide.data, cs_dtype_bytes(a_wide.dtype, count)) == 0)
        return;

    bool by_bits = same_dtype && tolerance.atol == 0 && tolerance.rtol == 0;
    for (int64_t i = 0; i < count; i++) {
        if (same_dtype && same_bits(a.data, b.data, cs_dtype_bits(a.dtype), i))
            continue;
        long double x = real ? value_at(a_wide.data, a_wide.dtype, i) : NAN;
        long double y = real ? value_at(b_wide.data, b_wide.dtype, i) : NAN;
        if (by_bits || !real || !is_close(x, y, tolerance))
            cs_mismatch_add(mismatch, (cs_mismatch){1, (double)fabsl(x - y)});
    }
}

void cs_compare(cs_mismatch *mismatch, const void *a, cs_dtype a_dtype, const void *b,
                cs_dtype b_dtype, int64_t count, cs_tolerance tolerance) {
    for (int64_t done = 0; done < count; done += BATCH)
        compare_batch(mismatch, (values){(const char *)a + cs_dtype_bytes(a_dtype, done), a_dtype},
                      (values){(const char *)b + cs_dtype_bytes(b_dtype, done), b_dtype},
                      CS_MIN(BATCH, count - done), tolerance);
}
