#include "base/crc32c.h"

#include "base/memory.h"

#include <isa-l/crc.h>

uint32_t cs_crc_extend(uint32_t remainder, const void *data, size_t size) {
    for (const unsigned char *bytes = data; size > 0;) {
        size_t step = CS_MIN(size, 1024 * CS_MIB); /* ISA-L counts in int */
        remainder = crc32_iscsi((unsigned char *)bytes, (int)step, remainder);
        bytes += step;
        size -= step;
    }
    return remainder;
}

/* factors[i][n] appends n * 256^i zero bytes. */
static uint32_t factors[8][256];

static void fill_factors(void) {
    for (int i = 0; i < 8; i++) {
        uint32_t step = cs_crc_zeros_factor((uint64_t)1 << (8 * i));
        factors[i][0] = CS_CRC_ONE;
        for (int n = 1; n < 256; n++)
            factors[i][n] = cs_crc_multiply(factors[i][n - 1], step);
    }
}

uint32_t cs_crc_shift(uint32_t remainder, uint64_t bytes) {
    static pthread_once_t filled = PTHREAD_ONCE_INIT;
    pthread_once(&filled, fill_factors);
    for (int i = 0; bytes != 0; i++, bytes >>= 8)
        if (bytes & 0xff)
            remainder = cs_crc_multiply(remainder, factors[i][bytes & 0xff]);
    return remainder;
}

uint32_t cs_crc_part(const void *data, size_t size, uint64_t bytes_after) {
    return cs_crc_shift(cs_crc_extend(0, data, size), bytes_after);
}

uint32_t cs_crc_finish(uint32_t remainder, uint64_t size) {
    return ~(remainder ^ cs_crc_shift(~0u, size));
}

uint32_t cs_crc32c(const void *data, size_t size) {
    return ~cs_crc_extend(~0u, data, size);
}
