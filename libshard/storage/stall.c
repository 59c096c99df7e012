#include "storage/stall.h"

#include <pthread.h>

static bool is_watched;
static pthread_mutex_t lock;
static cs_storage_call *newest;

void cs_stall_watch(void) {
    pthread_mutex_init(&lock, NULL);
    newest = NULL;
    is_watched = true;
}

void cs_call_begin(cs_storage_call *call, const char *action, const char *path) {
    *call = (cs_storage_call){action, path, .is_listed = is_watched};
    if (!call->is_listed)
        return;
    pthread_mutex_lock(&lock);
    call->next = newest;
    newest = call;
    pthread_mutex_unlock(&lock);
}

cs_status cs_call_end(cs_storage_call *call, cs_status status) {
    if (!call->is_listed)
        return status;
    pthread_mutex_lock(&lock);
    cs_storage_call **link = &newest;
    while (*link != call)
        link = &(*link)->next;
    *link = call->next;
    pthread_mutex_unlock(&lock);
    return status;
}

cs_status cs_stall_check(double seconds, double limit) {
    cs_status status = CS_OK;
    pthread_mutex_lock(&lock);
    for (cs_storage_call *call = newest; call && status == CS_OK; call = call->next) {
        if (call->age >= limit)
            status = cs_fail(CS_TIMED_OUT, "%s %s", call->action, call->path);
        call->age += seconds;
    }
    pthread_mutex_unlock(&lock);
    return status;
}
