/* The order in which a run visits the samples. */
#ifndef CS_DATA_ORDER_H
#define CS_DATA_ORDER_H

#include <stdint.h>

/* The sample at `position`, where every epoch of `samples` positions is a new permutation. */
int64_t cs_shuffled_sample(int64_t position, int64_t samples, uint64_t seed);

#endif
