#include "ranks/shard/fingerprints.h"

#include "base/crc32c.h"
#include "base/memory.h"

cs_status cs_fingerprints_begin(cs_fingerprints *fingerprints, cs_group *group,
                                const cs_catalog *catalog, size_t count) {
    *fingerprints = (cs_fingerprints){
        .group = group, .catalog = catalog, .count = count, .lock = PTHREAD_MUTEX_INITIALIZER};
    return CS_NEW(fingerprints->entries, count);
}

void cs_fingerprints_free(cs_fingerprints *fingerprints) {
    free(fingerprints->entries);
    fingerprints->entries = NULL;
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

void cs_fingerprints_add(cs_fingerprints *fingerprints, size_t entry, size_t index,
                         const cs_slab *slab, void *scratch) {
    const cs_shape *shape = &fingerprints->catalog->tensors[index].shape;
    cs_holding holding;
    cs_catalog_holding(&holding, fingerprints->catalog, index, fingerprints->group->rank);
    for (const cs_held_box *box = holding.boxes; box < holding.boxes + holding.count; box++) {
        cs_slice slice;
        if (!cs_slab_slice(&slice, slab, &box->local))
            continue;
        uint32_t remainder = cs_box_remainder(&box->global, shape, slice.part, slab->dtype,
                                              cs_slice_pack(&slice, slab, scratch));
        uint32_t imbalance = imbalance_of(remainder, box->copy, box->copies);
        pthread_mutex_lock(&fingerprints->lock);
        fingerprints->entries[entry].remainder ^= box->copy == 0 ? remainder : 0;
        fingerprints->entries[entry].imbalance ^= imbalance;
        pthread_mutex_unlock(&fingerprints->lock);
    }
}

cs_status cs_fingerprints_combine(cs_fingerprints *fingerprints) {
    return cs_group_xor(fingerprints->group, (uint32_t *)fingerprints->entries,
                        fingerprints->count * (sizeof *fingerprints->entries / sizeof(uint32_t)));
}

cs_status cs_fingerprints_check(const cs_fingerprints *fingerprints, size_t entry, size_t index,
                                cs_role role) {
    if (fingerprints->entries[entry].imbalance == 0)
        return CS_OK;
    return cs_fail(CS_DAMAGED, "the replicas of %s (%s) differ between ranks",
                   fingerprints->catalog->tensors[index].name, cs_role_name(role));
}
