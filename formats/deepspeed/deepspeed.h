/* DeepSpeed's ZeRO checkpoints. A tag's folder has a file of optimizer states for each rank, with
 * its partitions of the masters and moments, and model states that say what is in them. */
#ifndef CS_FORMATS_DEEPSPEED_H
#define CS_FORMATS_DEEPSPEED_H

#include "torch/torch.h"

/* What DeepSpeed leaves beside its tags. */
#define CS_DEEPSPEED_FILES "@(latest|latest_universal|zero_to_*.py)"

/* A tag's folder, or the folder whose `latest` names one. */
cs_probe cs_deepspeed_probe;
cs_opener cs_deepspeed_open;
/* For a torch.save file that is read on its own. Fails if it is DeepSpeed's and has only a part of
 * each weight, and tells `contents` if frozen weights were left out. Any other file passes. */
cs_status cs_deepspeed_check_file(cs_contents *contents, const cs_torch_archive *archive);

/* ---- store.c: tensors whose flat values are dealt out over the ranks' files ---- */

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

/* ---- The steps of opening. Their messages leave the file for the caller to name ---- */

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
