/* The fingerprints of tensors that are spread over the ranks, and whether their replicas agree.
 * Each rank checksums its own part, and only the checksums are sent. */
#ifndef CS_SHARD_FINGERPRINTS_H
#define CS_SHARD_FINGERPRINTS_H

#include "ranks/comm/group.h"
#include "stream/slab.h"
#include "tensor/catalog.h"

typedef struct {
    uint32_t remainder; /* of the whole tensor */
    uint32_t imbalance; /* 0 if all copies are equal */
} cs_partial_fingerprint;

typedef struct {
    cs_group *group;
    const cs_catalog *catalog;
    cs_partial_fingerprint *entries;
    size_t count;
    pthread_mutex_t lock;
} cs_fingerprints;

/* Zeroed fingerprints may be freed. */
cs_status cs_fingerprints_begin(cs_fingerprints *fingerprints, cs_group *group,
                                const cs_catalog *catalog, size_t count);
void cs_fingerprints_free(cs_fingerprints *fingerprints);
/* Counts a slab of this rank's local part of tensor `index` towards an entry. Any thread may call
 * it. `scratch` is as large as the slab. */
void cs_fingerprints_add(cs_fingerprints *fingerprints, size_t entry, size_t index,
                         const cs_slab *slab, void *scratch);
/* Collective. Completes every entry, on every rank. */
cs_status cs_fingerprints_combine(cs_fingerprints *fingerprints);
/* Fails if the entry's replicas differ. */
cs_status cs_fingerprints_check(const cs_fingerprints *fingerprints, size_t entry, size_t index,
                                cs_role role);

#endif
