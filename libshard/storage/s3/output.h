/* The S3 row's operations on outputs; storage.h has their contracts. */
#ifndef CS_S3_OUTPUT_H
#define CS_S3_OUTPUT_H

#include "storage/storage.h"

cs_status cs_s3_check_output(cs_storage *self, const char *destination, bool overwrite);
cs_status cs_s3_begin(cs_staging *staging, const char *destination, uint64_t job, const char *mark);
cs_status cs_s3_commit(cs_staging *staging, const char *member, cs_output_lister *list);
void cs_s3_end(cs_staging *staging, bool keep);
void cs_s3_clear(const char *destination);
cs_status cs_s3_lock(cs_folder_lock *lock, const char *folder);
void cs_s3_unlock(cs_folder_lock *lock);

#endif
