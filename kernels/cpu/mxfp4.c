#include "cpu/mxfp4.h"

#include "convert.h"

#include <math.h>

#define BIAS 127
#define SIGN 8 /* of a code, above its magnitude: 0, 0.5, 1, 1.5, 2, 3, 4 or 6 */
#define FRACTION_BITS 7

/* Whether the scale keeps every code's value among bf16's normal numbers. */
static bool is_moderate(uint8_t scale) {
    return scale >= 2 && scale <= 252;
}

/* From magnitude 2 on, a code has two bits of exponent and one of fraction, which need only be
 * moved to their places and added to the scale. Magnitude 1 is the power of two below those. It has
 * no table and no branch, so that compilers make vector code of it. */
static uint16_t decode_moderate(uint16_t code, uint16_t scale) {
    uint16_t magnitude = code % SIGN, half = (uint16_t)((scale - 1) << FRACTION_BITS);
    uint16_t above = (uint16_t)(magnitude << (FRACTION_BITS - 1));
    uint16_t bits = (uint16_t)(half + (magnitude == 1 ? 0 : above));
    return (uint16_t)((code & SIGN) << 12 | (magnitude == 0 ? 0 : bits));
}

static uint16_t decode_any(uint16_t code, int scale) {
    static const float magnitudes[SIGN] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    float value = ldexpf(magnitudes[code % SIGN], scale - BIAS);
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (uint16_t)((uint32_t)(code & SIGN) << 12 | cs_f32_to_bf16(bits));
}

void cs_mxfp4_decode(uint16_t *restrict to, const uint8_t *restrict pairs, bool high_nibbles,
                     const uint8_t *restrict scales, int64_t count) {
    uint8_t has_extremes = 0;
    for (int64_t i = 0; i < count; i++) {
        to[i] = decode_moderate(high_nibbles ? pairs[i] / 16 : pairs[i] % 16, scales[i]);
        has_extremes |= !is_moderate(scales[i]);
    }
    for (int64_t i = 0; has_extremes && i < count; i++)
        if (!is_moderate(scales[i]))
            to[i] = decode_any(high_nibbles ? pairs[i] / 16 : pairs[i] % 16, scales[i]);
}
