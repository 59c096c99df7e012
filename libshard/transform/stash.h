/* Tensors that a job reads many times over, such as scales and LoRA's factors. They are read once,
 * with all their checks, into a temporary file: any format will do, and no memory is held. */
#ifndef CS_TRANSFORM_STASH_H
#define CS_TRANSFORM_STASH_H

#include "tensor/store.h"

typedef struct {
    cs_ref tensor;
    cs_dtype dtype; /* in the stash: the tensor's own, or F32 */
    uint64_t offset;
} cs_stashed;

/* Starts zeroed. */
typedef struct {
    cs_stashed *items;
    size_t count;
    uint64_t size;
    cs_file file;
} cs_stash;

/* Reserves room for a tensor, and gives the number by which it is read. */
cs_status cs_stash_add(size_t *item, cs_stash *stash, cs_ref tensor, cs_dtype dtype);
/* Reads all the items into a file in `folder`. Their stores must have no other reader meanwhile. */
cs_status cs_stash_fill(cs_stash *stash, const char *folder, const cs_context *context);
/* Any thread may call it, from the time that the stash is filled until its file is closed. */
cs_status cs_stash_read(void *to, cs_stash *stash, size_t item, cs_range range);
void cs_stash_free(cs_stash *stash);

#endif
