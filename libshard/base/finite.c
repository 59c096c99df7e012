#include "base/finite.h"

#include <string.h>

/* A value is not finite just if all the bits of its exponent are set, and only then does adding 1
 * to the exponent carry into the sign's place. That tests all the values in a word at once. */
bool cs_all_finite(const void *values, cs_dtype dtype, int64_t count) {
    uint64_t exponents = dtype == CS_F32    ? 0x7f8000007f800000
                         : dtype == CS_BF16 ? 0x7f807f807f807f80
                                            : 0x7c007c007c007c00;
    uint64_t ones = exponents & ~(exponents << 1), sums = 0, word;
    const char *bytes = values;
    size_t size = cs_dtype_bytes(dtype, count), at = 0;
    for (; at + sizeof word <= size; at += sizeof word) {
        memcpy(&word, bytes + at, sizeof word);
        sums |= (word & exponents) + ones;
    }
    word = 0;
    memcpy(&word, bytes + at, size - at);
    sums |= (word & exponents) + ones;
    return (sums & exponents << 1 & ~exponents) == 0;
}
