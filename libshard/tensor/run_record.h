/* What a step says of its run: where that began, and its options. The trainer gives the entries
 * their meaning, and everything else only carries them. */
#ifndef CS_TENSOR_RUN_RECORD_H
#define CS_TENSOR_RUN_RECORD_H

#include "base/status.h"

#include <limits.h>

/* Keys and their values in turn, each ending in a NUL. It has no pointers, so that it can be copied
 * and sent to other ranks as it is. A zeroed one is empty. */
typedef struct {
    size_t length;
    char strings[6 * PATH_MAX]; /* five paths, and much less than one more for the rest */
} cs_run_record;

/* The entry that tells one run's steps from another's. */
#define CS_RUN_ID "id"

cs_status cs_run_record_add(cs_run_record *record, const char *key, const char *value);
/* NULL if there is no such key. */
const char *cs_run_record_get(const cs_run_record *record, const char *key);
/* The key after `key`, or the first one for NULL; NULL after the last. */
const char *cs_run_record_next(const cs_run_record *record, const char *key);

#endif
