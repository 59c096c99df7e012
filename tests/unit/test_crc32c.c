#include "base/crc32c.h"
#include "base/memory.h"
#include "support.h"

/* The definition, one bit at a time. */
static uint32_t reference_crc(const unsigned char *data, size_t size) {
    uint32_t crc = 0xffffffff;
    for (size_t i = 0; i < size; i++) {
        crc ^= data[i];
        for (int bit = 0; bit < 8; bit++)
            crc = crc & 1 ? crc >> 1 ^ 0x82f63b78 : crc >> 1;
    }
    return ~crc;
}

Test(crc32c, gives_the_standard_check_value) {
    cr_assert_eq(cs_crc32c("123456789", 9), 0xe3069283);
    cr_assert_eq(cs_crc32c("", 0), 0);
    cr_assert_eq(cs_crc_finish(0, 0), 0);
}

Test(crc32c, matches_the_definition_at_any_length_and_alignment) {
    unsigned char data[1100];
    uint64_t seed = 1;
    random_fill(&seed, data, sizeof data);
    for (size_t size = 0; size + 16 <= sizeof data; size++) {
        const unsigned char *start = data + random_below(&seed, 16);
        cr_assert_eq(cs_crc32c(start, size), reference_crc(start, size), "%zu bytes", size);
    }
}

Test(crc32c, parts_combine_in_any_order) {
    enum { PARTS = 13 }; /* a prime, so that every stride visits every part */
    static unsigned char data[PARTS * 20000];
    uint64_t seed = 2;
    random_fill(&seed, data, sizeof data);
    for (int stride = 1; stride < PARTS; stride++) {
        size_t starts[PARTS + 1] = {0};
        for (int i = 0; i < PARTS; i++) /* a mix of empty, short and long parts */
            starts[i + 1] = starts[i] + (size_t)random_below(&seed, i % 3 ? 20000 : 3);
        size_t size = starts[PARTS];

        uint32_t remainder = 0;
        for (int turn = 1; turn <= PARTS; turn++) {
            int i = turn * stride % PARTS;
            remainder ^=
                cs_crc_part(data + starts[i], starts[i + 1] - starts[i], size - starts[i + 1]);
        }
        cr_assert_eq(cs_crc_finish(remainder, size), reference_crc(data, size), "stride %d",
                     stride);
    }
}

Test(crc32c, a_shift_appends_zeros) {
    static const unsigned char zeros[70000];
    const size_t sizes[] = {0, 1, 255, 256, 257, 65535, 65536, sizeof zeros};
    uint32_t remainder = cs_crc_extend(0, "coloshard", 9);
    for (size_t i = 0; i < CS_LENGTH(sizes); i++)
        cr_assert_eq(cs_crc_shift(remainder, sizes[i]), cs_crc_extend(remainder, zeros, sizes[i]),
                     "%zu zeros", sizes[i]);
}

Test(crc32c, shifts_far_beyond_4_gib_add_up_and_match_the_device_arithmetic) {
    uint64_t seed = 3;
    for (int round = 0; round < 100; round++) {
        uint32_t remainder = (uint32_t)random_next(&seed);
        uint64_t a = random_next(&seed) >> 1, b = random_next(&seed) >> (1 + round % 40);
        uint32_t shifted = cs_crc_shift(remainder, a + b);
        cr_assert_eq(shifted, cs_crc_shift(cs_crc_shift(remainder, a), b));
        cr_assert_eq(shifted, cs_crc_multiply(remainder, cs_crc_zeros_factor(a + b)));
    }
}
