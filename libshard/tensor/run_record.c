#include "tensor/run_record.h"

#include <string.h>

static const char *after(const char *string) {
    return string + strlen(string) + 1;
}

cs_status cs_run_record_add(cs_run_record *record, const char *key, const char *value) {
    size_t key_size = strlen(key) + 1, value_size = strlen(value) + 1;
    if (key_size + value_size > sizeof record->strings - record->length)
        return cs_fail(CS_UNSUPPORTED, "the run's record has no room for %s", key);
    memcpy(record->strings + record->length, key, key_size);
    memcpy(record->strings + record->length + key_size, value, value_size);
    record->length += key_size + value_size;
    return CS_OK;
}

const char *cs_run_record_next(const cs_run_record *record, const char *key) {
    const char *next = key ? after(after(key)) : record->strings;
    return next < record->strings + record->length ? next : NULL;
}

const char *cs_run_record_get(const cs_run_record *record, const char *key) {
    for (const char *found = NULL; (found = cs_run_record_next(record, found));)
        if (strcmp(found, key) == 0)
            return after(found);
    return NULL;
}
