/* Tensors that a job reads many times over, such as scales and LoRA's factors. They are read once,
 * with all their checks, into a temporary file: any format will do, and no memory is held. */
#ifndef CS_TRANSFORM_STASH_H
#define CS_TRANSFORM_STASH_H

#include "source/checkpoint.h"

typedef struct {
    const cs_checkpoint *checkpoint;
    size_t index;
    cs_role role;
    cs_dtype dtype; /* in the stash: the tensor's own, or F32; CS_NO_DTYPE for no tensor */
    uint64_t offset;
} cs_stashed;

static inline const cs_tensor *cs_stashed_tensor(const cs_stashed *item) {
    return &item->checkpoint->contents.catalog.tensors[item->index];
}

/* Starts zeroed. */
typedef struct {
    cs_stashed *items;
    size_t count;
    uint64_t size;
    cs_file file;
} cs_stash;

/* Reserves room for `item`, and sets its offset. */
cs_status cs_stash_add(cs_stash *stash, cs_stashed *item);
/* Reads the items that come from `checkpoint`, which must have no other reader meanwhile. */
cs_status cs_stash_fill(cs_stash *stash, const cs_checkpoint *checkpoint, const char *folder);
/* Any thread may call it. */
cs_status cs_stash_read(void *to, cs_stash *stash, const cs_stashed *item, int64_t first,
                        int64_t count);
void cs_stash_free(cs_stash *stash);

#endif
