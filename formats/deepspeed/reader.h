/* The steps of opening a ZeRO checkpoint. Their messages leave the file for the caller to name. */
#ifndef CS_FORMATS_DEEPSPEED_READER_H
#define CS_FORMATS_DEEPSPEED_READER_H

#include "deepspeed/store.h"
#include "torch/archive.h"

/* What the files of all ranks must agree on. */
typedef struct {
    int stage;
    int64_t ranks;
    size_t groups;
    bool has_moments; /* for every group */
    int64_t updates;  /* Adam's step, or 0 */
} cs_zero_outline;

/* A parameter group; in stage 3, a sub-group. */
typedef struct {
    cs_zero_vector *vectors[CS_ROLE_COUNT];
    int64_t share;  /* the length of rank 0's partition */
    int64_t length; /* what the parameters take up: in stage 3 of each rank, else of all together */
} cs_zero_group;

typedef struct {
    cs_zero_store *store;
    cs_catalog *catalog;
    cs_zero_outline outline;
    cs_zero_group *groups;
    cs_torch_archive optimizer, model; /* rank 0's */
    size_t first_frozen, frozen_count; /* in stage 3, their vectors among the store's */
} cs_zero_reader;

/* ---- optimizer_states.c ---- */

const cs_py *cs_zero_optimizer_entry(const cs_torch_archive *optimizer, const char *key);
cs_status cs_zero_read_outline(cs_zero_outline *outline, const cs_torch_archive *optimizer);
/* Sets up the groups from rank 0's file, apart from their lengths. */
cs_status cs_zero_read_groups(cs_zero_reader *reader);
/* Checks a rank's file against rank 0's and the groups' lengths, and records its partitions. */
cs_status cs_zero_read_partitions(cs_zero_reader *reader, const cs_torch_archive *optimizer,
                                  int rank);
/* A partition must be a tensor of one dimension, without gaps. */
cs_status cs_zero_view_partition(cs_torch_view *view, const cs_torch_archive *archive,
                                 const cs_py *tensor);

/* ---- model_states.c ---- */

/* Whether they were saved with exclude_frozen_parameters. Before stage 2, nothing shows it. */
bool cs_zero_omits_frozen(const cs_torch_archive *model, int64_t stage);
/* Fills the catalog, and the groups' lengths. */
cs_status cs_zero_list_tensors(cs_zero_reader *reader);
/* Stage 3: records a rank's partitions of the frozen parameters. */
cs_status cs_zero_read_frozen(cs_zero_reader *reader, const cs_torch_archive *model, int rank);

#endif
