/* Values that a state dict holds twice: as another rank's replica, or as the fp32 master that a
 * weight was rounded from.
 *
 * A replica that differs means that the ranks had drifted apart, or are of different saves. A
 * master that differs means that an optimizer's unnamed state has been given to the wrong weight.
 * Opening may compare samples. A pass compares each copy whole before it first reads those values,
 * in any role for a replica and in the optimizer's roles for a master, so it fails before anything
 * is committed, and costs nothing for what it does not read. */
#ifndef CS_FORMATS_TORCH_COPIES_H
#define CS_FORMATS_TORCH_COPIES_H

#include "torch/torch.h"

/* Values that lie side by side in one of the store's files. */
typedef struct {
    size_t file;
    uint64_t offset;
    cs_dtype dtype;
} cs_stored_values;

typedef struct cs_copy {
    cs_stored_values original, copy;
    int64_t count;
    cs_range span; /* of the leaf, around the values */
    bool is_master;
    atomic_bool is_taken; /* a thread is comparing it, or has done so */
} cs_copy;

/* Says that `copy` repeats `original`, a part of the leaf. It fails unless they have one shape and
 * are contiguous, and a replica has its original's dtype. The message does not name the leaf. */
cs_status cs_leaf_add_copy(cs_leaf *leaf, const cs_leaf_part *original, const cs_leaf_part *copy,
                           bool is_master);
/* Compares a few values from the middle, outside any pass. */
cs_status cs_copy_sample(bool *agrees, const cs_store *store, const cs_leaf_part *original,
                         const cs_leaf_part *copy);
/* The `compare_copies` of a cs_state_dict. */
cs_status cs_state_compare_copies(cs_ref tensor, cs_range range, cs_problems *problems);

#endif
