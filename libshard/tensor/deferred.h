/* Checks of a file that wait until several processes have read it.
 *
 * A checksum covers a block or a member, of which a process may want only a part. Completing the
 * check alone would mean reading the rest. So each read leaves the remainder of its bytes, the
 * processes pool those, and each completes its checks with the others' remainders. It takes them
 * only for bytes that it has not read itself, so every byte that it keeps is checked in its own
 * copy of the file. What nobody has read is read then. */
#ifndef CS_TENSOR_DEFERRED_H
#define CS_TENSOR_DEFERRED_H

#include "base/status.h"

typedef struct cs_data_file cs_data_file;

/* Starts zeroed, which is off. */
typedef struct {
    bool is_on;
    cs_partial_checksum *reads; /* each within one block or member */
    size_t count;
} cs_deferred;

/* Records a read, whose offset counts from the start of the file. Any thread may call it. */
cs_status cs_deferred_add(cs_data_file *file, uint64_t offset, const void *data, size_t size);
/* Whether another process could have a use for the record of that read. */
bool cs_deferred_is_useful(const cs_data_file *file, size_t read);
/* Sorts by file, and then by place. */
void cs_partial_checksums_sort(cs_partial_checksum *items, size_t count);
/* Checks all that was read, and turns deferring off. `pooled` are of this file, and sorted. */
cs_status cs_deferred_complete(cs_data_file *file, const cs_partial_checksum *pooled, size_t count);

#endif
