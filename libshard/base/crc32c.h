/* CRC-32C of a message whose parts arrive in any order, on any thread or rank.
 *
 * A "remainder" is the CRC without its initial and final inversion. It is linear: the remainder
 * of a message is the XOR of its parts' remainders, each shifted past the bytes that follow it. */
#ifndef CS_BASE_CRC32C_H
#define CS_BASE_CRC32C_H

#include "base/inline.h"

#include <stddef.h>
#include <stdint.h>

/* The remainder of a message that had `remainder`, with `data` appended. Start from 0. */
uint32_t cs_crc_extend(uint32_t remainder, const void *data, size_t size);
/* Likewise with `bytes` zeros appended, in constant time. */
uint32_t cs_crc_shift(uint32_t remainder, uint64_t bytes);
/* What `data` adds to the remainder of a message in which `bytes_after` more follow it. */
uint32_t cs_crc_part(const void *data, size_t size, uint64_t bytes_after);
/* The standard CRC-32C of a message of `size` bytes with that remainder. */
uint32_t cs_crc_finish(uint32_t remainder, uint64_t size);

uint32_t cs_crc32c(const void *data, size_t size);

/* ---- Arithmetic modulo the polynomial, for host and device code alike. Polynomials are
 * bit-reflected: the top bit is the coefficient of x^0. ---- */

#define CS_CRC_ONE 0x80000000u

CS_INLINE uint32_t cs_crc_times_x(uint32_t a) {
    return (a >> 1) ^ (0x82f63b78u & (0u - (a & 1)));
}

CS_INLINE uint32_t cs_crc_multiply(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (; a != 0; a <<= 1, b = cs_crc_times_x(b))
        product ^= b & (0u - (a >> 31));
    return product;
}

/* x^(8 * bytes): multiplying a remainder by it appends that many zero bytes to the message. */
CS_INLINE uint32_t cs_crc_zeros_factor(uint64_t bytes) {
    uint32_t factor = CS_CRC_ONE;
    for (uint32_t square = CS_CRC_ONE >> 8; bytes != 0; bytes >>= 1) {
        if (bytes & 1)
            factor = cs_crc_multiply(factor, square);
        square = cs_crc_multiply(square, square);
    }
    return factor;
}

#endif
