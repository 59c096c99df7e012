/* A bucket as folders and files, in which an output appears whole or not at all: the objects, as
 * the leases above them say that they count (lease.h). Looking never writes. */
#ifndef CS_S3_FOLDERS_H
#define CS_S3_FOLDERS_H

#include "storage/path.h"
#include "storage/s3/request.h"

/* The version of an object that a file stands for. */
typedef struct {
    cs_path path;
    cs_label etag;
} cs_s3_version;

/* Paths are resolved. `version` is filled for a file. */
cs_status cs_s3_stat(cs_stat *found, cs_s3_version *version, const char *path);
cs_status cs_s3_list_folder(cs_names *names, const char *folder);
/* Fails if `path` is inside another job's unfinished output, which would hide what is written. */
cs_status cs_s3_check_not_hidden(const char *path);
/* Answers are kept for some seconds, since opening a checkpoint asks about many names. */
void cs_s3_forget_folders(void);

#endif
