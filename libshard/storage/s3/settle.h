/* Bringing a folder's objects into line with what its lease says that they count as. The holder
 * does that for its own job, and first for any dead one. Every step may be done twice. */
#ifndef CS_S3_SETTLE_H
#define CS_S3_SETTLE_H

#include "storage/s3/job.h"

/* Aborts uploads, removes an output that was being created or puts a committed one in place, and
 * deletes what is staged. The lease is then in CS_S3_STAGING, for the holder's own job. */
cs_status cs_s3_settle(const cs_s3_job *job);

/* Copies an object on the server, to a name that is free. */
cs_status cs_s3_copy_file(const cs_s3_job *job, const char *to, const char *from, uint64_t size);

#endif
