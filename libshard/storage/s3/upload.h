/* A file that is written by position, in any order, as a multipart upload. A part that has its
 * last byte is sent in the background; a later write, or the sync, reports a failure. */
#ifndef CS_S3_UPLOAD_H
#define CS_S3_UPLOAD_H

#include "storage/s3/job.h"

/* Outside any job, it replaces what is at `path`. */
cs_status cs_s3_upload_create(cs_s3_upload **upload, const char *path, uint64_t size);
/* Once a file is said to grow, its last part waits for the sync. */
cs_status cs_s3_upload_write(cs_s3_upload *upload, uint64_t offset, const char *data, size_t size,
                             bool grows);
/* Completes it if all `size` bytes have come, or makes it its job's `ready` file. */
cs_status cs_s3_upload_sync(cs_s3_upload *upload, uint64_t size);
/* For that file. */
cs_status cs_s3_upload_commit(cs_s3_upload *upload);
/* Frees it, unless it is that file. */
void cs_s3_upload_close(cs_s3_upload *upload);
/* What a job leaves incomplete, its owner aborts. Any other upload is aborted here. */
void cs_s3_upload_free(cs_s3_upload *upload);

#endif
