/* Bytes kept in a file without a name: first appended, then read by position. */
#ifndef CS_DATA_SPOOL_H
#define CS_DATA_SPOOL_H

#include "base/status.h"

#include <stdio.h>

/* Starts zeroed but for `folder`. The first byte creates the file. */
typedef struct {
    const char *folder;
    FILE *file;
    uint64_t size;
    uint32_t remainder; /* of the content's CRC */
} cs_spool;

cs_status cs_spool_append(cs_spool *spool, const void *data, size_t size);
/* Ends the appending; `folder` is not needed after it. */
cs_status cs_spool_finish(cs_spool *spool);
cs_status cs_spool_read(cs_spool *spool, uint64_t offset, void *data, size_t size);
void cs_spool_close(cs_spool *spool);

#endif
