/* A temporary file without a name, which is first appended to and then read by position. */
#ifndef CS_DATA_SPOOL_H
#define CS_DATA_SPOOL_H

#include "base/status.h"

#include <stdio.h>

/* Starts zeroed but for its folder, which is needed only while it grows. */
typedef struct {
    const char *folder;
    FILE *file; /* NULL until the first byte */
    uint64_t size;
} cs_spool;

cs_status cs_spool_append(cs_spool *spool, const void *data, size_t size);
/* Goes back to an earlier size. */
cs_status cs_spool_truncate(cs_spool *spool, uint64_t size);
/* Ends the appending. */
cs_status cs_spool_flush(cs_spool *spool);
/* Reads `count` items of `size` bytes, from item number `first`. */
cs_status cs_spool_read(void *items, size_t size, const cs_spool *spool, int64_t first,
                        int64_t count);
void cs_spool_free(cs_spool *spool);

#endif
