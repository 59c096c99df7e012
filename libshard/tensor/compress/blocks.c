#include "tensor/compress/blocks.h"

#include "base/dtype.h"
#include "base/memory.h"

int64_t cs_block_end(const cs_striping *striping, int64_t element) {
    int64_t stripe = CS_STRIPE_LENGTH / (cs_dtype_bits(striping->dtype) == 64 ? 2 : 1);
    cs_runs runs = cs_runs_of(striping->box, striping->shape, (cs_range){element, element + 1}, 0);
    int64_t place = cs_runs_peek(&runs).begin;
    cs_range rest = {place, CS_MIN((place / stripe + 1) * stripe, cs_shape_count(striping->shape))};
    return cs_box_overlap(striping->box, striping->shape, rest).end;
}

uint64_t cs_block_count(const cs_striping *striping) {
    int64_t elements = cs_box_count(striping->box, striping->shape->ndim);
    uint64_t count = 0;
    for (int64_t element = 0; element < elements; element = cs_block_end(striping, element))
        count++;
    return count;
}
