/* Tensors whose flat values are dealt out over the ranks' files. */
#ifndef CS_FORMATS_DEEPSPEED_STORE_H
#define CS_FORMATS_DEEPSPEED_STORE_H

#include "interface/format.h"
#include "torch/view.h"

/* A flat tensor of which every rank has one partition. */
typedef struct {
    cs_dtype dtype;
    cs_data_file *files; /* by rank */
    uint64_t offsets[];  /* of each rank's partition in its file */
} cs_zero_vector;

/* Element i of a tensor is on rank (skip + i) / share, at base + (skip + i) % share of that rank's
 * partition. Stages 1 and 2 cut a whole group into shares, so `skip` passes the tensors before this
 * one. Stage 3 cuts each tensor, so `base` does. */
typedef struct {
    const cs_zero_vector *vectors[CS_ROLE_COUNT];
    int64_t skip, share, base;
    cs_torch_view whole; /* if it has a file, the working values are here instead */
} cs_zero_place;

typedef struct {
    cs_store base; /* files: each rank's optimizer states, then each rank's model states */
    int ranks;
    cs_zero_place *places; /* by a tensor's origin */
    size_t place_count;
    cs_zero_vector **vectors;
    size_t vector_count;
} cs_zero_store;

/* The store belongs to `contents`. */
cs_status cs_zero_store_create(cs_zero_store **store, cs_contents *contents, int ranks);
/* The vector belongs to the store. Its dtype and offsets are the caller's to fill. */
cs_status cs_zero_store_add_vector(cs_zero_vector **vector, cs_zero_store *store,
                                   cs_data_file *files);
cs_status cs_zero_store_add_place(size_t *origin, cs_zero_store *store, const cs_zero_place *place);

#endif
