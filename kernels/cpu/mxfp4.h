/* Decoding MXFP4 in host memory. */
#ifndef CS_CPU_MXFP4_H
#define CS_CPU_MXFP4_H

#include <stdbool.h>
#include <stdint.h>

/* Gives `to[i]` the bf16 of one of the two E2M1 codes in `pairs[i]`, times 2^(scales[i] - 127).
 * That needs no rounding, though it may be infinite. */
void cs_mxfp4_decode(uint16_t *to, const uint8_t *pairs, bool high_nibbles, const uint8_t *scales,
                     int64_t count);

#endif
