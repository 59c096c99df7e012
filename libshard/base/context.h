/* The caller's limits and callbacks, and work that runs while the caller goes on. */
#ifndef CS_BASE_CONTEXT_H
#define CS_BASE_CONTEXT_H

#include "base/status.h"

/* A copy of `context`, which may be NULL, with its defaults filled in. */
cs_context cs_context_resolve(const cs_context *context);

void cs_note(const cs_context *context, const char *format, ...) CS_PRINTF(2, 3);
/* CS_CANCELLED if the caller wants to stop. */
cs_status cs_progress(const cs_context *context, const char *activity, uint64_t done,
                      uint64_t total);

/* ---- Work on a thread of its own, whose progress and failure reach whoever awaits it ---- */

typedef struct cs_background cs_background;
typedef cs_status cs_work_fn(void *state, const cs_context *context);

/* The work gets the limits of `context`, but not its callbacks. */
cs_status cs_background_start(cs_background **background, cs_work_fn *work, void *state,
                              const cs_context *context);
bool cs_background_is_running(cs_background *background);
/* Reports the work's progress to `context` until it ends, and returns its status. */
cs_status cs_background_await(cs_background *background, const cs_context *context);
/* Cancels the work, and waits for it to stop. */
void cs_background_free(cs_background *background);

#endif
