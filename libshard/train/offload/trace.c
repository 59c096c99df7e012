#include "train/offload/trace.h"

#include "base/memory.h"

void cs_trace_free(cs_trace *trace) {
    free(trace->uses);
    free(trace->upcoming);
}

/* Going backwards twice links each chunk's last use to its first. */
static void rewind_trace(cs_trace *trace) {
    for (int chunk = 0; chunk < trace->chunks; chunk++)
        trace->upcoming[chunk] = CS_NEVER;
    for (size_t i = 2 * trace->count; i-- > 0;) {
        cs_use *use = &trace->uses[i % trace->count];
        use->next = trace->upcoming[use->chunk];
        trace->upcoming[use->chunk] = (int32_t)(i % trace->count);
    }
    trace->position = 0;
}

void cs_trace_begin_step(cs_trace *trace) {
    trace->is_recording = !trace->is_final;
    trace->is_following = trace->is_final && trace->count > 0;
    if (trace->is_recording)
        trace->count = 0;
    else if (trace->position != trace->count)
        rewind_trace(trace);
    trace->position = 0;
}

cs_status cs_trace_end_step(cs_trace *trace, bool typical) {
    bool learns = trace->is_recording && typical;
    trace->was_kept = trace->is_following && trace->position == trace->count;
    trace->is_recording = trace->is_following = false;
    if (!learns)
        return CS_OK;
    CS_TRY(CS_NEW(trace->upcoming, trace->chunks));
    rewind_trace(trace);
    trace->is_final = true;
    return CS_OK;
}

static bool is_use(const cs_use *use, int chunk, cs_tier tier) {
    return use->chunk == chunk && use->tier == tier;
}

/* Uses of one chunk in a row count as one. */
cs_status cs_trace_note(cs_trace *trace, int chunk, cs_tier tier) {
    size_t seen = trace->is_recording ? trace->count : trace->position;
    if ((!trace->is_recording && !trace->is_following) ||
        (seen > 0 && is_use(&trace->uses[seen - 1], chunk, tier)))
        return CS_OK;
    if (trace->is_recording) {
        CS_TRY(CS_GROW(trace->uses, trace->count));
        trace->uses[trace->count++] = (cs_use){chunk, tier, CS_NEVER};
    } else if (seen < trace->count && is_use(&trace->uses[seen], chunk, tier)) {
        trace->upcoming[chunk] = trace->uses[trace->position++].next;
    } else {
        trace->is_following = false;
    }
    return CS_OK;
}

int32_t cs_trace_distance(const cs_trace *trace, int chunk) {
    int32_t index = trace->upcoming[chunk];
    if (index == CS_NEVER)
        return CS_NEVER;
    return (int32_t)(((size_t)index + trace->count - trace->position) % trace->count);
}

const cs_use *cs_trace_ahead(const cs_trace *trace, int32_t distance) {
    return &trace->uses[(trace->position + (size_t)distance) % trace->count];
}
