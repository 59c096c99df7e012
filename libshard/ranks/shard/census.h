/* Fingerprints of tensors that are spread over the ranks, and whether their replicas agree, from
 * what each rank says of its own part. No tensor data is sent. */
#ifndef CS_SHARD_CENSUS_H
#define CS_SHARD_CENSUS_H

#include "ranks/comm/group.h"
#include "stream/slab.h"
#include "tensor/catalog.h"

typedef struct {
    uint32_t remainder; /* of the whole tensor */
    uint32_t imbalance; /* 0 if all copies are equal */
} cs_census_entry;

typedef struct {
    cs_group *group;
    const cs_catalog *catalog;
    cs_census_entry *entries;
    size_t count;
    pthread_mutex_t lock;
} cs_census;

/* A zeroed census may be freed. */
cs_status cs_census_begin(cs_census *census, cs_group *group, const cs_catalog *catalog,
                          size_t count);
void cs_census_free(cs_census *census);
/* Counts a slab of this rank's local part of tensor `index` towards an entry. Any thread may call
 * it. `scratch` is as large as the slab. */
void cs_census_add(cs_census *census, size_t entry, size_t index, const cs_slab *slab,
                   void *scratch);
/* Collective. Completes every entry, on every rank. */
cs_status cs_census_combine(cs_census *census);
/* Fails if the entry's replicas differ. */
cs_status cs_census_check(const cs_census *census, size_t entry, size_t index, cs_role role);

#endif
