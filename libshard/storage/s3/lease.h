/* A lease is a small object that one process holds, by conditional writes, and rewrites every few
 * seconds to show that it lives. A job's lease also records how far its output has come.
 *
 * A holder that has only stalled may be taken for dead. So safety never rests on that judgement,
 * but on cs_s3_lease_check; output.c explains how. */
#ifndef CS_S3_LEASE_H
#define CS_S3_LEASE_H

#include "storage/s3/objects.h"

/* Names that start so are the storage's own, and no folder lists them. */
#define CS_S3_OWN ".coloshard-"
#define CS_S3_JOB_LEASE CS_S3_OWN "job"

typedef enum {
    CS_S3_STAGING,  /* the folder is what it seems. The job writes aside, if at all */
    CS_S3_CREATING, /* the folder was empty, and counts as that while the job fills it */
    CS_S3_COMMITTED /* the folder counts as having the staged files, and not the removed ones */
} cs_s3_phase;

typedef struct {
    cs_label etag; /* empty if there is no lease */
    int64_t age;
    cs_label holder, process;
    int64_t renewal; /* counts the holder's writes, so that each has an ETag of its own */
    cs_label job;    /* the holder; or a dead job, until the holder has dealt with its remains */
    cs_s3_phase phase;
    cs_names staged, removed; /* sorted */
} cs_s3_record;

/* With `may_be_denied`, a lease that we may not read counts as none. Free the record always. */
cs_status cs_s3_record_read(cs_s3_record *record, const char *path, bool may_be_denied);
cs_status cs_s3_record_parse(cs_s3_record *record, const cs_text *text);
void cs_s3_record_free(cs_s3_record *record);
/* Where the files of the record's job wait to replace those of `folder`. */
cs_status cs_s3_staging_folder(cs_path *staging, const char *folder, const char *job);

typedef struct cs_s3_lease cs_s3_lease;

/* CS_REFUSED if a live process holds it. Finding that out may take some seconds. */
cs_status cs_s3_lease_take(cs_s3_lease **lease, const char *path, const char *holder);
const cs_s3_record *cs_s3_lease_record(const cs_s3_lease *lease);
/* Moves on to a phase of the holder's own job, and takes over the lists, which may be NULL. After a
 * failure the server may have either phase, until cs_s3_lease_renew restores the earlier one. */
cs_status cs_s3_lease_advance(cs_s3_lease *lease, cs_s3_phase phase, cs_names *staged,
                              cs_names *removed);
cs_status cs_s3_lease_renew(cs_s3_lease *lease);
/* Frees it. Unless it `deletes`, the lease stays as a killed process would leave it. */
void cs_s3_lease_end(cs_s3_lease *lease, bool deletes);

/* Asks the server whether `holder` has it at this moment. Any rank of the job may. */
cs_status cs_s3_lease_check(const char *path, const char *holder);

#endif
