/* The outputs that this process is writing. A file finds its job by its path. */
#ifndef CS_S3_JOB_H
#define CS_S3_JOB_H

#include "storage/s3/lease.h"

#include <stdatomic.h>

typedef struct cs_s3_upload cs_s3_upload;

typedef struct cs_s3_job {
    cs_label id;
    cs_path destination, folder; /* as in cs_staging */
    cs_path lease_path;
    cs_s3_lease *lease;    /* NULL except on the owner */
    atomic_int unfinished; /* files that this process has created and not completed */
    /* An output of one file is uploaded to the destination, and completing it is the commit. */
    bool is_file;
    cs_s3_upload *ready; /* that file, once it is whole */
    cs_label replaces;   /* the ETag that the destination had, or "" */
    struct cs_s3_job *next;
} cs_s3_job;

void cs_s3_job_enter(cs_s3_job *job);
/* It does nothing to a job that has not entered. */
void cs_s3_job_leave(cs_s3_job *job);
/* The job whose folder is `path` or holds it, or NULL. */
cs_s3_job *cs_s3_job_at(const char *path);

static inline cs_status cs_s3_job_check(const cs_s3_job *job) {
    return cs_s3_lease_check(job->lease_path.text, job->id.text);
}
/* Makes that check. With NULL, it makes none. */
cs_s3_guard cs_s3_job_guard(const cs_s3_job *job);

#endif
