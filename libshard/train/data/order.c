#include "train/data/order.h"

#include "random.h"

/* Narrower halves would make some orders of a few samples likelier than others. */
enum { ROUNDS = 8, LEAST_HALF_BITS = 4 };

/* Keeps the order apart from whatever else the seed decides. */
#define ORDER_STREAM 0x6f72646572u

/* A Feistel network: a keyed permutation of the numbers of 2 * `half_bits` bits. */
static uint64_t permute(uint64_t value, int half_bits, uint64_t key) {
    uint64_t mask = ((uint64_t)1 << half_bits) - 1;
    uint64_t left = value >> half_bits, right = value & mask;
    for (uint64_t round = 0; round < ROUNDS; round++) {
        uint64_t mixed = left ^ (cs_random(cs_random(key, round), right) & mask);
        left = right;
        right = mixed;
    }
    return left << half_bits | right;
}

int64_t cs_shuffled_sample(int64_t position, int64_t samples, uint64_t seed) {
    uint64_t key = cs_random(cs_random(seed, ORDER_STREAM), (uint64_t)(position / samples));
    int half_bits = LEAST_HALF_BITS;
    while ((samples - 1) >> half_bits >> half_bits != 0)
        half_bits++;
    /* Following a cycle until it comes back into range permutes the range. */
    uint64_t sample = (uint64_t)(position % samples);
    do
        sample = permute(sample, half_bits, key);
    while (sample >= (uint64_t)samples);
    return (int64_t)sample;
}
