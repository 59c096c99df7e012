#include "base/context.h"

#include "base/machine.h"
#include "base/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* This and the next few functions are not in status.c, of which a program that links the shared
 * library has a copy of its own. */
static _Thread_local char last_error[CS_MESSAGE_SIZE];

const char *cs_version(void) {
    return CS_VERSION;
}

const char *cs_last_error(void) {
    return last_error;
}

void cs_set_last_error(const char *message) {
    size_t length = strnlen(message, sizeof last_error - 1);
    memmove(last_error, message, length);
    last_error[length] = '\0';
}

void cs_set_option_namer(cs_option_namer *namer) {
    cs_current_option_namer = namer;
}

/* More threads than cores on a small machine, since a thread that waits for storage is idle. */
static int default_threads(void) {
    int count = cs_machine_cores(1);
    return CS_MIN(CS_MAX(count, 4), 16);
}

cs_context cs_context_resolve(const cs_context *context) {
    cs_context resolved = context ? *context : (cs_context){0};
    if (resolved.threads <= 0)
        resolved.threads = default_threads();
    if (resolved.max_memory == 0)
        resolved.max_memory = CS_DEFAULT_MEMORY;
    if (resolved.timeout <= 0)
        resolved.timeout = CS_DEFAULT_TIMEOUT;
    return resolved;
}

void cs_note(const cs_context *context, const char *format, ...) {
    if (!context->note)
        return;
    char text[CS_MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, CS_NAME_OPTIONS(format), arguments);
    va_end(arguments);
    context->note(context->user, text);
}

cs_status cs_progress(const cs_context *context, const char *activity, uint64_t done,
                      uint64_t total) {
    if (context->progress && !context->progress(context->user, activity, done, total))
        return cs_fail(CS_CANCELLED, "interrupted");
    return CS_OK;
}
