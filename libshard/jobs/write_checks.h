/* What is refused, or noted, before anything is written. */
#ifndef CS_JOBS_WRITE_CHECKS_H
#define CS_JOBS_WRITE_CHECKS_H

#include "plan/plan.h"

/* A call of cs_write. */
typedef struct {
    cs_plan *plan;
    const cs_writer *writer;
    cs_report *report;
    cs_ranks ranks;
} cs_writing;

/* Also fits the plan and `ranks` to the writer, and counts the report's bytes. */
cs_status cs_writing_check(cs_writing *self, const char *path, const cs_write_options *options);

#endif
