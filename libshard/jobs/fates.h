/* What becomes of each tensor in a write. */
#ifndef CS_JOBS_FATES_H
#define CS_JOBS_FATES_H

#include "plan/plan.h"

/* Tells `options->fate` of each tensor that is written, and then of each that is left out. */
cs_status cs_report_fates(const cs_plan *plan, const cs_write_options *options);

#endif
