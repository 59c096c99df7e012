/* What a .metadata says. Its pickle takes about as much memory as the parts that are made of it, so
 * it is boiled down to this list, and freed, before any piece is opened. */
#ifndef CS_FORMATS_DCP_METADATA_H
#define CS_FORMATS_DCP_METADATA_H

#include "torch/torch.h"

#define CS_DCP_METADATA ".metadata"

typedef struct {
    uint32_t leaf, file;    /* of the state dict, and among this folder's */
    int64_t offset, length; /* of its archive in that file */
    size_t first_offset;    /* where the listing's `offsets` have its place in the tensor */
    int ndim;               /* -1 if it has no place */
} cs_dcp_piece;

typedef struct {
    cs_state_dict *state;
    const char *folder;
    cs_problems *problems;
    size_t first_leaf, first_file; /* of this folder */
    cs_names files;
    bool *is_bad; /* by file: it has been reported */
    cs_dcp_piece *pieces;
    int64_t *offsets;
    size_t piece_count, offset_count;
} cs_dcp_listing;

/* Adds the folder's leaves, without their parts, and its files to the state dict. The caller frees
 * `listing` even after a failure. */
cs_status cs_dcp_list(cs_dcp_listing *listing, cs_state_dict *state, const char *folder,
                      cs_problems *problems);
void cs_dcp_listing_free(cs_dcp_listing *listing);

#endif
