/* The order in which a step uses the chunks. It is recorded during a warm-up step, and then tells
 * what to fetch next and what is needed furthest ahead. It only ever guides: a step that strays
 * from it is slower, never wrong. */
#ifndef CS_OFFLOAD_TRACE_H
#define CS_OFFLOAD_TRACE_H

#include "colotrain.h"

#define CS_NEVER INT32_MAX

typedef struct {
    int32_t chunk;
    cs_tier tier;
    int32_t next; /* the chunk's next use, counting on into the next step */
} cs_use;

/* Starts zeroed, but for `chunks`. */
typedef struct {
    int chunks;
    cs_use *uses;
    size_t count;
    int32_t *upcoming; /* by chunk: an index into `uses`, or CS_NEVER */
    size_t position;
    bool is_recording, is_following, is_final;
    bool was_kept; /* the last step followed it to its end */
} cs_trace;

void cs_trace_free(cs_trace *trace);
void cs_trace_begin_step(cs_trace *trace);
/* A step that was not `typical` is not learnt from. */
cs_status cs_trace_end_step(cs_trace *trace, bool typical);
cs_status cs_trace_note(cs_trace *trace, int chunk, cs_tier tier);

/* Both need `is_following`. How many uses come before the chunk's next, or CS_NEVER. */
int32_t cs_trace_distance(const cs_trace *trace, int chunk);
const cs_use *cs_trace_ahead(const cs_trace *trace, int32_t distance);

#endif
