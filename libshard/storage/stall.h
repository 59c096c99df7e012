/* Calls to storage that are under way. A thread that is stuck in one cannot be cancelled, so the
 * library only keeps a list, from which a program's watchdog can tell what is stuck. */
#ifndef CS_STORAGE_STALL_H
#define CS_STORAGE_STALL_H

#include "base/status.h"

typedef struct cs_storage_call {
    const char *action, *path;
    double age;
    bool is_listed;
    struct cs_storage_call *next;
} cs_storage_call;

/* `action` is such as "reading". Ending passes `status` on. */
void cs_call_begin(cs_storage_call *call, const char *action, const char *path);
cs_status cs_call_end(cs_storage_call *call, cs_status status);

#endif
