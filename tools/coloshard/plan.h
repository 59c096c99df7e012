/* The two halves of `plan`: plan.c shows a layout, and plan_training.c the memory of a run. */
#ifndef COLOSHARD_PLAN_H
#define COLOSHARD_PLAN_H

#include "commands.h"

#include <limits.h>

typedef struct {
    cs_estimate_options options;
    const char *paths[CS_MAX_TENANTS];
    char origin[PATH_MAX]; /* of the first model */
    cs_estimate estimate;
} training_plan;

cs_status open_for_plan(cs_checkpoint **source, const char *path, cs_init init,
                        const arguments *parsed);

/* `plan` starts zeroed. Free it even after a failure. */
cs_status plan_training(training_plan *plan, const arguments *parsed);
void training_plan_free(training_plan *plan);

/* Its memory, and what would fit. */
void show_training(const training_plan *plan, const arguments *parsed);
void put_training(cs_json_writer *json, const training_plan *plan, const arguments *parsed);

#endif
