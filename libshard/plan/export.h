/* A plan as the writer of another trainer's format sees it. Three stores wrap the plan's input:
 *
 *     input -> the target, cast -> in the form that the dialect starts from -> in the dialect
 *
 * The casts come first, since one tensor of a dialect may be made of several that are cast from
 * different dtypes or roles. What is left for the job is to copy. */
#ifndef CS_PLAN_EXPORT_H
#define CS_PLAN_EXPORT_H

#include "dialect/export.h"
#include "plan/plan.h"

/* Starts zeroed. */
typedef struct {
    cs_plan *plan;
    cs_plan *original; /* a copy of the plan as it was */
    cs_model model;    /* in the form that the dialect starts from */
} cs_export;

/* Changes the plan's store, target and flows until cs_export_free, which is needed even after a
 * failure. The casts add their counts to `report`. */
cs_status cs_export_begin(cs_export *self, cs_plan *plan, const cs_exporter *exporter,
                          cs_report *report);
void cs_export_free(cs_export *self);

#endif
