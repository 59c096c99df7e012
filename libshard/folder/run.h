/* A run's folder, which holds a checkpoint step-N for each step that was saved. */
#ifndef CS_FOLDER_RUN_H
#define CS_FOLDER_RUN_H

#include "storage/path.h"

#define CS_STEP_PREFIX "step-"
#define CS_NO_STEP (-1)

/* The latest step up to `limit`; CS_NO_STEP if there is none, or no such folder. */
int64_t cs_run_latest(const char *run, int64_t limit);
/* Likewise by the names alone, for other trainers that name their checkpoints as we do. */
int64_t cs_run_latest_by_name(const char *run, int64_t limit);
cs_status cs_run_step_path(cs_path *path, const char *run, int64_t step);
/* False for a folder that has a step's name but nothing of a sharded checkpoint. */
bool cs_run_is_step(const char *run, int64_t step);

#endif
