#include "base/context.h"

#include "base/machine.h"
#include "base/memory.h"

#include <errno.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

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

/* ---- Work in the background ---- */

struct cs_background {
    cs_work_fn *work;
    void *state;
    cs_context context;
    pthread_t thread;
    _Atomic(const char *) activity;
    _Atomic uint64_t done, total;
    atomic_bool running, cancelled;
    cs_status status; /* this and the message may be read once `running` is false */
    char message[CS_MESSAGE_SIZE];
};

static bool keep_progress(void *user, const char *activity, uint64_t done, uint64_t total) {
    cs_background *self = user;
    self->done = done;
    self->total = total;
    self->activity = activity;
    return !self->cancelled;
}

static void *run(void *argument) {
    cs_background *self = argument;
    self->status = self->work(self->state, &self->context);
    snprintf(self->message, sizeof self->message, "%s", cs_last_error());
    self->running = false;
    return NULL;
}

cs_status cs_background_start(cs_background **background, cs_work_fn *work, void *state,
                              const cs_context *context) {
    cs_background *self;
    CS_TRY(CS_NEW(self, 1));
    *self = (cs_background){work, state, *context, .activity = "starting", .running = true};
    self->context.note = NULL;
    self->context.progress = keep_progress;
    self->context.user = self;
    errno = pthread_create(&self->thread, NULL, run, self);
    if (errno != 0) {
        free(self);
        return cs_fail_errno("cannot start a thread");
    }
    *background = self;
    return CS_OK;
}

bool cs_background_is_running(cs_background *background) {
    return background->running;
}

cs_status cs_background_await(cs_background *background, const cs_context *context) {
    for (int naps = 0; background->running; naps++) {
        uint64_t done = background->done, total = background->total;
        if (naps % 20 == 0)
            CS_TRY(cs_progress(context, background->activity, CS_MIN(done, total), total));
        nanosleep(&(struct timespec){.tv_nsec = 5000000}, NULL);
    }
    cs_status status = background->status;
    return status == CS_OK ? CS_OK : cs_fail(status, "%s", background->message);
}

void cs_background_free(cs_background *background) {
    if (!background)
        return;
    background->cancelled = true;
    pthread_join(background->thread, NULL);
    free(background);
}
