#include "ranks/shard/census.h"

#include "base/crc32c.h"
#include "base/memory.h"

cs_status cs_census_begin(cs_census *census, cs_group *group, const cs_catalog *catalog,
                          size_t count) {
    *census = (cs_census){
        .group = group, .catalog = catalog, .count = count, .lock = PTHREAD_MUTEX_INITIALIZER};
    return CS_NEW(census->entries, count);
}

void cs_census_free(cs_census *census) {
    free(census->entries);
    census->entries = NULL;
}

/* Copy number c adds its remainder shifted by c, and the original adds its own shifted by every
 * such c. Over all ranks these cancel just if the copies equal the original. */
static uint32_t imbalance_of(uint32_t remainder, int copy, int copies) {
    if (copy > 0)
        return cs_crc_shift(remainder, (uint64_t)copy);
    uint32_t sum = 0;
    for (int other = 1; other < copies; other++)
        sum = cs_crc_shift(sum ^ remainder, 1);
    return sum;
}

void cs_census_add(cs_census *census, size_t entry, size_t index, const cs_slab *slab,
                   void *scratch) {
    const cs_shape *shape = &census->catalog->tensors[index].shape;
    cs_holding holding;
    cs_catalog_holding(&holding, census->catalog, index, census->group->rank);
    for (const cs_held_box *box = holding.boxes; box < holding.boxes + holding.count; box++) {
        cs_slice slice;
        if (!cs_slab_slice(&slice, slab, &box->local))
            continue;
        uint32_t remainder = cs_box_remainder(&box->global, shape, slice.part, slab->dtype,
                                              cs_slice_pack(&slice, slab, scratch));
        uint32_t imbalance = imbalance_of(remainder, box->copy, box->copies);
        pthread_mutex_lock(&census->lock);
        census->entries[entry].remainder ^= box->copy == 0 ? remainder : 0;
        census->entries[entry].imbalance ^= imbalance;
        pthread_mutex_unlock(&census->lock);
    }
}

cs_status cs_census_combine(cs_census *census) {
    return cs_group_xor(census->group, (uint32_t *)census->entries,
                        census->count * (sizeof *census->entries / sizeof(uint32_t)));
}

cs_status cs_census_check(const cs_census *census, size_t entry, size_t index, cs_role role) {
    if (census->entries[entry].imbalance == 0)
        return CS_OK;
    return cs_fail(CS_DAMAGED, "the replicas of %s (%s) differ between ranks",
                   census->catalog->tensors[index].name, cs_role_name(role));
}
