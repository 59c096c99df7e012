/* Progress through a file, reported at the pace that a context promises. */
#ifndef CS_DATA_METER_H
#define CS_DATA_METER_H

#include "base/clock.h"
#include "base/context.h"

typedef struct {
    const cs_context *context;
    const char *activity;
    uint64_t total;
    double due;
} cs_meter;

/* For work that is usually over too soon to mention. */
static inline cs_meter cs_meter_after_a_while(const cs_context *context, const char *activity,
                                              uint64_t total) {
    return (cs_meter){context, activity, total, cs_now() + 0.5};
}

/* CS_CANCELLED if the caller wants to stop. */
static inline cs_status cs_meter_show(cs_meter *meter, uint64_t done) {
    if (done < meter->total && cs_now() < meter->due)
        return CS_OK;
    meter->due = cs_now() + 0.1;
    return cs_progress(meter->context, meter->activity, done, meter->total);
}

#endif
